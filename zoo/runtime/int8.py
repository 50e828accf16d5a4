"""Products in 8 bits on x86 CPUs: weights with a scale for each output, and inputs with a range for each row.

A row is one frame or token, and is rounded on its own, so a result does not depend on the rest of its batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import OptionError
from ..layers import Conv1d
from . import onednn
from .twin import Packed

# The operator that rounds a row adds 1e-8 to its range. Inputs are scaled up by this, so that it never shows.
GAIN = 2.0**50


def check_available() -> None:
    if not onednn.available() or not hasattr(torch.ops.onednn, "qlinear_pointwise"):
        raise OptionError("int8 needs an x86 CPU with AVX2, and a build of torch with oneDNN; float32 runs anywhere")


def weight_bits() -> int:
    """Without VNNI, pairs of products are added in 16 bits, which 8-bit weights would overflow."""
    return 8 if onednn.WIDE and torch.cpu._is_vnni_supported() else 7


@dataclass(frozen=True)
class Int8Weight:
    """The matrix `values * scales[:, None] * balance`."""

    values: Tensor
    """[outputs, inputs]"""
    scales: Tensor
    balance: Tensor
    """[inputs]. It goes on the input, to shrink the channels whose size would use up a row's range."""
    sums: Tensor
    """[outputs]: of `values * scales[:, None]`, for what a row's lowest value adds."""

    @classmethod
    def rounded(cls, matrix: Tensor, balance: Tensor) -> "Int8Weight":
        matrix = matrix / balance
        scales = matrix.abs().amax(1).clamp(min=1e-30) / (2 ** (weight_bits() - 1) - 1)
        values = matrix.div_(scales[:, None]).round_()
        return cls(values.to(torch.int8), scales, balance, values.sum(1) * scales)

    @classmethod
    def joined(cls, parts: Sequence["Int8Weight"]) -> "Int8Weight | None":
        """One weight with all their outputs, if they treat the input alike."""
        if not all(torch.equal(part.balance, parts[0].balance) for part in parts):
            return None
        values, scales, sums = (
            torch.cat([vars(part)[name] for part in parts]) for name in ("values", "scales", "sums")
        )
        return cls(values, scales, parts[0].balance, sums)

    def to_dense(self, outputs: Tensor | slice = slice(None)) -> Tensor:
        return self.values[outputs] * self.scales[outputs, None] * self.balance

    def __call__(self, x: Tensor, bias: Tensor | None, dims: int = 1) -> Tensor:
        """`F.linear` over the last `dims` dimensions of x, which may be a view of overlapping windows."""
        if not (shape := x.shape[:-dims]).numel():
            return x.new_zeros(*shape, len(self.scales))
        gains, operands, sums = self._prepared
        x = torch.mul(x, gains.view(x.shape[-dims:]), out=x.new_empty(x.shape)).view(-1, len(gains))
        if len(gains) % 4:
            x = F.pad(x, (0, -len(gains) % 4))
        # Each row as bytes, then its step and its lowest value as floats. Those 8 bytes meet weights of zero.
        rows = torch.ops.quantized.embedding_bag_byte_prepack.default(x)
        step, low = rows.view(torch.float32)[:, -2:].chunk(2, 1)
        low = torch.add(low, x.amax(1, keepdim=True), alpha=0)  # rounding has passed over any NaN
        y = torch.ops.onednn.qlinear_pointwise.default(rows, 1.0, 0, *operands, None, 1.0, 0, x.dtype, "none", [], "")
        y = y.mul_(step) if bias is None else torch.addcmul(bias, y, step, out=y)
        return y.addcmul_(low, sums).view(*shape, -1)

    @cached_property
    def _prepared(self) -> tuple[Tensor, tuple[Tensor, ...], Tensor]:
        values = torch.ops.onednn.qlinear_prepack(F.pad(self.values, (0, -len(self.balance) % 4 + 8)), None)
        return self.balance * GAIN, (values, self.scales / GAIN, torch.zeros(1, dtype=torch.long)), self.sums / GAIN


class Int8Twin(Packed):
    """Whoever reaches for the weight gets its rounded values as floats, and the layer then runs in float32."""

    packed: Int8Weight | None
    bias: Any

    def windows(self, x: Tensor) -> Tensor:
        """The inputs of each output, with the channels last."""
        return x

    def arranged(self, y: Tensor) -> Tensor:
        """The outputs, from channels last to the layer's own order."""
        return y

    def hold(self, packed: Int8Weight, *, shared: bool) -> None:
        """A weight that is also the embedding stays, and `packed` serves only until it changes."""
        weight = vars(self)["_parameters"]["weight"]
        self._shape, self._shared = weight.shape, (weight._version, weight.data_ptr()) if shared else None
        if not shared:
            weight.data = torch.empty(0)
        self.packed = packed

    def current(self) -> Int8Weight | None:
        if self._shared is None:
            return self.packed
        weight = vars(self)["_parameters"]["weight"]
        return self.packed if self._shared == (weight._version, weight.data_ptr()) else None

    def infer(self, x: Tensor) -> Tensor:
        if (packed := self.current()) is None:
            return self.original().forward(self, x)
        return self.arranged(packed(self.windows(x), vars(self)["_parameters"]["bias"], len(self._shape) - 1))

    def thaw(self) -> None:
        if (packed := self.packed) is not None and self._shared is None:
            with torch.inference_mode(False):
                weight = packed.to_dense().view(self._shape[0], *self._shape[2:], -1).movedim(-1, 1)
                vars(self)["_parameters"]["weight"].data = weight.contiguous()
        vars(self)["packed"] = None


class Int8Linear(Int8Twin, nn.Linear):
    pass


class Int8Conv1d(Int8Twin, Conv1d):
    @classmethod
    def suits(cls, module: Any) -> bool:
        return (module.groups, module.padding, module.dilation) == (1, (0,), (1,))

    def windows(self, x: Tensor) -> Tensor:
        return x.unfold(1, *self.kernel_size, *self.stride).mT  # [B, T', K, C]


class Int8Conv2d(Int8Twin, nn.Conv2d):
    @classmethod
    def suits(cls, module: Any) -> bool:
        plain = (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        return plain and not isinstance(module.padding, str)

    def windows(self, x: Tensor) -> Tensor:
        tall, wide = map(int, self.padding)
        x = F.pad(x.permute(0, 2, 3, 1), (0, 0, wide, wide, tall, tall))  # [B, H, W, C]
        for dim, size, stride in zip((1, 2), self.kernel_size, self.stride, strict=True):
            x = x.unfold(dim, size, stride)
        return x.movedim(3, -1)  # [B, H', W', K, K, C]

    def arranged(self, y: Tensor) -> Tensor:
        return y.permute(0, 3, 1, 2)


TWINS: dict[type, type[Int8Twin]] = {twin.original(): twin for twin in (Int8Linear, Int8Conv1d, Int8Conv2d)}


def install(model: nn.Module, weights: Mapping[str, Int8Weight]) -> None:
    """Turn the named layers into twins that hold these weights."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, packed in weights.items():
        layer: Any = model.get_submodule(name)
        layer.__class__, shared = TWINS[type(layer)], id(layer.weight) in embeddings
        layer.hold(packed, shared=shared)
