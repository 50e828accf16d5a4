"""The Transformer decoder (Vaswani et al., 2017), post-norm or pre-norm.

ids [B, T] -> embedding + position -> norm -> DecoderLayer ... -> [B, T, D]
                                                ^
                                                memory [B, S, D], from any encoder
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..key_values import Cache, KeyValues, causal_mask
from ..layers import Attention, FeedForward, check_choices, sinusoids


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The defaults are those of NVIDIA's SLURP model."""

    vocabulary_size: int = 58
    start_id: int = 1
    end_id: int = 2
    max_tokens: int = 512  # how many positions there are
    search_limit: int = 512  # where a search stops unless told otherwise
    learned_positions: bool = False  # or else sinusoids
    embedding_norm: bool = True
    tied: bool = False  # a head's output layer is the embedding, and has no bias

    depth: int = 3
    dim: int = 512
    heads: int = 8
    inner_dim: int = 2048
    activation: Literal["relu", "gelu"] = "relu"
    key_bias: bool = True
    pre_norm: bool = False  # normalise each branch's input rather than each residual sum
    final_norm: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_choices(self)
        if min(self.depth, self.dim, self.heads, self.inner_dim, self.max_tokens - 1, self.search_limit - 1) < 1:
            raise ValueError("sizes must be positive")
        if self.dim % self.heads or self.dim % 2:
            raise ValueError(f"dim {self.dim} must be even and divide into {self.heads} heads")
        if max(self.start_id, self.end_id) >= self.vocabulary_size:
            raise ValueError(f"the start and end ids must be among the vocabulary's {self.vocabulary_size}")


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        dim, heads, dropout = config.dim, config.heads, config.dropout
        activation = nn.ReLU() if config.activation == "relu" else nn.GELU()
        self.pre_norm = config.pre_norm
        self.attention = Attention(dim, heads, dropout, key_bias=config.key_bias)
        self.attention_norm = nn.LayerNorm(dim)
        self.cross_attention = Attention(dim, heads, dropout, key_bias=config.key_bias)
        self.cross_attention_norm = nn.LayerNorm(dim)
        self.feed_forward = FeedForward(dim, config.inner_dim, 0.0, activation=activation)
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor,
        own_cache: KeyValues | None = None, memory_cache: KeyValues | None = None,
    ) -> Tensor:  # fmt: skip
        x = self._add(x, self.attention_norm, lambda x: self.attention(x, mask, None, own_cache))
        x = self._add(
            x, self.cross_attention_norm, lambda x: self.cross_attention(x, memory_mask, memory, memory_cache)
        )
        return self._add(x, self.feed_forward_norm, self.feed_forward)

    def _add(self, x: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return x + self.dropout(branch(norm(x))) if self.pre_norm else norm(x + self.dropout(branch(x)))

    def extra_repr(self) -> str:
        return f"pre_norm={self.pre_norm}"


class TransformerDecoder(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocabulary_size, config.dim), freeze=False)
        table = torch.empty(config.max_tokens, config.dim)
        self.positions = nn.Parameter(table) if config.learned_positions else nn.Buffer(table)
        self.embedding_norm = nn.LayerNorm(config.dim) if config.embedding_norm else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.dim) if config.final_norm else nn.Identity()

        if not table.is_meta:  # a model on the meta device is about to get a checkpoint's weights
            nn.init.normal_(self.embedding.weight, std=config.dim**-0.5)
            self.positions.data = sinusoids(torch.arange(config.max_tokens), config.dim) / math.sqrt(config.dim)

    def forward(
        self, ids: Tensor, memory: Tensor, memory_mask: Tensor, cache: Cache | None = None, mask: Tensor | None = None,
        *, condition: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Ids [B, T] -> [B, T, D]. A `condition` [B, 1, D], such as a language's embedding, is added to each id's.

        With a cache, give only the ids that are new. They follow all that it holds, unless a `mask`
        [B, T, slots + T] gives each a past of its own, as the search does for its hypotheses.
        """
        if mask is None:
            mask = causal_mask(ids, cache)
            if mask.shape[-1] > len(self.positions):
                raise ValueError(f"this decoder takes {len(self.positions)} tokens, not {mask.shape[-1]}")
        # A token sees just its own past and itself, so counting what it sees gives its position.
        x = self.embedding(ids) + F.embedding(mask.sum(-1) - 1, self.positions)
        x = self.dropout(self.embedding_norm(x if condition is None else x + condition))
        for number, layer in enumerate(self.layers):
            caches = () if cache is None else (cache.own[number], cache.memory[number])
            x = layer(x, mask[:, None], memory, memory_mask, *caches)
        return self.norm(x)
