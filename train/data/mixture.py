"""Steps that hold a fixed number of examples of each of several kinds, such as speech, text and pairs of them."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from .batches import POOL, Loader
from .corpus import Example

JITTER = 0.6  # of a length. From batches of one length, a new encoder learns the length before anything else.


@dataclass(frozen=True)
class Mixture:
    """Every pass of every process gets the same kinds in the same order, as sharded layers must run in step."""

    lengths: np.ndarray = field(repr=False)
    kinds: np.ndarray = field(repr=False)
    languages: np.ndarray = field(repr=False)
    """A number for each example's language, or pair of them."""
    temperature: float
    sizes: Mapping[int, int]
    """By kind, the examples in one pass of all processes."""
    passes: int
    seed: int
    first_steps: int = 0
    first_sizes: Mapping[int, int] = field(default_factory=dict)
    """Those of a stage that comes before."""

    @property
    def epoch_steps(self) -> int:
        return -(-int(np.isin(self.kinds, list(self.sizes)).sum()) // (sum(self.sizes.values()) * self.passes))

    def drawn(self, kind: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """A language with n examples comes in proportion to n ** (1 / temperature). Few are drawn twice."""
        own = rng.permutation(np.flatnonzero(self.kinds == kind))
        sizes = np.bincount(self.languages[own])[self.languages[own]]
        edges = np.cumsum(sizes ** (1 / self.temperature - 1))
        return own[edges[:-1].searchsorted((np.arange(count) + rng.random()) / count * edges[-1])]

    def __iter__(self) -> Iterator[np.ndarray]:
        first = itertools.islice(self._steps(self.first_sizes, 0), self.first_steps)
        return itertools.chain(first, self._steps(self.sizes, 1))

    def _steps(self, sizes: Mapping[int, int], stage: int) -> Iterator[np.ndarray]:
        for number in itertools.count():
            rng, parts = np.random.default_rng([self.seed, stage, number]), []
            for kind, size in sizes.items():
                pool = self.drawn(kind, POOL * self.passes * size, rng)
                pool = pool[np.argsort(self.lengths[pool] * rng.uniform(1, 1 + JITTER, len(pool)), kind="stable")]
                parts.append(rng.permutation(pool.reshape(-1, size)).reshape(POOL, self.passes, size))
            yield from np.concatenate(parts, 2).reshape(POOL, -1)


@dataclass(frozen=True)
class MixedLoader(Loader):
    clips: Loader
    kinds: np.ndarray = field(repr=False)

    def load(self, example: Example, index: int, step: int) -> Tensor:
        return super().load(example, index, step) if example.source is None else self.clips.load(example, index, step)

    def stand_ins(self, wanted: int) -> Iterator[int]:
        own = np.flatnonzero(self.kinds == self.kinds[wanted])
        yield from (int(own[index % len(own)]) for index in super().stand_ins(wanted))
