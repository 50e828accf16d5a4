"""A checkpoint that holds only what training changed in another one, its base, and is merged with it at load."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..errors import CheckpointError
from .files import stored_weights

UP, DOWN = ".up", ".down"  # after a weight's name: it gains their product (Hu et al., 2021)
SAMPLES = 1024  # of each tensor, which tells one model's weights from another's without reading them all


@dataclass(frozen=True)
class Adapter:
    base: str
    tensors: Mapping[str, Tensor]
    """Low-rank pairs, and whole tensors that replace the base's or that it lacks."""

    def described(self, model: nn.Module) -> dict[str, str]:
        borrowed = {name: tensor for name, tensor in stored_weights(model).items() if name not in self.tensors}
        return {"model": self.base, "digest": digest(borrowed)}


def merged(
    own: dict[str, Tensor], model: nn.Module, base: dict[str, Any], load: Callable[[str], nn.Module], where: Path
) -> dict[str, Tensor]:
    """The weights for a model, from the adapter's own tensors and its base."""
    try:
        source = stored_weights(load(str(base.get("model"))))
    except CheckpointError as error:
        raise CheckpointError(f"{where}: is an adapter, and its base does not load: {error}") from error
    borrowed = {name: source[name] for name in stored_weights(model) if name in source and name not in own}
    if digest(borrowed) != base.get("digest"):
        raise CheckpointError(f"{where}: is an adapter for other weights than {base.get('model')} has now")
    for name, weight in borrowed.items():
        if name + UP in own and name + DOWN in own:
            up, down = own.pop(name + UP), own.pop(name + DOWN)
            if not up.ndim == down.ndim == 2 or up.shape[1] != len(down) or (len(up), down.shape[1]) != weight.shape:
                raise CheckpointError(f"{where}: the low-rank pair of {name} does not fit it")
            borrowed[name] = weight.addmm(up.to(weight.dtype), down.to(weight.dtype))
    return borrowed | own


def digest(tensors: Mapping[str, Tensor]) -> str:
    found = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].detach().flatten()
        found.update(name.encode() + values[:: len(values) // SAMPLES + 1].float().cpu().numpy().tobytes())
    return found.hexdigest()[:16]
