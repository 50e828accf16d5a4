"""Twins for training on the CPU. They differ from the originals by rounding, and in which elements they drop."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import DotProduct
from . import onednn
from .twin import Twin


class _Product(torch.autograd.Function):
    """`F.linear`, with all three of its products on oneDNN."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn.linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        rows = grad.reshape(-1, len(weight))  # [N, outputs]
        return (
            onednn.linear(grad, weight.T) if for_x else None,
            onednn.linear(rows.T, x.reshape(len(rows), -1).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class TrainedLinear(Twin, nn.Linear):
    def applies(self, x: Tensor) -> bool:
        if not x.is_cpu or not x.numel():
            return False
        if torch.is_autocast_enabled("cpu"):
            frozen = not any(weight.requires_grad for weight in self.parameters())
            return frozen and onednn.BFLOAT16 and torch.get_autocast_dtype("cpu") == torch.bfloat16
        return x.dtype == torch.float32

    def infer(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return _Product.apply(x, self.weight, self.bias)
        return _FrozenProduct.apply(x.bfloat16(), *self.in_bfloat16)

    @cached_property
    def in_bfloat16(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Under an adapter, autocast would round and lay out the same weight twice in every step."""
        weight = self.weight.bfloat16()
        return onednn.pack(weight), onednn.pack(weight.T), None if self.bias is None else self.bias.bfloat16()

    def release(self) -> None:
        vars(self).pop("in_bfloat16", None)
        super().release()


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, forth: Tensor, back: Tensor, bias: Tensor | None) -> Tensor:
        context.back = back
        return onednn.linear(x, forth, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return onednn.linear(grad, context.back), None, None, None


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout`, with the rate rounded to 16 bits. torch draws a double for each element, on one core."""
    dropped = round(rate * 2**16)
    if not 0 < dropped < 2**16:
        return F.dropout(x, rate)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = bits.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15
    return (x * kept.view(torch.uint8)).mul_(2**16 / (2**16 - dropped))  # one byte of each is kept for the gradient


class QuickDropout(Twin, nn.Dropout):
    def applies(self, x: Tensor) -> bool:
        return self.training and x.is_cpu

    def infer(self, x: Tensor) -> Tensor:
        return dropout(x, self.p)


class QuickDotProduct(Twin, DotProduct):
    """With dropout, torch has no fused attention for the CPU either, and in 16 bits its backward pass is slow."""

    def applies(self, x: Tensor) -> bool:
        return self.training and x.is_cpu and (self.dropout > 0 or torch.is_autocast_enabled("cpu"))

    def infer(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        scores = (query * self.scale_for(query) @ key.mT).float()
        bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, torch.finfo(scores.dtype).min / 2)
        return dropout((scores + bias).softmax(-1).to(value.dtype), self.dropout) @ value


def pack_for_training(model: nn.Module) -> None:
    """Speed up a model's forward and backward passes on the CPU, in place. `unpack` undoes it."""
    twins: list[type[Twin]] = [QuickDropout, QuickDotProduct, *[TrainedLinear] * onednn.available()]
    for module in model.modules():
        module.__class__ = next((twin for twin in twins if type(module) is twin.original()), type(module))
