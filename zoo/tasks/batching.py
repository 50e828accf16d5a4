"""The one path from recordings to a model's outputs: read, cut into windows, sort, batch, restore the order."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..audio import Audio, Segment, name_of, stream
from ..audio.windows import TooLong, Windowing
from ..errors import AudioError

Forward = Callable[[Tensor, Tensor], Sequence[Any]]
"""Samples [B, N] and their lengths [B] -> each row's output, or None where the model gives NaN."""

# How far to read ahead for windows of like length. Memory is bounded by this, whatever the input.
POOL_SECONDS, POOL_WINDOWS = 600, 1024
MAX_PADDING = 4000  # samples, which cost about as much as one more pass of an encoder
GIVES_NAN = "the model gives NaN; its weights are broken, or overflow in this precision"


@dataclass
class Window:
    recording: int
    name: str
    frame: int = 0
    samples: Tensor = field(default_factory=lambda: torch.zeros(0))
    output: Any = None
    error: AudioError | None = None


@dataclass(frozen=True)
class Batcher:
    rate: int
    hop: int
    windowing: Windowing
    batch_seconds: float
    """The memory budget: the most audio, padding included, in a batch of several windows."""
    batch_size: int | None
    """The most windows in a batch."""
    min_fill: float
    """How long a window must be, as a share of its batch's longest."""
    progress: Callable[[float], object]
    """Told the seconds of audio that each batch finishes."""

    def run(
        self, forward: Forward, inputs: Iterable[Audio], sample_rate: int | None
    ) -> Iterator[tuple[str, Iterator[tuple[int, Any]]]]:
        """For each input in turn, its name, and its windows' first frames and outputs. A bad one's raise."""
        pools = read_ahead(self._pools(self._windows(inputs, sample_rate)), inputs)
        finished = (window for pool in pools for window in self._finish(forward, pool))
        for (_, name), windows in groupby(finished, lambda window: (window.recording, window.name)):
            yield name, map(_outcome, windows)

    def _windows(self, inputs: Iterable[Audio], sample_rate: int | None) -> Iterator[Window]:
        for recording, audio in enumerate(inputs):
            try:
                blocks = stream(audio, self.rate, sample_rate=sample_rate)
                for frame, samples in self.windowing.cut(blocks, self.rate, self.hop):
                    yield Window(recording, name_of(audio), frame, samples)
            except AudioError as error:
                yield Window(recording, name_of(audio), error=error)
            except TooLong as error:
                yield Window(recording, name_of(audio), error=AudioError(f"{name_of(audio)}: {error}"))

    def _pools(self, windows: Iterable[Window]) -> Iterator[list[Window]]:
        pool, samples = [], 0
        for window in windows:
            pool.append(window)
            samples += _length(window)
            if samples >= POOL_SECONDS * self.rate or len(pool) >= POOL_WINDOWS:
                yield pool
                pool, samples = [], 0
        yield pool

    def _batches(self, pool: list[Window]) -> list[list[Window]]:
        batches: list[list[Window]] = []
        for window in sorted((window for window in pool if window.error is None), key=_length, reverse=True):
            if batches and self._fits(batches[-1], window):
                batches[-1].append(window)
            else:
                batches.append([window])
        return batches

    def _fits(self, batch: list[Window], window: Window) -> bool:
        longest = _length(batch[0])
        if (len(batch) + 1) * longest > self.batch_seconds * self.rate:
            return False
        return len(batch) != self.batch_size and _length(window) >= self.min_fill * longest

    def _finish(self, forward: Forward, pool: list[Window]) -> list[Window]:
        for batch in self._batches(pool):
            lengths = torch.tensor([_length(window) for window in batch])
            outputs = forward(pad_sequence([window.samples for window in batch], batch_first=True), lengths)
            for window, output in zip(batch, outputs, strict=True):
                window.output = output
            overlap = self.windowing.overlap * sum(window.frame > 0 for window in batch)
            self.progress(int(lengths.sum()) / self.rate - overlap)
        return pool


def read_ahead[Item](pools: Iterator[Item], inputs: Iterable[Audio]) -> Iterator[Item]:
    """For a list of files, a thread reads the next pool while the caller works on this one.

    Other inputs stay on this thread: a generator may delete each file as it gives the next, and a pipe may block.
    """
    if not isinstance(inputs, list | tuple) or not all(isinstance(x, str | os.PathLike | Segment) for x in inputs):
        yield from pools
        return
    with ThreadPoolExecutor(1) as reader:
        pool = next(pools, None)
        while pool is not None:
            following = reader.submit(next, pools, None)
            yield pool
            pool = following.result()


def encode_in_groups(
    encode: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], sources: Sequence[Tensor], max_padding: int
) -> tuple[Tensor, Tensor]:
    """One memory [B, S, D] and its mask [B, S], from ids or samples that come longest first.

    A decoder gains from a large batch. An encoder on a CPU pays for all padding, so it gets groups of like length.
    """
    groups: list[list[Tensor]] = [[]]
    for source in sources:
        sizes = [len(row) for row in (*groups[-1], source)]
        if source.is_cpu and len(sizes) * sizes[0] - sum(sizes) > max_padding:
            groups.append([])
        groups[-1].append(source)
    encoded = [encode(pad_sequence(group, batch_first=True), torch.tensor(list(map(len, group)))) for group in groups]
    memories, masks = ([row for part in parts for row in part] for parts in zip(*encoded, strict=True))
    return pad_sequence(memories, batch_first=True), pad_sequence(masks, batch_first=True)


def encode_clips(
    encode: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], waveform: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    clips = [row[:length] for row, length in zip(waveform, lengths.tolist(), strict=True)]
    return encode_in_groups(encode, clips, MAX_PADDING)


def _length(window: Window) -> int:
    return len(window.samples)


def _outcome(window: Window) -> tuple[int, Any]:
    if window.error is not None:
        raise window.error
    if window.output is None:
        raise AudioError(f"{window.name}: {GIVES_NAN}")
    return window.frame, window.output
