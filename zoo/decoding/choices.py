"""A constraint whose output is one of a list, such as a task's labels."""

from collections.abc import Iterable, Sequence

import numpy as np


class Choices:
    """A place in the tree of the choices' ids. Each choice ends with the end token."""

    def __init__(self, choices: Iterable[Sequence[int]] = ()) -> None:
        self.next: dict[int, Choices] = {}
        for ids in choices:
            place = self
            for token in ids:
                place = place.next.setdefault(token, Choices())

    def allowed(self) -> np.ndarray:
        return np.array(sorted(self.next))

    def after(self, token: int) -> "Choices":
        return self.next[token]

    def guess(self) -> int | None:
        if len(self.next) != 1:
            return None
        ((token, place),) = self.next.items()
        return token if place.next else None  # nothing is read after the end token
