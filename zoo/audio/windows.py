"""Cutting a long recording into windows, and joining a model's outputs for them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from .levelling import level
from .pauses import quietest
from .reading import Samples

LAST_WINDOW = 1.25  # with overlaps, the last window runs this much longer rather than leave a scrap
PAUSE_FROM, PAUSE_TO = 0.6, 0.93  # without, the shares of a window between which it ends; the rest is no scrap


class TooLong(ValueError):
    """The caller knows the recording's name."""


@dataclass(frozen=True)
class Windowing:
    """Lengths are in seconds."""

    whole: float = 40  # a recording up to this long is one window
    size: float = 10  # short, as a model normalises a window as a whole and so does worse on mixed voices
    overlap: float = 2  # with none, a window ends at the best pause in its last part
    level: bool = False  # even out the loudness within each window of a longer recording
    longer: Literal["cut", "refuse"] = "cut"  # what becomes of one that is longer than `whole`

    def __post_init__(self) -> None:
        if not 0 <= 2 * self.overlap <= self.size <= self.whole or not self.size:
            raise ValueError("windows need 0 <= 2 * overlap <= size <= whole, and some size")

    def within(self, seconds: float) -> Self:
        """For an encoder that takes no more than this."""
        if seconds >= self.whole and (not self.overlap or seconds >= LAST_WINDOW * self.size):
            return self
        size = min(self.size, seconds / LAST_WINDOW if self.overlap else seconds)
        return replace(self, whole=min(self.whole, seconds), size=size, overlap=min(self.overlap, size / 2))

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
                if not self.overlap:
                    first, last = (max(round(share * size / hop), 1) for share in (PAUSE_FROM, PAUSE_TO))
                    step = hop * quietest(torch.from_numpy(samples[: size + hop]), rate, hop, first, last)
                yield frame, window(samples[: size if self.overlap else step])
                held, count, frame = [samples[step:]], count - step, frame + step // hop
                limit = LAST_WINDOW * size if self.overlap else size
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
        cut = seam(held[before:], later[: len(held) - before]) if len(held) > before else 0
        yield held[: before + cut]
        start, held = later_start + cut, later[cut:]
    yield held
