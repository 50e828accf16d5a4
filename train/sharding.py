"""FSDP (Zhao et al., 2023): each process keeps a share of every weight, and gathers a layer's only while it runs.

The state and the saved model hold whole tensors, so a run can go on with other processes, or with no sharding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zoo.checkpoint.files import assign_weights

from .processes import Processes
from .recipes import Recipe


def sharded(recipe: Recipe, processes: Processes) -> nn.Module:
    """In place. What is outside the layers is gathered for the whole of a pass."""
    from torch.distributed.device_mesh import init_device_mesh  # here, as they take a second to import
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(processes.device.type, (processes.count,))
    for module in (*recipe.layers(), recipe):
        fully_shard(module, mesh=mesh)
    return recipe


def whole(tensor: Any) -> Tensor:
    """Every process must ask."""
    return tensor.detach().full_tensor() if _is_share(tensor) else tensor


def like(tensor: Any, value: Tensor) -> Tensor:
    """A copy of a whole value on the tensor's device, or this process's share of it if the tensor is one."""
    value = value.to(tensor.device, copy=True)
    if not _is_share(tensor):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)


@contextmanager
def whole_model(recipe: Recipe) -> Iterator[None]:
    """An ordinary copy stands in for a sharded model, so that each process can search or save on its own."""
    model: Any = recipe.model
    try:
        if any(map(_is_share, model.parameters())):
            with torch.device("meta"):
                recipe.model = type(model)(model.config, model.tokenizer)
            assign_weights(recipe.model, {name: whole(tensor) for name, tensor in model.state_dict().items()})
        yield
    finally:
        recipe.model = model


def _is_share(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")
