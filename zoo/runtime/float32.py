"""Twins of the linear layers and convolutions for float32 on x86 CPUs. They differ only by rounding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import Conv1d, FeedForward, WeightNormConv1d
from . import onednn
from .twin import Packed, Twin, untouched


class PackedLinear(Packed, nn.Linear):
    def pack_weights(self) -> Tensor:
        return onednn.pack(self.weight)

    def stash(self, weight: Tensor) -> None:
        return None

    def operand(self) -> Tensor:
        packed = self.packed
        return self.weight if packed is None else packed  # oneDNN is the faster with a plain weight too

    def infer(self, x: Tensor) -> Tensor:
        return onednn.linear(x, self.operand(), self.bias)


class UnfoldedConv1d(Packed, Conv1d):
    """A convolution as a linear layer over its input's windows.

    oneDNN's own convolution would compile a kernel, and may want another layout, for each new length.
    """

    @classmethod
    def suits(cls, module: Any) -> bool:
        plain = (module.groups, module.padding, module.dilation) == (1, (0,), (1,))
        return plain and module.in_channels > 1

    def pack_weights(self) -> Tensor:
        return onednn.pack(self.weight.mT.flatten(1))  # [C', K * C]

    def infer_packed(self, x: Tensor, packed: Tensor) -> Tensor:
        windows = x.unfold(1, *self.kernel_size, *self.stride).mT.flatten(2)  # [B, T', K * C]
        return onednn.linear(windows, packed, self.bias)


class WinogradConv1d(Packed, Conv1d):
    """Three taps at stride two, where two outputs take five products instead of six (Winograd, 1980).

    y0 = w0 x0 + w1 x1 + w2 x2 = w0 (x0 - x2) + w1 x1 + (w0 + w2) x2
    y1 = w0 x2 + w1 x3 + w2 x4 = w1 x3 + w2 (x4 - x2) + (w0 + w2) x2
    """

    @classmethod
    def suits(cls, module: Any) -> bool:
        return UnfoldedConv1d.suits(module) and (module.kernel_size, module.stride) == ((3,), (2,))

    def pack_weights(self) -> list[Tensor]:
        w0, w1, w2 = self.weight.unbind(2)
        return [onednn.pack(weight) for weight in (torch.cat([w0, w1], 1), torch.cat([w1, w2], 1), w0 + w2)]

    def infer_packed(self, x: Tensor, packed: list[Tensor]) -> Tensor:
        batch, size, _ = x.shape
        frames = (size - 3) // 2 + 1
        starts = torch.arange(0, 2 * frames, 4)  # where each of the P pairs of outputs starts

        def taps(*offsets: int) -> Tensor:
            # With an odd number of outputs the last y1 reads past the end. It is cut off below.
            rows = (starts[:, None] + torch.tensor(offsets)).clamp(max=size - 1)
            return F.embedding(rows + size * torch.arange(batch)[:, None, None], x.flatten(0, 1))

        left, middle, right = taps(0, 1), taps(2)[:, :, 0], taps(3, 4)  # [B, P, 2, C], [B, P, C], [B, P, 2, C]
        left[:, :, 0].sub_(middle)
        right[:, :, 1].sub_(middle)
        shared = onednn.linear(middle, packed[2], self.bias)  # [B, P, C']
        y = x.new_empty(batch, len(starts), 2, self.out_channels)
        torch.add(onednn.linear(left.flatten(2), packed[0]), shared, out=y[:, :, 0])
        torch.add(onednn.linear(right.flatten(2), packed[1]), shared, out=y[:, :, 1])
        return y.flatten(1, 2)[:, :frames]


class FourierConv1d(Packed, WeightNormConv1d):
    """A wide convolution as a product of spectra, over blocks of twice the kernel's size (overlap-save)."""

    def pack_weights(self) -> Tensor:
        (kernel,) = self.kernel_size
        taps = self.kernel().unflatten(0, (self.groups, -1)).permute(3, 0, 2, 1)  # [K, G, C / G, C' / G]
        # The transform as a matrix gives the layout needed below. A convolution layer correlates, hence conj.
        basis = torch.fft.rfft(torch.eye(2 * kernel)[:, :kernel], dim=0).conj_physical()  # [F, K]
        rows = taps.flatten(1)
        return torch.complex(basis.real @ rows, basis.imag @ rows).unflatten(1, taps.shape[1:])

    def infer_packed(self, x: Tensor, packed: Tensor) -> Tensor:
        (kernel,), padding = self.kernel_size, int(self.padding[0])
        block, step = 2 * kernel, kernel + 1  # a block's first `step` outputs are free of wrap-around
        frames = x.shape[1] + 2 * padding - kernel + 1
        blocks = F.pad(x, (0, 0, padding, padding + -frames % step)).unfold(1, block, step)  # [B, N, C, block]
        spectra = torch.fft.rfft(blocks).flatten(0, 1).unflatten(1, (self.groups, -1))  # [B * N, G, C / G, F]
        spectra = spectra.permute(3, 1, 0, 2).contiguous() @ packed  # [F, G, B * N, C' / G]
        y = torch.fft.irfft(spectra.permute(2, 1, 3, 0), block)[..., :step]  # [B * N, G, C' / G, step]
        y = y.permute(0, 3, 1, 2).reshape(len(x), -1, self.out_channels)[:, :frames]
        return y if self.bias is None else y + self.bias


class FusedFeedForward(Twin, FeedForward):
    """Applies the activation while the product is still in registers."""

    def infer(self, x: Tensor) -> Tensor:
        up, activation = self.up, self.activation
        if not isinstance(up, PackedLinear) or not (
            untouched([up], (nn.Linear,)) and untouched([activation], onednn.ACTIVATIONS)
        ):
            return FeedForward.forward(self, x)
        return self.down(self.dropout(onednn.linear_then(type(activation), x, up.operand(), up.bias)))


# A layer takes the first that suits it.
TWINS: list[type[Twin]] = [PackedLinear, WinogradConv1d, UnfoldedConv1d, FourierConv1d, FusedFeedForward]
