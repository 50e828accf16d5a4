"""HuBERT (Hsu et al., 2021) and wav2vec 2.0 (Baevski et al., 2020): one network, pre-trained in two ways.

    waveform [B, N]
      -> FeatureExtractor    seven strided convolutions, a frame every 20 ms    [B, T, C]
      -> FeatureProjection                                                      [B, T, D]
      -> SpanMasking         in training only
      +  PositionalConv      relative position, from a wide convolution
      -> TransformerLayer    12 in Base, 24 in Large                            [B, T, D]

An utterance gives the same output alone as in any batch. Frames past its length hold no meaning.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import (
    Attention,
    Conv1d,
    FeedForward,
    UtteranceNorm,
    WeightNormConv1d,
    centre,
    check_choices,
    checked_layers,
    checked_lengths,
    length_mask,
    random_spans,
)


@dataclass(frozen=True, kw_only=True)
class HubertConfig:
    """The defaults are Base."""

    sample_rate: int = 16_000
    normalize: bool = True  # bring each waveform to zero mean and unit variance

    conv_channels: tuple[int, ...] = (512,) * 7
    conv_kernels: tuple[int, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_strides: tuple[int, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    conv_norm: Literal["group", "layer"] = "group"  # over time in the first block, or over channels in all
    projection_norm: bool = True

    position_kernel: int = 128
    position_groups: int = 16

    depth: int = 12
    dim: int = 768
    heads: int = 12
    inner_dim: int = 3072
    pre_norm: bool = False  # normalise each branch's input rather than each residual sum
    norm_eps: float = 1e-5

    # The rest acts in training only.
    dropout: float = 0.1
    projection_dropout: float = 0.0
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1
    layer_drop: float = 0.1  # the chance that a step skips a layer (Fan et al., 2019)
    time_mask_share: float = 0.05
    time_mask_span: int = 10
    time_mask_at_least: int = 2
    channel_mask_share: float = 0.0
    channel_mask_span: int = 10
    channel_mask_at_least: int = 0

    def __post_init__(self) -> None:
        check_choices(self)
        if not 0 < len(self.conv_channels) == len(self.conv_kernels) == len(self.conv_strides):
            raise ValueError("conv_channels, conv_kernels and conv_strides need one entry for each convolution")
        sizes = (self.sample_rate, self.dim, self.heads, self.position_groups, self.position_kernel)
        if min(*sizes, self.inner_dim, *self.conv_channels, *self.conv_kernels, *self.conv_strides) < 1:
            raise ValueError("sizes, strides and the sample rate must be positive")
        if self.dim % self.heads or self.dim % self.position_groups:
            raise ValueError(
                f"dim {self.dim} must divide into {self.heads} heads and {self.position_groups} position groups"
            )


BASE = HubertConfig()
LARGE = replace(BASE, conv_bias=True, conv_norm="layer", depth=24, dim=1024, heads=16, inner_dim=4096, pre_norm=True)


class ConvBlock(nn.Module):
    def __init__(self, config: HubertConfig, index: int) -> None:
        super().__init__()
        inputs, channels = (1, *config.conv_channels)[index : index + 2]
        kernel, stride = config.conv_kernels[index], config.conv_strides[index]
        self.conv = Conv1d(inputs, channels, kernel, stride, bias=config.conv_bias)
        self.group_norm = UtteranceNorm(channels) if config.conv_norm == "group" and index == 0 else None
        self.layer_norm = nn.LayerNorm(channels) if config.conv_norm == "layer" else None
        self.activation = nn.GELU()

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        # The convolution is unpadded, so no frame within the new length has seen the batch's padding.
        x, lengths = self.conv(x), self.conv.output_lengths(lengths)  # [B, T / stride, C]
        if self.group_norm is not None:
            x = self.group_norm(x, lengths)
        if self.layer_norm is not None:
            x = self.layer_norm(x)
        return self.activation(x), lengths


class FeatureExtractor(nn.Module):
    """[B, N, 1] -> [B, T, C]. Frame t sees the `reach` samples from t * `hop` on: 400 and 320 in the papers."""

    def __init__(self, config: HubertConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ConvBlock(config, index) for index in range(len(config.conv_channels)))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[1] < self.reach:  # convolutions would refuse this; it comes out with length 0
            x = F.pad(x, (0, 0, 0, self.reach - x.shape[1]))
        for block in self.blocks:
            x, lengths = block(x, lengths)
        return x, lengths

    @property
    def hop(self) -> int:
        return math.prod(conv.stride[0] for conv in self._convs())

    @property
    def reach(self) -> int:
        reach = 1
        for conv in reversed(self._convs()):
            reach = (reach - 1) * conv.stride[0] + conv.kernel_size[0]
        return reach

    def _convs(self) -> list[nn.Conv1d]:
        return [module for module in self.modules() if isinstance(module, nn.Conv1d)]


class FeatureProjection(nn.Module):
    def __init__(self, config: HubertConfig) -> None:
        super().__init__()
        channels = config.conv_channels[-1]
        self.norm = nn.LayerNorm(channels, config.norm_eps) if config.projection_norm else nn.Identity()
        self.linear = nn.Linear(channels, config.dim)
        self.dropout = nn.Dropout(config.projection_dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.linear(self.norm(x)))  # [B, T, C] -> [B, T, D]


class SpanMasking(nn.Module):
    """In training, spans of frames become a learned vector and spans of channels become zero."""

    def __init__(self, config: HubertConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(torch.zeros(config.dim))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        config, (_, frames, dim) = self.config, x.shape
        if self.training and config.time_mask_share:
            share, span, at_least = config.time_mask_share, config.time_mask_span, config.time_mask_at_least
            hidden = random_spans(lengths, frames, share, span, at_least)  # [B, T]
            x = torch.where(hidden[:, :, None], self.embedding.to(x.dtype), x)
        if self.training and config.channel_mask_share:
            share, span, at_least = config.channel_mask_share, config.channel_mask_span, config.channel_mask_at_least
            hidden = random_spans(torch.full_like(lengths, dim), dim, share, span, at_least)  # [B, D]
            x = x.masked_fill(hidden[:, None, :], 0)
        return x


class PositionalConv(nn.Module):
    def __init__(self, config: HubertConfig) -> None:
        super().__init__()
        kernel = config.position_kernel
        self.conv = WeightNormConv1d(config.dim, kernel, padding=kernel // 2, groups=config.position_groups)
        self.activation = nn.GELU()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        # Past its end an utterance must meet zeros, as it would alone.
        x = x.masked_fill(~mask[:, :, None], 0)
        return self.activation(self.conv(x)[:, : x.shape[1]])  # an even kernel gives one frame too many


class TransformerLayer(nn.Module):
    def __init__(self, config: HubertConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.attention = Attention(config.dim, config.heads, config.attention_dropout)
        self.attention_norm = nn.LayerNorm(config.dim, config.norm_eps)
        self.feed_forward = FeedForward(config.dim, config.inner_dim, config.activation_dropout)
        self.feed_forward_norm = nn.LayerNorm(config.dim, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.pre_norm:
            x = x + self.dropout(self.attention(self.attention_norm(x), mask))
            return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        x = self.attention_norm(x + self.dropout(self.attention(x, mask)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))

    def extra_repr(self) -> str:
        return f"pre_norm={self.pre_norm}"


class Hubert(nn.Module):
    def __init__(self, config: HubertConfig = BASE) -> None:
        super().__init__()
        self.config = config
        self.extractor = FeatureExtractor(config)
        self.projection = FeatureProjection(config)
        self.masking = SpanMasking(config)
        self.position = PositionalConv(config)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.dim, config.norm_eps)  # after pre-norm layers, before post-norm ones

        self.dim, self.sample_rate = config.dim, config.sample_rate
        if not self.norm.weight.is_meta:  # a model on the meta device is about to get a checkpoint's weights
            self.apply(_initialize)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Samples [B, N] and how many of each row are real [B] -> features [B, T, D] and their lengths [B]."""
        last = len(self.layers)
        states, lengths = self.hidden_states(waveform, lengths, layers=[last])
        return self.norm(states[last]) if self.config.pre_norm else states[last], lengths

    def hidden_states(
        self, waveform: Tensor, lengths: Tensor | None = None, *, layers: Iterable[int] | None = None
    ) -> tuple[dict[int, Tensor], Tensor]:
        """The chosen layers' outputs [B, T, D], by default all, and their lengths. No higher layer runs.

        Layer 0 is the Transformer's input and layer n the output of `self.layers[n - 1]`, whatever
        else is chosen or dropped. None of them includes the closing norm of a pre-norm model.
        """
        chosen = checked_layers(layers, len(self.layers))

        x, lengths = self.extractor(*self._prepare(waveform, lengths))  # [B, T, C]
        x = self.masking(self.projection(x), lengths)  # [B, T, D]
        mask = length_mask(lengths, x.shape[1])  # [B, T]
        x = x + self.position(x, mask)
        x = self.dropout(x if self.config.pre_norm else self.norm(x))

        states = {0: x} if 0 in chosen else {}
        for number, layer in enumerate(self.layers[: max(chosen)], start=1):
            dropped = self.training and self.config.layer_drop > 0 and torch.rand(()) < self.config.layer_drop
            if not dropped:
                x = layer(x, mask)
            if number in chosen:
                states[number] = x
        return states, lengths

    @property
    def hop(self) -> int:
        return self.extractor.hop

    def extra_repr(self) -> str:
        return f"sample_rate={self.sample_rate}, normalize={self.config.normalize}"

    def _prepare(self, waveform: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """[B, N] -> [B, N, 1], normalised, with silent padding, in the weights' precision."""
        lengths = checked_lengths(waveform, lengths)
        x = waveform.masked_fill(~length_mask(lengths, waveform.shape[1]), 0)[:, :, None]
        if self.config.normalize:
            x, variance = centre(x, lengths)
            x = x * torch.rsqrt(variance + 1e-7)
        return x.to(next(self.parameters(), x).dtype), lengths


@torch.no_grad()
def _initialize(module: nn.Module) -> None:
    """The scales that the originals start pre-training from."""
    if isinstance(module, WeightNormConv1d):
        module.weight.normal_(std=2 / math.sqrt(module.kernel_size[0] * module.in_channels))
        module.gain.copy_(module.weight.norm(dim=(0, 1), keepdim=True))
    elif isinstance(module, Conv1d):
        nn.init.kaiming_normal_(module.weight)
    elif isinstance(module, nn.Linear):
        module.weight.normal_(std=0.02)
    elif isinstance(module, SpanMasking):
        module.embedding.uniform_()
    if isinstance(module, Conv1d | nn.Linear) and module.bias is not None:
        module.bias.zero_()
