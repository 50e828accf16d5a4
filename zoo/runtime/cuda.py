"""Twins for a CUDA GPU. They differ from the originals by rounding alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..key_values import Cache
from ..layers import WeightNormConv1d, checked_layers, checked_lengths
from ..models import t5
from ..models.conformer import Conformer
from ..models.hubert import FeatureExtractor, Hubert
from ..models.transformer import TransformerDecoder
from ..models.whisper import WhisperEncoder
from . import graphs
from .graphs import Graphs, Snapshot, bucket
from .steps import Stage, StagedCache, put_on_stage
from .tiles import can_fold, folded
from .twin import Twin

SAMPLES_STEP, TOKENS_STEP = 2**14, 16
# For each GiB of the GPU, what a graph may take. More keeps it busy anyway, and a graph holds on to its memory.
GRAPHED_SAMPLES, GRAPHED_TOKENS = 2**14, 64


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda and torch.version.hip is None


class CudaTwin(Twin):
    def applies(self, x: Tensor) -> bool:
        special = torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cuda")
        return not (special or self.training) and on_gpu(x) and x.numel() > 0


class FoldedFeatureExtractor(CudaTwin, FeatureExtractor):
    """The first block's output is by far the largest tensor of all. With its norm folded in, it is written once."""

    def infer(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        first, *rest = list[Any](self.blocks)
        if x.shape[1] < self.reach or not can_fold(self) or first.group_norm is None:
            return FeatureExtractor.forward(self, x, lengths)
        weight, bias = folded(first, x[:, :, 0], lengths)  # [B, C, K], [B, C]
        # The bias is one more tap, on an input of ones. Tensor cores want a multiple of 8 taps.
        weight = F.pad(torch.cat([weight, bias[:, :, None]], 2), (0, -(weight.shape[2] + 1) % 8))
        windows = x[:, :, 0].unfold(1, *first.conv.kernel_size, *first.conv.stride)  # [B, T, K]
        windows = F.pad(windows, (0, weight.shape[2] - windows.shape[2]), value=1)
        x, lengths = torch.ops.aten.gelu_(windows @ weight.mT), first.conv.output_lengths(lengths)
        for block in rest:
            x, lengths = block(x, lengths)
        return x, lengths


class ToeplitzConv1d(CudaTwin, WeightNormConv1d):
    """A wide grouped convolution, for which cuDNN has no fast kernel, as one matrix product for each group.

    Each row of the product gives a block of S frames. That copies the input a factor S less, and the weight S times.
    """

    BLOCK, MANY_FRAMES = 8, 2048

    def infer(self, x: Tensor) -> Tensor:
        (kernel,), padding, batch = self.kernel_size, int(self.padding[0]), len(x)
        block = self.BLOCK if batch * x.shape[1] >= self.MANY_FRAMES else 1
        frames, span = x.shape[1] + 2 * padding - kernel + 1, kernel + block - 1
        x = F.pad(x, (0, 0, padding, padding + -frames % block)).unflatten(2, (self.groups, -1))  # [B, T, G, c]
        windows = x.unfold(1, span, block).permute(2, 0, 1, 4, 3).flatten(3).flatten(1, 2)  # [G, B * N, span * c]
        taps = F.pad(self.kernel(), (block - 1, block - 1)).unflatten(0, (self.groups, -1))  # [G, c', c, taps]
        shifted = taps.unfold(3, span, 1).flip(3).permute(0, 3, 1, 4, 2)  # [G, S, c', span, c]
        y = windows @ shifted.flatten(3).flatten(1, 2).mT  # [G, B * N, S * c']
        y = y.view(self.groups, batch, -1, taps.shape[1]).permute(1, 2, 0, 3).flatten(2)[:, :frames]
        return y if self.bias is None else y + self.bias


@dataclass
class _Recorded:
    snapshot: Snapshot
    graphs: Graphs = field(default_factory=Graphs)
    stages: list[Stage] = field(default_factory=list)


_RECORDED: WeakKeyDictionary[nn.Module, _Recorded] = WeakKeyDictionary()  # not in the modules, which may be copied


class Graphed(CudaTwin):
    """A twin that replays the original's own forward pass, for as long as nobody hooks or changes it."""

    def recorded(self, x: Tensor) -> _Recorded | None:
        if not self.applies(x) or not graphs.may_replay(x.device):
            return None
        with graphs.LOCK:
            if (found := _RECORDED.get(self)) is None or not found.snapshot.holds():
                found = _RECORDED[self] = _Recorded(Snapshot(self))
        return found if found.snapshot.recordable else None

    def release(self) -> None:
        _RECORDED.pop(self, None)
        super().release()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A model that leaves the GPU gives its memory back."""
        _RECORDED.pop(self, None)
        return super()._apply(fn, recurse)


class GraphedSpeechEncoder(Graphed):
    layers: nn.ModuleList

    def frames_for(self, samples: int, *options: Any) -> int:
        """The size of the original's output."""
        raise NotImplementedError

    def padded_size(self, samples: int) -> int:
        return bucket(samples, SAMPLES_STEP)

    def states(
        self, waveform: Tensor, lengths: Tensor | None, layers: Iterable[int] | None, *options: Any
    ) -> tuple[dict[int, Tensor], Tensor]:
        chosen = checked_layers(layers, len(self.layers))
        original = partial(self.original().hidden_states, self, layers=chosen)  # type: ignore[attr-defined]
        recorded = self.recorded(waveform)
        if recorded is None or waveform.numel() > GRAPHED_SAMPLES * graphs.gibibytes(waveform.device):
            return original(waveform, lengths, *options)

        def flat(*inputs: Tensor) -> list[Tensor]:
            states, frames = original(*inputs, *options)
            return [*states.values(), frames]

        lengths, samples = checked_lengths(waveform, lengths), waveform.shape[1]
        padded = F.pad(waveform, (0, self.padded_size(samples) - samples))
        *states, frames = recorded.graphs.run((*chosen, options), flat, padded, lengths)
        size = self.frames_for(samples, *options)
        return {number: x[:, :size].contiguous() for number, x in zip(chosen, states, strict=True)}, frames


class GraphedHubert(GraphedSpeechEncoder, Hubert):
    forward: Any = Hubert.forward

    def hidden_states(self, waveform: Tensor, lengths: Tensor | None = None, *, layers: Any = None) -> Any:
        return self.states(waveform, lengths, layers)

    def frames_for(self, samples: int, *options: Any) -> int:
        return max(samples - self.extractor.reach, 0) // self.hop + 1


class GraphedConformer(GraphedSpeechEncoder, Conformer):
    forward: Any = Conformer.forward

    def hidden_states(self, waveform: Tensor, lengths: Tensor | None = None, *, layers: Any = None) -> Any:
        return self.states(waveform, lengths, layers)

    def frames_for(self, samples: int, *options: Any) -> int:
        mel_frames = samples // self.config.window_hop + 1
        return -(-(mel_frames + -mel_frames % self.subsampling.pad_to) // self.config.subsampling)


class GraphedWhisperEncoder(GraphedSpeechEncoder, WhisperEncoder):
    forward: Any = WhisperEncoder.forward

    def hidden_states(
        self, waveform: Tensor, lengths: Tensor | None = None, silence: int | None = None, *, layers: Any = None
    ) -> Any:
        return self.states(waveform, lengths, layers, silence)

    def frames_for(self, samples: int, *options: Any) -> int:
        return self.size_for(samples, *options)

    def padded_size(self, samples: int) -> int:
        return max(min(super().padded_size(samples), self.max_samples), samples)


class GraphedT5Encoder(Graphed, t5.Encoder):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        recorded, size = self.recorded(x), x.shape[1]
        if recorded is None or mask.numel() > GRAPHED_TOKENS * graphs.gibibytes(x.device):
            return t5.Encoder.forward(self, x, mask)
        padding = bucket(size, TOKENS_STEP) - size
        inputs = F.pad(x, (0, 0, 0, padding)), F.pad(mask, (0, padding))
        return recorded.graphs.run((), lambda *inputs: [t5.Encoder.forward(self, *inputs)], *inputs)[0][:, :size]


class GraphedDecoder(Graphed):
    layers: nn.ModuleList

    def staged(self, cache: Cache | None, memory: Tensor, memory_mask: Tensor) -> StagedCache | None:
        if type(cache) is Cache and cache.private and not cache.size and (recorded := self.recorded(memory)):
            put_on_stage(cache, recorded.stages, memory, memory_mask)
        return cache if isinstance(cache, StagedCache) else None


class GraphedT5Decoder(GraphedDecoder, t5.Decoder):
    def forward(self, x: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor, cache: Cache | None) -> Tensor:
        def original(memory: Tensor, memory_mask: Tensor, cache: Cache | None, mask: Tensor, x: Tensor) -> Tensor:
            return t5.Decoder.forward(self, x, mask, memory, memory_mask, cache)

        if staged := self.staged(cache, memory, memory_mask):
            return staged.step(original, len(self.layers), mask, x)
        return original(memory, memory_mask, cache, mask, x)


class GraphedTransformerDecoder(GraphedDecoder, TransformerDecoder):
    def forward(  # type: ignore[override]
        self, ids: Tensor, memory: Tensor, memory_mask: Tensor, cache: Cache | None = None, mask: Tensor | None = None,
        *, condition: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        def original(memory: Tensor, memory_mask: Tensor, cache: Any, mask: Any, ids: Tensor, add: Any = None) -> Any:
            return TransformerDecoder.forward(self, ids, memory, memory_mask, cache, mask, condition=add)

        if mask is not None and (staged := self.staged(cache, memory, memory_mask)):
            conditions = [] if condition is None else [condition.expand(*ids.shape, -1)]
            return staged.step(original, len(self.layers), mask, ids, *conditions)
        return original(memory, memory_mask, cache, mask, ids, condition)


TWINS: list[type[Twin]] = [
    FoldedFeatureExtractor,
    ToeplitzConv1d,
    GraphedHubert,
    GraphedConformer,
    GraphedWhisperEncoder,
    GraphedT5Encoder,
    GraphedT5Decoder,
    GraphedTransformerDecoder,
]
