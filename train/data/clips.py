"""Loaders for speech: decoded and augmented as they are needed, or a frozen encoder's outputs from disk."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from zoo import audio
from zoo.errors import AudioError

from ..augment import Acoustics
from ..folder import write_tensors
from .batches import Loader
from .corpus import Example
from .recordings import MIN_SECONDS


@dataclass(frozen=True)
class Clips(Loader):
    rate: int
    max_seconds: float
    acoustics: Acoustics | None = None
    segment_seconds: tuple[float, ...] = ()
    """From and to, if a random part of each clip will do."""

    def load(self, example: Example, index: int, step: int) -> Tensor:
        rng, limit = np.random.default_rng([self.seed, step, index, 1]), int(self.max_seconds * self.rate)
        samples = audio.read(example.audio, self.rate)
        if len(samples) < MIN_SECONDS * self.rate / 2 or (len(samples) > limit and not self.segment_seconds):
            raise AudioError(f"lasts {len(samples) / self.rate:.2f} s, not {example.length:.2f} s")
        if self.acoustics is not None and len(changed := self.acoustics.at_any_speed(samples, rng)) <= limit:
            samples = changed
        if self.segment_seconds:
            shortest, longest = self.segment_seconds
            # One length for the whole step leaves no padding.
            seconds = np.random.default_rng([self.seed, step, 2]).uniform(shortest, longest)
            size = min(int(seconds * self.rate), limit, len(samples))
            samples = samples.narrow(0, int(rng.integers(len(samples) - size + 1)), size)
        return samples if self.acoustics is None else self.acoustics.in_any_place(samples, rng)


@dataclass(frozen=True)
class Cached(Loader):
    folder: Path

    def file(self, index: int) -> Path:
        return self.folder / str(index // 1000) / f"{index}.safetensors"

    def fill(self, encode: Callable[[Example, int], Tensor], start: float) -> None:
        """Processes that share a disk share the work, as each starts at another share of the corpus."""
        order = np.roll(np.arange(len(self.corpus)), -int(start * len(self.corpus))).tolist()
        for index in tqdm(order, "encoding", unit=" clips", disable=None, delay=2, leave=False):
            if not self.file(index).exists():
                with suppress(AudioError):  # it is named when its turn comes
                    write_tensors(self.file(index), {"features": encode(next(self.corpus.read([index])), index)})

    def load(self, example: Example, index: int, step: int) -> Tensor:
        if not self.file(index).exists():
            raise AudioError("could not be encoded")
        return load_file(self.file(index))["features"].float()
