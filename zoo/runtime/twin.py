"""How a layer turns into its faster twin, and back."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Twin(nn.Module):
    """Declare one as `class Fast(Twin, Original)`, and give it `infer` in place of `forward`."""

    dtypes: tuple[torch.dtype, ...] = (torch.float32,)

    @classmethod
    def original(cls) -> type[nn.Module]:
        return cls.__bases__[-1]

    @classmethod
    def suits(cls, module: Any) -> bool:
        """Whether the twin can stand in for this instance of the original."""
        return True

    def release(self) -> None:
        self.__class__ = self.original()  # type: ignore[assignment]

    def infer(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def applies(self, x: Tensor) -> bool:
        special = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
        return not (self.training or special) and x.is_cpu and x.dtype in self.dtypes

    def forward(self, x: Tensor, *others: Any) -> Any:
        return self.infer(x, *others) if self.applies(x) else self.original().forward(self, x, *others)


class Packed(Twin):
    """A twin that holds its weights in a form of its own, `packed`, and nowhere else.

    Whoever reaches for a weight through the module first gets it put back, and `packed` becomes None, so
    nothing goes stale. Only a reference taken before packing meets the emptied parameter.
    """

    packed: Any = None

    def pack_weights(self) -> Any:
        raise NotImplementedError

    def stash(self, weight: Tensor) -> Tensor | None:
        """What to keep of a parameter in order to put it back; None if `packed` is a plain rearrangement of it."""
        return weight.clone()

    def freeze(self) -> None:
        packed = self.pack_weights()
        weights = [weight for name, weight in self.named_parameters() if name != "bias"]
        self._stashed = [(weight, self.stash(weight)) for weight in weights]
        for weight in weights:
            weight.data = torch.empty(0)  # the object stays, as an optimiser may hold it
        self.packed = packed

    def infer(self, x: Tensor) -> Tensor:
        packed = self.packed  # read once, as another thread may thaw
        return self.original().forward(self, x) if packed is None else self.infer_packed(x, packed)

    def infer_packed(self, x: Tensor, packed: Any) -> Tensor:
        raise NotImplementedError

    def thaw(self) -> None:
        if (packed := self.packed) is not None:
            with torch.inference_mode(False):
                for weight, kept in self._stashed:
                    weight.data = packed.to_dense() if kept is None else kept
            self.__dict__.update(packed=None, _stashed=[])

    def release(self) -> None:
        self.thaw()
        super().release()

    @property
    def _parameters(self) -> dict[str, nn.Parameter | None]:  # type: ignore[override]
        """The route of `parameters`, `state_dict`, `load_state_dict`, `to` and assignment."""
        self.thaw()
        return self.__dict__["_parameters"]

    def __getattr__(self, name: str) -> Any:
        if name != "bias" and name in self.__dict__.get("_parameters", ()):
            self.thaw()
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        self.thaw()
        return super().__getstate__()


def untouched(modules: Iterable[nn.Module], kinds: Container[type]) -> bool:
    """Whether a twin may fuse or split these modules' work: nobody has hooked or replaced any of them."""
    return all(
        kind_of(module) in kinds
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)
        and module.__dict__.get("approximate", "none") == "none"  # the exact GELU
        for module in modules
    )


def kind_of(module: nn.Module) -> type[nn.Module]:
    """The module's class, or the one that it stands in for."""
    return module.original() if isinstance(module, Twin) else type(module)
