"""Twins of the attention layers for float32 on x86 CPUs. They differ from the originals by rounding alone."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import Attention, DotProduct
from ..models.conformer import RelativeAttention, by_key
from ..models.t5 import T5Attention
from . import onednn
from .int8 import Int8Weight
from .twin import Twin, untouched


class JointProjections(Twin):
    """Queries, keys and values from one product, where each call's fixed cost counts: in steps, and in 8 bits.

    The joint weight is a copy. It is made at the first step, and serves while none of the three is reached for.
    """

    joint: tuple[list[Any], Any] | None = None
    heads: int

    def project(self, x: Tensor, step: bool = False) -> tuple[Tensor, ...]:
        layers: list[Any] = [self.query, self.key, self.value]
        parts: list[Any] = [vars(layer).get("packed") for layer in layers]
        joint, kinds = self.joint, set(map(type, parts))
        worth_it = kinds == {Int8Weight} or (step and kinds == {Tensor})
        if not worth_it or not self.applies(x) or not untouched(layers, (nn.Linear,)):
            return Attention.project(self, x)  # type: ignore[arg-type]
        if joint is None or not all(map(operator.is_, joint[0], parts)):
            self.joint = joint = parts, Int8Weight.joined(parts) if kinds == {Int8Weight} else _joined(parts)
        if joint[1] is None:
            return Attention.project(self, x)  # type: ignore[arg-type]
        biases = [layer.bias for layer in layers]
        if present := [bias for bias in biases if bias is not None]:
            biases = [torch.zeros_like(present[0]) if bias is None else bias for bias in biases]
        y = joint[1](x, torch.cat(biases) if present else None)
        return y.view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()

    def release(self) -> None:
        vars(self).pop("joint", None)
        super().release()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"joint": None}


def _joined(parts: list[Tensor]) -> Callable[[Tensor, Tensor | None], Tensor]:
    weight = onednn.pack(torch.cat([part.to_dense() for part in parts]))
    return lambda x, bias: onednn.linear(x, weight, bias)


class JointAttention(JointProjections, Attention):
    forward = Attention.forward


class JointT5Attention(JointProjections, T5Attention):
    forward = T5Attention.forward


class UnfusedDotProduct(Twin, DotProduct):
    """Attention as plain products where they beat the fused kernel: in a batch of steps, and on long clips."""

    MIN_ROWS, MIN_FRAMES = 4, 280

    def infer(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        batch, _, queries, _ = query.shape
        if queries == 1 and batch >= self.MIN_ROWS:
            return self.weights(query, key, mask) @ value
        long = onednn.WIDE and queries >= self.MIN_FRAMES
        if long and mask.shape == (batch, 1, 1, key.shape[2]) and not mask.is_floating_point():
            return _head_by_head(query * self.scale_for(query), key, value, mask[:, 0, 0])
        return DotProduct.forward(self, query, key, value, mask)


class LongRelativeAttention(JointProjections, RelativeAttention):
    """On a long clip, holds the position scores of only one head at a time."""

    MIN_FRAMES = 200
    forward = RelativeAttention.forward

    def weigh(
        self, for_content: Tensor, for_position: Tensor, key: Tensor, positions: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        if key.shape[2] < self.MIN_FRAMES or not self.applies(key) or not untouched([self.attend], (DotProduct,)):
            return RelativeAttention.weigh(self, for_content, for_position, key, positions, value, mask)

        def position_scores(row: int, head: int) -> Tensor:
            return by_key(onednn.linear(for_position[row, head].contiguous(), positions[0, head].contiguous()))

        query = for_content * self.attend.scale_for(for_content)
        return _head_by_head(query, key, value, mask, position_scores)


def _head_by_head(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, more_scores: Callable[[int, int], Tensor] | None = None
) -> Tensor:
    """Attention as two oneDNN products for each head, for a query that is already scaled and a mask [B, keys]."""
    batch, heads, frames, _ = query.shape
    # A mask over the keys is the bias of a linear layer whose weight is the keys.
    bias = torch.where(mask, 0.0, torch.finfo(query.dtype).min / 2)
    context = query.new_empty(batch, frames, heads, value.shape[-1])
    for row in range(batch):
        for head in range(heads):
            scores = onednn.linear(query[row, head].contiguous(), key[row, head].contiguous(), bias[row])
            if more_scores is not None:
                scores += more_scores(row, head)
            weights = torch.softmax(scores, -1, out=scores)  # [T, keys]
            context[row, :, head] = onednn.linear(weights, value[row, head].contiguous().T)
    return context.transpose(1, 2)


TWINS: list[type[Twin]] = [JointAttention, JointT5Attention, UnfusedDotProduct, LongRelativeAttention]
