"""The plug-in that tells the search which tokens may come next."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Constraint(Protocol):
    """One place in a grammar. It never changes, as many hypotheses may share it."""

    def allowed(self) -> np.ndarray | None:
        """The ids that may come next, in rising order, the end token's among them if it may; or None for all."""

    def after(self, token: int) -> "Constraint":
        """The place that an allowed token leads to."""

    def guess(self) -> int | None:
        """An allowed token that is forced or likely. It affects only the speed."""


@dataclass(frozen=True, slots=True)
class Quoting:
    """Allows anything, and guesses that an output which has begun to quote its source goes on doing so."""

    source: tuple[int, ...]
    place: int | None = None  # where the last token stands in it

    def allowed(self) -> None:
        return None

    def after(self, token: int) -> "Quoting":
        if self.place is not None and token == self.guess():
            return Quoting(self.source, self.place + 1)
        return Quoting(self.source, self.source.index(token) if token in self.source else None)

    def guess(self) -> int | None:
        return self.source[self.place + 1] if self.place is not None and self.place + 1 < len(self.source) else None
