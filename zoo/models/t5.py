"""T5 (Raffel et al., 2020), with the changes of version 1.1 that Flan-T5 and mT5 (Xue et al., 2021) share.

    source ids [B, S] -> embedding -> Encoder -> memory [B, S, D]
                                                   |
    target ids [B, T] -> embedding -> Decoder <----+  -> output -> logits [B, T, V]

There are no biases and no position embeddings. Position enters only as a learned term in the attention scores,
which all layers of a stack share.

A trained T5's residual stream outgrows float16. So it is kept in float32, and each norm hands its branch an
input in the weights' precision.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..key_values import Cache, KeyValues, causal_mask
from ..layers import Attention, check_choices, length_mask
from ..tagging import Tagging
from ..tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class T5Config:
    """The defaults are the original Small."""

    vocabulary_size: int = 32_128
    start_id: int = 0  # the decoder's first input
    end_id: int = 1

    encoder_depth: int = 6
    decoder_depth: int = 6
    dim: int = 512
    heads: int = 8
    head_dim: int = 64  # heads * head_dim need not be dim
    inner_dim: int = 2048
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    gated: bool = False  # multiply the activation by a second projection (Shazeer, 2020)
    position_buckets: int = 32
    max_distance: int = 128  # all greater distances share a bucket
    norm_eps: float = 1e-6
    tied: bool = True  # the output layer's weight is the embedding's
    scale_output: bool = True  # divide the output layer's input by sqrt(dim), which suits a tied weight
    dropout: float = 0.1

    def __post_init__(self) -> None:
        check_choices(self)
        if min(self.encoder_depth, self.decoder_depth, self.dim, self.heads, self.head_dim, self.inner_dim) < 1:
            raise ValueError("sizes and depths must be positive")
        if not 2 <= self.position_buckets // 2 < self.max_distance:
            raise ValueError("position_buckets must be at least 4, and less than twice max_distance")
        if max(self.start_id, self.end_id) >= self.vocabulary_size:
            raise ValueError(f"the start and end ids must be among the vocabulary's {self.vocabulary_size}")


SMALL = T5Config()
BASE = replace(SMALL, encoder_depth=12, decoder_depth=12, dim=768, heads=12, inner_dim=3072)
FLAN_BASE = replace(BASE, inner_dim=2048, activation="gelu_tanh", gated=True, tied=False, scale_output=False)
MT5_BASE = replace(FLAN_BASE, vocabulary_size=250_112)


class RMSNorm(nn.Module):
    """A layer norm with no mean and no bias (Zhang and Sennrich, 2019)."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.dim))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return F.rms_norm(x, weight.shape, eps=self.eps).to(weight.dtype) * weight

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class PositionBias(nn.Module):
    """A learned score for each head and distance. Near distances have a bucket each, and far ones share ever more."""

    def __init__(self, config: T5Config, *, two_way: bool) -> None:
        super().__init__()
        self.two_way, self.max_distance = two_way, config.max_distance
        self.weight = nn.Parameter(torch.zeros(config.position_buckets, config.heads))

    def forward(self, offsets: Tensor, mask: Tensor) -> Tensor:
        """Each key's position less its query's [B, queries, keys] -> a term for the scores [B, H, queries, keys]."""
        bias = self.weight.T[:, self.buckets(offsets)].transpose(0, 1)
        return torch.where(mask[:, None], bias, torch.finfo(bias.dtype).min)

    def buckets(self, offsets: Tensor) -> Tensor:
        count = len(self.weight) // 2 if self.two_way else len(self.weight)  # for each direction
        distance, near = offsets.abs(), count // 2
        share = torch.log(distance.clamp(min=near) / near) / math.log(self.max_distance / near)
        far = (near + (share * (count - near)).long()).clamp(max=count - 1)
        bucket = torch.where(distance < near, distance, far)
        return bucket + count * (offsets > 0) if self.two_way else bucket

    def extra_repr(self) -> str:
        return f"two_way={self.two_way}, max_distance={self.max_distance}"


def without_overflow(linear: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`linear(x)` in `dtype`. For float16, x is scaled down and the result back up, as a layer with no bias allows."""
    if dtype != torch.float16:
        return linear(x)
    scale = 16 * x.detach().abs().amax(-1, keepdim=True).float().clamp(min=1 / 16)
    return linear((x / scale).to(dtype)) * scale  # float32


class T5Attention(Attention):
    """Scores are not divided by sqrt(d). The queries' initial weights are smaller instead."""

    def __init__(self, config: T5Config) -> None:
        super().__init__(config.dim, config.heads, config.dropout, head_dim=config.head_dim, bias=False, scale=1.0)

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor | None = None, cache: KeyValues | None = None) -> Tensor:
        return without_overflow(self.output, self.context(x, mask, memory, cache), x.dtype)


