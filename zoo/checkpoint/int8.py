"""A model in 8 bits, as the cache keeps it: a checkpoint with four tensors in place of each rounded weight."""

from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..runtime import int8
from ..runtime.rounding import rounded
from . import format
from .files import assign_weights, check_tensors, stored_weights

PARTS = [field.name for field in fields(int8.Int8Weight)]


def write(model: nn.Module, folder: Path) -> None:
    tensors = stored_weights(model)
    for name, weight in rounded(model).items():
        tensors.pop(f"{name}.weight", None)
        tensors |= {f"{name}/{part}": getattr(weight, part) for part in PARTS}
    format.write(model, folder, weights=tensors)


def read(folder: Path) -> nn.Module:
    model, _, tensors = format.opened(folder)
    expected, layers = stored_weights(model), defaultdict[str, dict[str, Tensor]](dict)
    for key in [key for key in tensors if "/" in key]:
        name, _, part = key.partition("/")
        layers[name][part] = tensors.pop(key)
        if f"{name}.weight" in expected:
            tensors[f"{name}.weight"] = torch.zeros(()).expand_as(expected[f"{name}.weight"])  # takes no memory
    check_tensors(tensors, expected, folder / format.WEIGHTS)
    if any(parts.keys() != set(PARTS) for parts in layers.values()):
        raise CheckpointError(f"{folder}: is damaged")
    assign_weights(model, tensors)
    int8.install(model, {name: int8.Int8Weight(**parts) for name, parts in layers.items()})
    return model
