"""Cutting a long recording into overlapping windows, and joining a model's outputs for them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .levelling import level
from .reading import Samples


class TooLong(ValueError):
    """The caller knows the recording's name."""


@dataclass(frozen=True)
class Windowing:
    """Lengths are in seconds."""

    whole: float = 40  # a recording up to this long is one window
    size: float = 10  # short, as a model normalises a window as a whole and so does worse on mixed voices
    overlap: float = 2
    level: bool = False  # even out the loudness within each window of a longer recording
    longer: Literal["cut", "refuse"] = "cut"  # what becomes of one that is longer than `whole`

    def __post_init__(self) -> None:
        if not 0 < 2 * self.overlap <= self.size <= self.whole:
            raise ValueError("windows need 0 < 2 * overlap <= size <= whole")

    def cut(self, blocks: Iterable[Samples], rate: int, hop: int) -> Iterator[tuple[int, Tensor]]:
        """Each window's first frame and its samples. Windows start on frames, so times cannot drift."""

        def window(samples: Samples) -> Tensor:
            tensor = torch.tensor(samples)
            return level(tensor, rate) if self.level else tensor

        size, step = round(self.size * rate), max(round((self.size - self.overlap) * rate / hop), 1) * hop
        held, count, frame, limit = [np.zeros(0, np.float32)], 0, 0, self.whole * rate
        for block in blocks:
            held.append(block)
            count += len(block)
            if count > limit and self.longer == "refuse":
                raise TooLong(f"is longer than this task's limit of {self.whole:g} s")
            while count > limit:
                samples = np.concatenate(held)
                yield frame, window(samples[:size])
                held, count, frame = [samples[step:]], count - step, frame + step // hop
                limit = 1.25 * size  # the last window runs a little long rather than leave a scrap
        yield frame, (window if frame else torch.from_numpy)(np.concatenate(held))


def middle(earlier: Tensor, later: Tensor) -> int:
    return len(earlier) // 2


def join(outputs: Iterable[tuple[int, Tensor]], seam: Callable[[Tensor, Tensor], int] = middle) -> Iterator[Tensor]:
    """Each frame once, in order, from each window's first frame and its output [T, ...].

    `seam` sees the frames that two windows share, as each has them, and says where the later takes over.
    """
    outputs = iter(outputs)
    start, held = next(outputs)
    for later_start, later in outputs:
        before = later_start - start
        cut = seam(held[before:], later[: len(held) - before])
        yield held[: before + cut]
        start, held = later_start + cut, later[cut:]
    yield held
