"""A stretch of a longer recording."""

import math
import os
from dataclasses import dataclass

from ..errors import AudioError


@dataclass(frozen=True)
class Segment:
    """`duration` seconds of a file, or all that is left, from `offset` seconds on."""

    path: str | os.PathLike[str]
    offset: float = 0.0
    duration: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.offset < 1e9 or not (self.duration is None or 0 < self.duration < math.inf):
            raise AudioError(f"{self}: the offset must be 0 or more, and the duration more than 0")

    def __str__(self) -> str:
        # As a W3C media fragment: #t=start,end
        end = "" if self.duration is None else f",{self.offset + self.duration:.10g}"
        return f"{os.fsdecode(self.path)}#t={self.offset:.10g}{end}"
