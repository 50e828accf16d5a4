"""The Conformer (Gulati et al., 2020), as NVIDIA's NeMo builds it.

    waveform [B, N]
      -> LogMel            a frame every 10 ms                               [B, F, mels]
      -> Subsampling       strided 2-D convolutions, to a frame every 40 ms  [B, T, D]
      -> ConformerLayer    half feed-forward, attention, convolution, half feed-forward

An utterance gives the same output alone as in any batch. Frames past its length hold no meaning.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import (
    Attention,
    Conv1d,
    FeedForward,
    centre,
    check_choices,
    checked_layers,
    checked_lengths,
    length_mask,
    mel_filters,
    sinusoids,
)


@dataclass(frozen=True, kw_only=True)
class ConformerConfig:
    """The defaults are Large."""

    sample_rate: int = 16_000
    window: int = 400  # in samples, as are the next two
    window_hop: int = 160
    fft_size: int = 512
    mels: int = 80
    preemphasis: float = 0.97
    log_floor: float = 2**-24
    normalize: bool = True  # bring each mel bin to zero mean and unit variance over the utterance
    # NeMo before 2.5 mirrors a clip's ends, keeps one more frame, and lets its padding into the subsampling.
    old_edges: bool = False
    pad_to: int = 0  # with old edges, that padding goes up to a multiple of this many frames

    subsampling: int = 4
    subsampling_channels: int = 512
    separable: bool = False  # in all subsampling convolutions but the first, as in Fast Conformer
    scale_input: bool = True  # by sqrt(dim)

    depth: int = 18
    dim: int = 512
    heads: int = 8
    inner_dim: int = 2048
    kernel: int = 31
    conv_norm: Literal["batch_norm", "layer_norm"] = "batch_norm"
    bias: bool = True  # in the layers' linear maps and convolutions

    # The rest acts in training only.
    dither: float = 1e-5
    dropout: float = 0.1
    attention_dropout: float = 0.1

    def __post_init__(self) -> None:
        check_choices(self)
        sizes = (self.sample_rate, self.window_hop, self.mels, self.subsampling_channels, self.heads, self.inner_dim)
        if min(*sizes, self.dim) < 1 or not 0 < self.window <= self.fft_size:
            raise ValueError("sizes must be positive, and the window no longer than fft_size")
        if self.subsampling < 2 or self.subsampling.bit_count() != 1:
            raise ValueError(f"subsampling {self.subsampling} is not a power of two")
        if self.dim % self.heads or self.dim % 2 or self.kernel % 2 == 0:
            raise ValueError(f"dim {self.dim} must be even and divide into {self.heads} heads, and the kernel be odd")


LARGE = ConformerConfig()
SMALL = replace(LARGE, subsampling_channels=176, depth=16, dim=176, heads=4, inner_dim=704)


class LogMel(nn.Module):
    """[B, N] -> [B, F, mels], zero past each length. It works in float32, as power spectra overflow float16."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.config = config
        self.window = nn.Buffer(torch.empty(config.window))
        self.filters = nn.Buffer(torch.empty(config.mels, config.fft_size // 2 + 1))
        if not self.window.is_meta:
            self.window.copy_(torch.hann_window(config.window, periodic=False))
            self.filters.copy_(mel_filters(config.mels, config.fft_size, config.sample_rate))

    def forward(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        config, x = self.config, waveform.float()
        if self.training:
            x = x + config.dither * torch.randn_like(x)
        x = self._with_edges(x - config.preemphasis * F.pad(x, (1, 0))[:, :-1], lengths)
        with torch.autocast(x.device.type, enabled=False):
            sizes = config.fft_size, config.window_hop, config.window
            spectra = torch.stft(x, *sizes, self.window.float(), center=False, return_complex=True).mT  # [B, F, bins]
            power = spectra.real.square() + spectra.imag.square()
            x = torch.log(power @ self.filters.float().T + config.log_floor)  # [B, F, mels]

        frames = lengths // config.window_hop
        if config.old_edges:
            frames = frames + (lengths > 0)
        if config.normalize:
            x, variance = centre(x, frames)
            count = frames[:, None, None]
            x = x / ((variance * count / (count - 1).clamp(min=1)).clamp(min=1e-20).sqrt() + 1e-5)
        return x.masked_fill(~length_mask(frames, x.shape[1])[:, :, None], 0), frames

    def _with_edges(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Half a window more at both ends, so that frames are centred. Each row ends at its own length."""
        half, size = self.config.fft_size // 2, x.shape[1]
        x = F.pad(x.masked_fill(~length_mask(lengths, size), 0), (half, self.config.fft_size - half))
        if not self.config.old_edges:
            return x
        # Mirror the places before 0 about the first sample, and those after the last about that one.
        places, last = (torch.arange(x.shape[1], device=x.device) - half).abs(), lengths[:, None] - 1
        return x.gather(1, half + (last - (last - places).abs()).clamp(min=0))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a model to its device but not to half precision: a rounded window leaks into the quiet bins."""
        return super()._apply(
            lambda x: x.to(moved.device, torch.float32) if (moved := fn(x)).element_size() < 4 else moved
        )

    def extra_repr(self) -> str:
        return f"old_edges={self.config.old_edges}, normalize={self.config.normalize}"


class Subsampling(nn.Module):
    """[B, F, mels] -> [B, T, D]. Each convolution halves time and frequency."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.pad_to = max(config.pad_to, 1) if config.old_edges else 1
        channels, bins = config.subsampling_channels, math.ceil(config.mels / config.subsampling)

        def later_conv() -> nn.Module:
            if not config.separable:
                return nn.Conv2d(channels, channels, 3, stride=2, padding=1)
            depthwise = nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels)
            return nn.Sequential(depthwise, nn.Conv2d(channels, channels, 1))

        later = [later_conv() for _ in range(config.subsampling.bit_length() - 2)]
        self.convs = nn.ModuleList([nn.Conv2d(1, channels, 3, stride=2, padding=1), *later])
        self.linear = nn.Linear(channels * bins, config.dim)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        # Padding is no longer zero after a convolution. Each row keeps just as much of it as it would have alone.
        kept = lengths + -lengths % self.pad_to
        x = F.pad(x, (0, 0, 0, -x.shape[1] % self.pad_to))[..., None].permute(0, 3, 1, 2)  # [B, 1, F, mels]
        for conv in self.convs:
            kept, lengths, x = (kept + 1) // 2, (lengths + 1) // 2, conv(x)  # [B, C, F / 2, mels / 2]
            x = (x * length_mask(kept, x.shape[2])[:, None, :, None]).relu_()
        return self.linear(x.transpose(1, 2).flatten(2)), lengths


class RelativeAttention(Attention):
    """score[i, j] = (q_i + u) . k_j + (q_i + v) . position(i - j), over sqrt(d) (Dai et al., 2019)."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__(config.dim, config.heads, config.attention_dropout, bias=config.bias)
        self.position = nn.Linear(config.dim, config.dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(config.heads, config.dim // config.heads))  # u
        self.position_bias = nn.Parameter(torch.zeros(config.heads, config.dim // config.heads))  # v

    def forward(self, x: Tensor, mask: Tensor, distances: Tensor) -> Tensor:  # type: ignore[override]
        """`distances` [1, 2T, D] encodes T - 1 down to -T."""
        query, key, value = self.project(x)  # each [B, H, T, d]
        positions = self._split(self.position(distances))  # [1, H, 2T, d]
        for_content, for_position = query + self.content_bias[:, None], query + self.position_bias[:, None]
        found = self.weigh(for_content, for_position * query.shape[-1] ** -0.5, key, positions, value, mask)
        return self.output(found.transpose(1, 2).flatten(2))

    def weigh(
        self, for_content: Tensor, for_position: Tensor, key: Tensor, positions: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        scores = by_key(for_position @ positions.mT)  # [B, H, T, T]
        scores = torch.where(mask[:, None, None], scores, torch.finfo(scores.dtype).min / 2)
        return self.attend(for_content, key, value, scores)  # which adds the content's scores


def by_key(by_distance: Tensor) -> Tensor:
    """[..., T, 2T] -> [..., T, T]. Row i needs its columns from T - 1 - i on, which rows one shorter give."""
    frames = by_distance.shape[-2]
    return by_distance.flatten(-2)[..., frames - 1 : -1].unflatten(-1, (frames, -1))[..., :frames]


class ConvModule(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        dim, kernel = config.dim, config.kernel
        self.expand = nn.Linear(dim, 2 * dim, config.bias)
        self.depthwise = Conv1d(dim, dim, kernel, padding=kernel // 2, groups=dim, bias=config.bias)
        self.norm = nn.BatchNorm1d(dim) if config.conv_norm == "batch_norm" else nn.LayerNorm(dim)
        self.activation = nn.SiLU()
        self.output = nn.Linear(dim, dim, config.bias)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        # Past its end an utterance must meet zeros, as it would alone.
        x = self.depthwise(F.glu(self.expand(x)).masked_fill(~mask[:, :, None], 0))
        if self.norm.training:  # a batch's statistics must leave its padding out
            x = x.masked_scatter(mask[:, :, None], self.norm(x[mask]).to(x.dtype))
        else:
            x = self.norm(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return self.output(self.activation(x))


class ConformerLayer(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()

        def feed_forward() -> FeedForward:
            return FeedForward(config.dim, config.inner_dim, config.dropout, activation=nn.SiLU(), bias=config.bias)

        self.first_feed_forward_norm, self.first_feed_forward = nn.LayerNorm(config.dim), feed_forward()
        self.attention_norm, self.attention = nn.LayerNorm(config.dim), RelativeAttention(config)
        self.conv_norm, self.conv = nn.LayerNorm(config.dim), ConvModule(config)
        self.last_feed_forward_norm, self.last_feed_forward = nn.LayerNorm(config.dim), feed_forward()
        self.norm = nn.LayerNorm(config.dim)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor, distances: Tensor) -> Tensor:
        x = x + 0.5 * self.dropout(self.first_feed_forward(self.first_feed_forward_norm(x)))
        x = x + self.dropout(self.attention(self.attention_norm(x), mask, distances))
        x = x + self.dropout(self.conv(self.conv_norm(x), mask))
        x = x + 0.5 * self.dropout(self.last_feed_forward(self.last_feed_forward_norm(x)))
        return self.norm(x)


class Conformer(nn.Module):
    def __init__(self, config: ConformerConfig = LARGE) -> None:
        super().__init__()
        self.config = config
        self.features = LogMel(config)
        self.subsampling = Subsampling(config)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(config.depth))

        self.dim, self.sample_rate, self.hop = config.dim, config.sample_rate, config.window_hop * config.subsampling

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Samples [B, N] and how many of each row are real [B] -> features [B, T, D] and their lengths [B]."""
        states, lengths = self.hidden_states(waveform, lengths, layers=[len(self.layers)])
        return states[len(self.layers)], lengths

    def hidden_states(
        self, waveform: Tensor, lengths: Tensor | None = None, *, layers: Iterable[int] | None = None
    ) -> tuple[dict[int, Tensor], Tensor]:
        """The chosen layers' outputs [B, T, D], by default all, and their lengths. Layer 0 is the first one's input."""
        chosen = checked_layers(layers, len(self.layers))

        x, lengths = self.features(waveform, checked_lengths(waveform, lengths))  # [B, F, mels]
        x, lengths = self.subsampling(x.to(next(self.parameters(), x).dtype), lengths)  # [B, T, D]
        return self.run_layers(x, lengths, chosen), lengths

    def run_layers(self, x: Tensor, lengths: Tensor, chosen: Collection[int]) -> dict[int, Tensor]:
        """The same from vectors [B, T, D], which need not come from speech."""
        x = self.dropout(x * math.sqrt(self.dim) if self.config.scale_input else x)
        frames = x.shape[1]
        mask = length_mask(lengths, frames)  # [B, T]
        distances = sinusoids(torch.arange(frames - 1, -frames - 1, -1, device=x.device), self.dim)[None].to(x.dtype)

        states = {0: x} if 0 in chosen else {}
        for number, layer in enumerate(self.layers[: max(chosen)], start=1):
            x = layer(x, mask, distances)
            if number in chosen:
                states[number] = x
        return states

    def extra_repr(self) -> str:
        return f"sample_rate={self.sample_rate}, scale_input={self.config.scale_input}"
