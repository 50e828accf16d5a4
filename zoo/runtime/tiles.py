"""The encoders' first convolutions, a tile of audio at a time.

They make 4 to 6.5 MB for each second of audio. Over a whole clip that leaves the CPU's cache and
has to be mapped afresh at every call; a tile stays in the cache, and padding is never computed.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import Conv1d, UtteranceNorm
from ..models.conformer import Subsampling
from ..models.hubert import ConvBlock, FeatureExtractor
from .onednn import linear_gelu
from .twin import Twin, untouched

TILE_FRAMES, TILE_MEL_FRAMES = 80, 400

# What is known to look no further than a tile's own samples, but for the group norm that is folded below.
_KNOWN = (nn.ModuleList, ConvBlock, Conv1d, UtteranceNorm, nn.LayerNorm, nn.GELU)


class TiledFeatureExtractor(Twin, FeatureExtractor):
    dtypes = (torch.float32, torch.float16, torch.bfloat16)

    def _can_tile(self) -> bool:
        if not untouched(self.blocks.modules(), _KNOWN):
            return False
        first, *rest = blocks = list[Any](self.blocks)
        foldable = first.layer_norm is None and type(first.activation) is nn.GELU
        plain = all((block.conv.padding, block.conv.dilation) == ((0,), (1,)) for block in blocks)
        return plain and (first.group_norm is None or foldable) and all(block.group_norm is None for block in rest)

    def infer(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hop, reach = self.hop, self.reach
        if x.shape[1] < reach or not self._can_tile():
            return FeatureExtractor.forward(self, x, lengths)

        blocks: list[Any] = list(self.blocks)
        frames = lengths
        for block in blocks:
            frames = block.conv.output_lengths(frames)
        size = (x.shape[1] - reach) // hop + 1
        features = x.new_zeros(len(x), size, blocks[-1].conv.out_channels)

        for row, (length, count) in enumerate(zip(lengths.tolist(), frames.tolist(), strict=True)):
            if not count:
                continue
            first_block = _first_block(blocks[0], x[row, :length, 0])
            tiles = math.ceil(count / TILE_FRAMES)
            for start, stop in pairwise(count * index // tiles for index in range(tiles + 1)):
                tile = first_block(x[row : row + 1, start * hop : (stop - 1) * hop + reach])
                for block in blocks[1:]:
                    tile = block(tile, _whole(tile))[0]
                features[row, start:stop] = tile[0]
        return features, frames


def _whole(tile: Tensor) -> Tensor:
    return torch.tensor([tile.shape[1]])


def _first_block(block: ConvBlock, utterance: Tensor) -> Callable[[Tensor], Tensor]:
    """The first block, as a function of one tile [1, N, 1] of this utterance.

    Its group norm spans the whole utterance. But the convolution is linear, so each channel's mean and
    variance follow from those of the input's windows, and the norm folds into the filter.
    """
    conv, norm = block.conv, block.group_norm
    if norm is None:
        return lambda tile: block(tile, _whole(tile))[0]

    (kernel,), (stride,) = conv.kernel_size, conv.stride
    # In float64, as a filter that rejects most of the signal leaves a small difference of large terms.
    windows = utterance.double().unfold(0, kernel, stride)  # [T, K]
    filters = conv.weight[:, 0].double()  # [C, K]
    mean = windows.mean(0)  # [K]
    centred = windows - mean
    covariance = centred.T @ centred / len(windows)  # [K, K]
    scale = norm.weight * torch.rsqrt((filters @ covariance * filters).sum(1) + norm.eps)  # [C]
    weight = (filters * scale[:, None]).to(utterance.dtype)
    bias = (norm.bias - scale * (filters @ mean)).to(utterance.dtype)  # the norm cancels the convolution's own bias
    return lambda tile: linear_gelu(tile[:, :, 0].unfold(1, kernel, stride), weight, bias)


class TiledSubsampling(Twin, Subsampling):
    def infer(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        known = untouched([*self.convs.modules(), self.linear], (nn.ModuleList, nn.Sequential, nn.Conv2d, nn.Linear))
        convs = [conv for conv in self.modules() if isinstance(conv, nn.Conv2d)]
        usual = all(max(conv.kernel_size) <= 3 and conv.dilation == (1, 1) for conv in convs)
        if len(x) * x.shape[1] <= 1.5 * TILE_MEL_FRAMES or not known or not usual:
            return Subsampling.forward(self, x, lengths)

        # A tile starts on a whole frame and a whole unit of padding, after a margin that its first frame looks into.
        stride = 2 ** len(self.convs)
        margin = math.lcm(stride, self.pad_to)
        size = margin * math.ceil(x.shape[1] / math.ceil(x.shape[1] / TILE_MEL_FRAMES) / margin)
        rows, outputs = max(TILE_MEL_FRAMES // size, 1), []
        for part, part_lengths in zip(x.split(rows), lengths.split(rows), strict=True):
            tiles = []
            for start in range(0, x.shape[1], size):
                first = max(start - margin, 0)
                tile, _ = Subsampling.forward(self, part[:, first : start + size], part_lengths - first)
                tiles.append(tile[:, (start - first) // stride :])
            outputs.append(torch.cat(tiles, 1))
        return torch.cat(outputs), (lengths + stride - 1) // stride
