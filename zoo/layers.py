"""The blocks that the models share.

Tensors are batch first and channels last: B utterances, T frames, C or D channels, H heads.
Utterances are padded at the end, and a mask is True where there is real input.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, Literal, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import OptionError
from .key_values import KeyValues


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """[B] -> [B, size], True within each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def check_choices(config: Any) -> None:
    """A misspelt choice in a config must not quietly build another network."""
    for field in fields(config):
        if get_origin(field.type) is Literal and (value := getattr(config, field.name)) not in get_args(field.type):
            raise ValueError(f"{field.name} is {value!r}, not one of {get_args(field.type)}")


def checked_lengths(waveform: Tensor, lengths: Tensor | None) -> Tensor:
    """How many samples of each row of [B, N] are real: by default all."""
    if waveform.ndim != 2 or not waveform.is_floating_point():
        raise ValueError(f"expected floats of shape [batch, samples], not {waveform.dtype} {list(waveform.shape)}")
    batch, samples = waveform.shape
    lengths = torch.full((batch,), samples) if lengths is None else torch.as_tensor(lengths)
    if lengths.shape != (batch,) or lengths.is_floating_point():
        raise ValueError(f"expected {batch} counts of samples, not {lengths.dtype} {list(lengths.shape)}")
    return lengths.to(waveform.device).clamp(max=samples)


def checked_layers(layers: Iterable[int] | None, depth: int) -> list[int]:
    """Layer numbers in rising order: by default all, from 0 to `depth`."""
    chosen = sorted(set(range(depth + 1) if layers is None else layers))
    if not chosen or chosen[0] < 0 or chosen[-1] > depth:
        raise OptionError(f"this model has layers 0 to {depth}, not {chosen}")
    return chosen


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """[T] -> [T, dim]: sines and cosines in turn, at wavelengths from 2 pi to 10,000 times that."""
    angles = positions[:, None] * torch.exp(torch.arange(0, dim, 2, device=positions.device) * -(math.log(1e4) / dim))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def stacked(x: Tensor, count: int) -> Tensor:
    """[B, F, C] -> [B, F / count, count * C], with zeros to fill the last."""
    return F.pad(x, (0, 0, 0, -x.shape[1] % count)).unflatten(1, (-1, count)).flatten(2)


