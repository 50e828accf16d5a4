"""What makes inference fast. The models know nothing of it.

`pack` gives some layers the class of a faster twin. A twin computes the same function and keeps the
layer's place, name and hooks, so there is still one forward pass, the model's own.
"""

from typing import TypeVar

import torch
from torch import nn

from ..errors import ZooError, reason
from . import float32, onednn
from .tiles import TiledFeatureExtractor
from .twin import Twin, kind_of

__all__ = ["PRECISIONS", "kind_of", "pack", "place", "unpack"]

Model = TypeVar("Model", bound=nn.Module)

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def place(model: Model, device: str | torch.device, precision: str) -> Model:
    """Move a model to a device and a precision. The device "auto" is a CUDA GPU if there is one."""
    if precision not in PRECISIONS:
        raise ZooError(f"precision {precision!r} is not available; choose from {', '.join(PRECISIONS)}")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # each back end has its own type of error
        raise ZooError(f"device {str(device)!r} is not available: {reason(error)}") from error
    return model.to(device, PRECISIONS[precision])


def pack(model: Model) -> Model:
    """Speed up a model for inference on the CPU, in place. On other devices nothing changes.

    A packed weight is the only copy, so none can go stale: to reach it, `unpack` first.
    """
    parameters = list(model.eval().parameters())
    if not all(parameter.is_cpu for parameter in parameters):
        return model
    twins: list[type[Twin]] = [TiledFeatureExtractor]
    if onednn.available() and all(parameter.dtype == torch.float32 for parameter in parameters):
        twins += float32.TWINS
    for module in model.modules():
        for twin in twins:
            # Exact types only: a subclass has a forward pass of its own.
            if type(module) is twin.original() and twin.suits(module):
                twin.adopt(module)
    if len(twins) > 1:
        # Loaded weights are views of one mapped file, whose pages stay resident while any view lives.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    return model


def unpack(model: Model) -> Model:
    """Undo `pack`, in place: every layer is ordinary again, with exactly its old weights."""
    for module in model.modules():
        if isinstance(module, Twin):
            module.release()
    return model