class T5FeedForward(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        activations = {"relu": nn.ReLU(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh"), "silu": nn.SiLU()}
        self.up = nn.Linear(config.dim, config.inner_dim, bias=False)
        self.activation = activations[config.activation]
        self.gate = nn.Linear(config.dim, config.inner_dim, bias=False) if config.gated else None
        self.dropout = nn.Dropout(config.dropout)
        self.down = nn.Linear(config.inner_dim, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.activation(self.up(x))  # [B, T, inner]
        if self.gate is not None:
            inner = (inner.float() if x.dtype == torch.float16 else inner) * self.gate(x)
        return without_overflow(self.down, self.dropout(inner), x.dtype)


class EncoderLayer(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(config), T5Attention(config)
        self.feed_forward_norm, self.feed_forward = RMSNorm(config), T5FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), bias))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class DecoderLayer(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(config), T5Attention(config)
        self.cross_attention_norm, self.cross_attention = RMSNorm(config), T5Attention(config)
        self.feed_forward_norm, self.feed_forward = RMSNorm(config), T5FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, bias: Tensor, memory: Tensor, memory_mask: Tensor,
        own_cache: KeyValues | None = None, memory_cache: KeyValues | None = None,
    ) -> Tensor:  # fmt: skip
        x = x + self.dropout(self.attention(self.attention_norm(x), bias, None, own_cache))
        x = x + self.dropout(self.cross_attention(self.cross_attention_norm(x), memory_mask, memory, memory_cache))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Encoder(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.position = PositionBias(config, two_way=True)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_depth))
        self.norm = RMSNorm(config)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        positions = torch.arange(x.shape[1], device=x.device)
        bias = self.position(positions - positions[None, :, None], mask[:, None])  # [B, H, S, S]
        x = self.dropout(x)
        for layer in self.layers:
            x = layer(x, bias)
        return self.dropout(self.norm(x))


class Decoder(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.position = PositionBias(config, two_way=False)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_depth))
        self.norm = RMSNorm(config)

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor, cache: Cache | None) -> Tensor:
        # A token sees just its own past and itself, so counting what it sees gives the positions.
        positions = mask.cumsum(-1)  # [B, T, keys]
        bias = self.position(positions - positions[:, :, -1:], mask)  # [B, H, T, keys]
        x = self.dropout(x)
        for number, layer in enumerate(self.layers):
            caches = () if cache is None else (cache.own[number], cache.memory[number])
            x = layer(x, bias, memory, memory_mask, *caches)
        return self.dropout(self.norm(x))


class T5(nn.Module):
    def __init__(self, config: T5Config = SMALL, tokenizer: Tokenizer | None = None) -> None:
        super().__init__()
        self.config = config
        self.tokenizer, self.tagging = tokenizer, Tagging()  # for the tasks; they are saved with the weights

        self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocabulary_size, config.dim), freeze=False)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.output = nn.Linear(config.dim, config.vocabulary_size, bias=False)
        if config.tied:
            self.output.weight = self.embedding.weight
        if not self.embedding.weight.is_meta:  # a model on the meta device is about to get a checkpoint's weights
            _initialize(self)

    def forward(self, source: Tensor, target: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Source ids [B, S] with their lengths [B], and target ids [B, T] from `start_id` on -> logits [B, T, V]."""
        return self.output(self.decode(target, *self.encode(source, lengths)))

    def encode(self, source: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Ids [B, S] and how many of each row are real [B] -> the memory [B, S, D] and its mask [B, S]."""
        batch, size = source.shape
        lengths = torch.full((batch,), size) if lengths is None else torch.as_tensor(lengths)
        if lengths.shape != (batch,):
            raise ValueError(f"expected {batch} lengths, not a tensor of shape {list(lengths.shape)}")
        mask = length_mask(lengths.to(source.device), size)
        return self.encoder(self._embed(source), mask), mask

    def decode(
        self, target: Tensor, memory: Tensor, memory_mask: Tensor,
        cache: Cache | None = None, mask: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Ids [B, T] -> the output layer's input [B, T, D].

        With a cache, give only the ids that are new. They follow all that it holds, unless a `mask`
        [B, T, slots + T] gives each a past of its own, as the search does for its hypotheses.
        """
        mask = causal_mask(target, cache) if mask is None else mask
        x = self.decoder(self._embed(target), mask, memory, memory_mask, cache)
        return x * self.config.dim**-0.5 if self.config.scale_output else x

    def _embed(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        return x.to(torch.promote_types(x.dtype, torch.float32))

    def extra_repr(self) -> str:
        return f"scale_output={self.config.scale_output}"


@torch.no_grad()
def _initialize(model: T5) -> None:
    """The scales that the original starts pre-training from."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            fan_in = module.in_features * (model.config.head_dim if name.endswith("query") else 1)
            module.weight.normal_(std=fan_in**-0.5)
        elif isinstance(module, PositionBias):
            module.weight.normal_(std=model.config.dim**-0.5)
    model.embedding.weight.normal_()
