"""Twins for training in float32 on x86 CPUs. Their gradients differ from the originals' by rounding alone."""

from typing import Any

import torch
from torch import Tensor, nn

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
        return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and not torch.is_autocast_enabled("cpu")

    def infer(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self.weight, self.bias)


def pack_for_training(model: nn.Module) -> None:
    """Speed up a model's forward and backward passes on the CPU, in place. `unpack` undoes it."""
    for module in model.modules():
        if type(module) is nn.Linear and onednn.available():
            module.__class__ = TrainedLinear
