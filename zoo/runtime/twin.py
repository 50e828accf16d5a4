"""How a layer turns into its faster twin, and back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Twin(nn.Module):
    """Declare one as `class Fast(Twin, Original)`, and give it `infer` in place of `forward`."""

    @classmethod
    def original(cls) -> type[nn.Module]:
        return cls.__bases__[-1]

    @classmethod
    def suits(cls, module: Any) -> bool:
        """Whether the twin can stand in for this instance of the original."""
        return True

    @classmethod
    def adopt(cls, module: Any) -> None:
        # Changing the class, as torch's own parametrisations do, keeps hooks and references valid.
        module.__class__ = cls

    def release(self) -> None:
        self.__class__ = self.original()  # type: ignore[assignment]

    def ordinary(self) -> nn.Module:
        """A shallow copy that is the original layer."""
        layer = object.__new__(type(self))
        layer.__dict__.update(self.__dict__)
        layer.release()
        return layer

    def infer(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Any:
        # Twins know neither gradients nor mixed precision.
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return self.ordinary().forward(*inputs)
        return self.infer(*inputs)

    def train(self, mode: bool = True) -> Any:
        if mode:
            self.release()
        return nn.Module.train(self, mode)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A packed weight cannot be stored, so copies and pickles are of the ordinary layer.
        return object.__new__, (self.original(),), self.ordinary().__dict__


def untouched(modules: Iterable[nn.Module], kinds: tuple[type, ...]) -> bool:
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


class Packed(Twin):
    """A twin whose weights have left its parameters for another form. The bias stays."""

    _plain: dict[str, Tensor]
    _requires_grad: dict[str, bool]

    def pack_weights(self) -> Any:
        """The form that `infer` finds in `self.packed`."""
        raise NotImplementedError

    def plain_weights(self) -> dict[str, Tensor]:
        """The values of the parameters that left. Unless a twin can work them out, they are kept."""
        return self._plain

    @classmethod
    @torch.no_grad()
    def adopt(cls, module: Any) -> None:
        super().adopt(module)
        module.packed = module.pack_weights()
        weights = {name: weight for name, weight in module.named_parameters() if name != "bias"}
        if cls.plain_weights is Packed.plain_weights:
            module._plain = {name: weight.clone() for name, weight in weights.items()}
        module._requires_grad = {name: weight.requires_grad for name, weight in weights.items()}
        module._parameters = {"bias": module.bias}

    def release(self) -> None:
        weights = {name: nn.Parameter(value, self._requires_grad[name]) for name, value in self.plain_weights().items()}
        self._parameters = {"weight": weights["weight"], **self._parameters, **weights}  # in their old order
        for name in ("packed", "_plain", "_requires_grad"):
            self.__dict__.pop(name, None)
        super().release()

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_requires_grad", ()):
            raise AttributeError(f"this layer's {name} is packed; call zoo.runtime.unpack(model) to reach it")
        return super().__getattr__(name)

    def _save_to_state_dict(self, *args: Any) -> None:
        self.ordinary()._save_to_state_dict(*args)
