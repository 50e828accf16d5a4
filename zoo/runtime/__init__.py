"""What makes inference fast. The models know nothing of it.

`pack` gives some layers the class of a faster twin. A twin computes the same function and keeps the
layer's place, name and hooks, so there is still one forward pass, the model's own.
"""

from collections import Counter
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import OptionError, reason
from . import attention, float32, int8, onednn
from .rounding import rounded
from .tiles import TiledFeatureExtractor, TiledSubsampling
from .training import pack_for_training
from .twin import Packed, Twin, kind_of, untouched

__all__ = [
    "PRECISIONS",
    "checked_device",
    "checked_place",
    "kind_of",
    "pack",
    "pack_for_training",
    "place",
    "some_outputs",
    "unpack",
]


PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "int8": torch.float32}


def place[Model: nn.Module](model: Model, device: str | torch.device, precision: str) -> Model:
    """Move a model to a device and a precision, in place."""
    device = checked_place(device, precision)
    if precision != "int8":
        return model.to(device, PRECISIONS[precision])
    int8.install(model, rounded(unpack(model).to(device, torch.float32).eval()))
    return model


def checked_place(device: str | torch.device, precision: str) -> torch.device:
    """The device "auto" is a CUDA GPU if there is one, but for int8."""
    if precision not in PRECISIONS:
        raise OptionError(f"precision {precision!r} is not available; choose from {', '.join(PRECISIONS)}")
    if precision != "int8":
        return checked_device(device)
    if (chosen := checked_device("cpu" if device == "auto" else device)).type != "cpu":
        raise OptionError(f"int8 runs on the CPU; on {chosen}, use float16 or bfloat16")
    int8.check_available()
    return chosen


def checked_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # each back end has its own type of error
        raise OptionError(f"device {str(device)!r} is not available: {reason(error)}") from error
    return torch.device(device)


@torch.inference_mode(False)
@torch.no_grad()
def pack[Model: nn.Module](model: Model, *, leave: Collection[nn.Module] = ()) -> Model:
    """Speed up a model's inference on the CPU, in place, and put it in evaluation mode.

    The model can still be used in every way. A layer whose weight is reached for runs slower until packed again.
    The weights of the modules in `leave`, shared ones and those in 8 bits stay as they are.
    """
    every = [module for _, module in model.eval().named_modules(remove_duplicate=False)]
    uses = Counter(id(weight) for module in every for weight in vars(module)["_parameters"].values())
    twins: list[type[Twin]] = [TiledFeatureExtractor, TiledSubsampling]
    twins += float32.TWINS + attention.TWINS if onednn.available() else []
    for module in model.modules():
        if isinstance(module, int8.Int8Twin) and module.packed is not None:
            continue
        own = dict(module.named_parameters(recurse=False))
        if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in own.values()):
            continue
        # Most rows of an embedding are never read, so they need never leave the disk.
        stays = module in leave or isinstance(module, nn.Embedding) or any(uses[id(w)] > 1 for w in own.values())
        # Exact types only: a subclass has a forward pass of its own.
        twin = next((twin for twin in twins if kind_of(module) is twin.original() and twin.suits(module)), None)
        if twin is not None and (not issubclass(twin, Packed) or own.keys() <= {"weight", "bias", "gain"}):
            module.__class__ = twin  # as torch's own parametrisations do; hooks and references stay valid
            if isinstance(module, Packed) and not stays:
                module.freeze()
        if onednn.available() and not stays:
            for weight in own.values():
                # Loaded weights are views of a mapped file, whose pages stay resident while any view lives.
                weight.data = weight.data.clone()
    return model


def some_outputs(layer: nn.Module, chosen: Tensor) -> Callable[[Tensor], Tensor]:
    """`layer(x)[..., chosen]`. Of a linear layer that nobody has hooked or replaced, only those rows are computed."""
    if not untouched([layer], (nn.Linear,)) or layer.bias is not None:
        return lambda x: layer(x)[..., chosen]
    if isinstance(layer, int8.Int8Twin) and (held := layer.current()) is not None:
        weight = held.to_dense(chosen)
    else:
        weight = layer.get_parameter("weight").detach()[chosen]
    fast = onednn.available() and weight.is_cpu and weight.dtype == torch.float32
    return lambda x: onednn.linear(x, weight) if fast and x.dtype == weight.dtype else F.linear(x, weight)


def unpack[Model: nn.Module](model: Model) -> Model:
    """Undo `pack`, in place: every layer is ordinary again, with exactly its old weights."""
    for module in model.modules():
        if isinstance(module, Twin):
            module.release()
    return model
