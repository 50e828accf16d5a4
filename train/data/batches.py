"""Which examples make each step, and loading them. It all follows from the seed and the step, with no state."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from zoo.errors import AudioError, ZooError

from .corpus import Corpus, Example

POOL = 50  # steps' worth of examples that are sorted by length together
JITTER = 0.1  # of a length, so that a small corpus gets other batches in each epoch
STAND_INS = 20  # to try for an example that does not load


class Batch(NamedTuple):
    examples: list[Example]
    inputs: Tensor
    """Samples [B, N], or cached features [B, T, D], of the examples that have any."""
    lengths: Tensor
    problems: tuple[str, ...] = ()

    @classmethod
    def of(cls, examples: Sequence[Example], inputs: Sequence[Tensor], problems: Sequence[str] = ()) -> Self:
        inputs = [row for row in inputs if len(row)] or inputs
        padded, lengths = pad_sequence(list(inputs), batch_first=True), torch.tensor([len(row) for row in inputs])
        return cls([example._replace(source=None) for example in examples], padded, lengths, tuple(problems))

    @property
    def targets(self) -> list[Any]:
        return [example.target for example in self.examples]

    def to(self, device: torch.device) -> Self:
        return self._replace(inputs=self.inputs.to(device), lengths=self.lengths.to(device))


class Steps(Protocol):
    @property
    def epoch_steps(self) -> int:
        """How many go through the data once."""

    def __iter__(self) -> Iterator[np.ndarray]:
        """The examples of each step, without end."""


@dataclass(frozen=True)
class Plan:
    """Steps of examples of like length, for all processes together: two that halve a step learn what one would."""

    lengths: np.ndarray = field(repr=False)
    size: int
    budget: float
    """For the padded lengths."""
    least: int
    seed: int

    @property
    def epoch_steps(self) -> int:
        return len(self.epoch(0))

    def epoch(self, number: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self.seed, number])
        order, steps = rng.permutation(len(self.lengths)), list[np.ndarray]()
        for start in range(0, len(order), POOL * self.size):
            pool = order[start : start + POOL * self.size]
            pool = pool[np.argsort(-self.lengths[pool] * rng.uniform(1, 1 + JITTER, len(pool)), kind="stable")]
            while len(pool):
                fitting = self.budget / self.lengths[pool[: self.size]].max()
                count = max(int(min(self.size, fitting)), self.least)
                step, pool = pool[:count], pool[count:]
                steps.append(np.concatenate([steps.pop(), step]) if len(step) < self.least and steps else step)
        # Fewer examples than processes have to be repeated.
        return [np.resize(steps[n], max(len(steps[n]), self.least)) for n in rng.permutation(len(steps))]

    def __iter__(self) -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(map(self.epoch, itertools.count()))


@dataclass(frozen=True)
class Loader(Dataset[list[Batch] | ZooError]):
    """From a step's number and the examples of each of its passes to their batches. Text needs no more than this."""

    corpus: Corpus
    seed: int

    def __getitem__(self, job: tuple[int, list[np.ndarray]]) -> list[Batch] | ZooError:
        step, passes = job
        try:
            return [self._batch(step, indices) for indices in passes]
        except ZooError as error:
            return error  # raised in a worker, it would come back with a traceback for a message

    def sample(self, batches: int, size: int) -> Iterator[Batch]:
        """The same few batches at every call, each of mixed lengths."""
        chosen = np.random.default_rng(self.seed).choice(len(self.corpus), min(batches * size, len(self.corpus)), False)
        return (self._batch(0, part) for part in np.array_split(chosen, max(len(chosen) // size, 1)))

    def load(self, example: Example, index: int, step: int) -> Tensor:
        return torch.zeros(0)

    def stand_ins(self, wanted: int) -> Iterator[int]:
        """Every process must make its pass, so a recording that has gone bad gives way to another."""
        return ((wanted + 7919 * offset) % len(self.corpus) for offset in range(1, STAND_INS))

    def _batch(self, step: int, indices: np.ndarray) -> Batch:
        examples, inputs, problems = [], [], list[str]()
        for wanted in indices.tolist():
            for index in itertools.chain([wanted], self.stand_ins(wanted)):
                (example,) = self.corpus.read([index])
                try:
                    inputs.append(self.load(example, index, step))
                except AudioError as error:
                    problems.append(f"{example.where}: {error}")
                else:
                    examples.append(example)
                    break
            else:
                raise AudioError(f"{STAND_INS} recordings in a row do not load; the last: {problems[-1]}")
        return Batch.of(examples, inputs, problems)