def mel_filters(mels: int, fft_size: int, sample_rate: int) -> Tensor:
    """[mels, bins]: triangles of equal area on Slaney's scale, which is linear to 1 kHz and logarithmic above."""
    step, top = math.log(6.4) / 27, sample_rate / 2
    scale = torch.linspace(0, top * 0.015 if top < 1000 else 15 + math.log(top / 1000) / step, mels + 2).double()
    edges = torch.where(scale < 15, scale / 0.015, 1000 * torch.exp(step * (scale - 15)))[:, None]  # in Hz
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bins = torch.arange(fft_size // 2 + 1) * (sample_rate / fft_size)
    triangles = torch.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


def centre(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """[B, T, C] less each channel's mean over its utterance, with zero padding; and the variances [B, 1, C]."""
    padding = ~length_mask(lengths, x.shape[1])[..., None]  # [B, T, 1]
    count = lengths.clamp(min=1)[:, None, None]
    # Sums over a whole utterance overflow in half precision.
    x = x.to(torch.promote_types(x.dtype, torch.float32)).masked_fill(padding, 0)
    x = x.sub_(x.sum(1, keepdim=True) / count).masked_fill_(padding, 0)  # in place, as x can be huge
    return x, x.square().sum(1, keepdim=True) / count


class UtteranceNorm(nn.Module):
    """A group norm with one group per channel that, unlike `nn.GroupNorm`, is blind to padding."""

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        centred, variance = centre(x, lengths)
        return torch.addcmul(self.bias, centred, self.weight * torch.rsqrt(variance + self.eps)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class Conv1d(nn.Conv1d):
    """`nn.Conv1d` over [B, T, C], padded with a given number of zeros."""

    def __init__(
        self, inputs: int, outputs: int, kernel_size: int, stride: int = 1, *,
        padding: int = 0, dilation: int = 1, groups: int = 1, bias: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(inputs, outputs, kernel_size, stride, int(padding), dilation, groups, bias)

    def kernel(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        # Only the 2-D convolution has channels-last kernels, which are up to three times as fast.
        image = x[:, None].permute(0, 3, 1, 2)  # [B, C, 1, T], a view
        kernel = self.kernel()[:, :, None].to(memory_format=torch.channels_last)
        shape = (1, *self.stride), (0, *self.padding), (1, *self.dilation), self.groups
        in_16_bits = x.element_size() == 2 or torch.is_autocast_enabled("cpu")
        if x.is_cpu and in_16_bits and self.groups > 1 and kernel.shape[1] < 16:
            # On a CPU with AMX, oneDNN's kernels for such narrow groups give wrong sums, or never return.
            with torch.autocast("cpu", enabled=False):
                bias = None if self.bias is None else self.bias.float()
                y = F.conv2d(image.float(), kernel.float(), bias, *shape).to(x.dtype)
        else:
            y = F.conv2d(image, kernel, self.bias, *shape)
        return y[:, :, 0].mT  # [B, T', C']

    def output_lengths(self, lengths: Tensor) -> Tensor:
        reach = self.dilation[0] * (self.kernel_size[0] - 1) + 1
        return ((lengths + 2 * int(self.padding[0]) - reach) // self.stride[0] + 1).clamp(min=0)


class WeightNormConv1d(Conv1d):
    """`weight` gives each tap's direction and `gain` its norm (Salimans and Kingma, 2016)."""

    def __init__(self, channels: int, kernel_size: int, *, padding: int, groups: int) -> None:
        super().__init__(channels, channels, kernel_size, padding=padding, groups=groups)
        self.gain = nn.Parameter(torch.ones(1, 1, kernel_size))

    def kernel(self) -> Tensor:
        return self.weight * (self.gain / self.weight.square().sum((0, 1), keepdim=True).sqrt())


class DotProduct(nn.Module):
    """softmax(scale QK') V for every head, where the scale is by default 1 / sqrt(d).

    The mask broadcasts to [B, H, queries, keys]. One of floats is added to the scores.
    """

    def __init__(self, dropout: float, scale: float | None = None) -> None:
        super().__init__()
        self.dropout, self.scale = dropout, scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p=dropout, scale=self.scale)

    def scale_for(self, query: Tensor) -> float:
        return self.scale or query.shape[-1] ** -0.5

    def weights(self, query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
        """The softmax, which the fused kernel never holds whole: [B, H, queries, keys]."""
        scores = (key @ query.mT).mT * self.scale_for(query)
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        return scores.softmax(-1)

    def extra_repr(self) -> str:
        return "" if self.scale is None else f"scale={self.scale}"


class Attention(nn.Module):
    """Multi-head attention (Vaswani et al., 2017) of [B, T, D] to itself, or to a memory [B, S, D]."""

    def __init__(
        self, dim: int, heads: int, dropout: float, *,
        head_dim: int | None = None, bias: bool = True, key_bias: bool = True, scale: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.heads = heads
        width = dim if head_dim is None else heads * head_dim
        self.query = nn.Linear(dim, width, bias)
        self.key = nn.Linear(dim, width, bias and key_bias)  # its bias cancels in the softmax
        self.value = nn.Linear(dim, width, bias)
        self.attend = DotProduct(dropout, scale)
        self.output = nn.Linear(width, dim, bias)

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor | None = None, cache: KeyValues | None = None) -> Tensor:
        """The mask is [B, keys], or as `DotProduct` takes it. A cache gains x's keys, or the memory's once."""
        return self.output(self.context(x, mask, memory, cache))

    def context(self, x: Tensor, mask: Tensor, memory: Tensor | None, cache: KeyValues | None) -> Tensor:
        """What the heads find, side by side: [B, T, H * d]."""
        if memory is None:
            query, key, value = self.project(x, step=cache is not None)  # each [B, H, T, d]
            if cache is not None:
                key, value = cache.append(key, value)
        else:
            query, cache = self._split(self.query(x)), cache or KeyValues()
            if not cache.size:
                cache.append(self._split(self.key(memory)), self._split(self.value(memory)))
            (key, value), cache.query = cache.read(), query
        found = self.attend(query, key, value, mask[:, None, None] if mask.ndim == 2 else mask)  # [B, H, T, d]
        return found.transpose(1, 2).flatten(2)

    def project(self, x: Tensor, step: bool = False) -> tuple[Tensor, ...]:
        """Queries, keys and values. `step` tells a faster stand-in that x is one step of a search."""
        return tuple(self._split(linear(x)) for linear in (self.query, self.key, self.value))

    def _split(self, x: Tensor) -> Tensor:
        """[B, T, H * d] -> [B, H, T, d]."""
        return x.view(*x.shape[:2], self.heads, x.shape[2] // self.heads).transpose(1, 2)

    def extra_repr(self) -> str:
        return f"heads={self.heads}"


class FeedForward(nn.Module):
    def __init__(
        self, dim: int, inner_dim: int, dropout: float, *, activation: nn.Module | None = None, bias: bool = True
    ) -> None:
        super().__init__()
        self.up = nn.Linear(dim, inner_dim, bias)
        self.activation = nn.GELU() if activation is None else activation
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(inner_dim, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout(self.activation(self.up(x))))


def random_spans(lengths: Tensor, size: int, share: float, span: int, at_least: int) -> Tensor:
    """[B, size], True in spans that lie within each length and, but for overlaps, cover `share` of it."""
    device = lengths.device
    # Adding noise before rounding down keeps the expected share right for short utterances.
    count = (share * lengths / span + torch.rand(lengths.shape, device=device)).long()
    count = torch.minimum(count.clamp(min=at_least), lengths // span)
    fits = length_mask(lengths - span + 1, size)
    rank = torch.rand(fits.shape, device=device).masked_fill(~fits, 2).argsort(1).argsort(1)
    starts = (rank < count[:, None]).float()
    return F.max_pool1d(F.pad(starts, (span - 1, 0)), span, stride=1).bool()


@contextmanager
def attention_weights(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Record the weights of each attention layer that runs, by its name: [B, H, queries, keys]."""
    found: dict[str, Tensor] = {}

    def record(name: str, attend: DotProduct, inputs: tuple[Tensor, ...]) -> None:
        query, key, _, mask = inputs
        found[name] = attend.weights(query, key, mask)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, Attention):
                hooks.enter_context(module.attend.register_forward_pre_hook(partial(record, name)))
        yield found
