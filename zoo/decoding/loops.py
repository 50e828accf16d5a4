"""A constraint for free text, which stops a decoder that has begun to repeat itself."""

from dataclasses import dataclass, replace

import numpy as np

# A loop is a phrase of any length, followed by at least this many tokens of its copies, and one whole copy.
REPEATED_TOKENS = 12


@dataclass(frozen=True, slots=True, eq=False)
class Loopless:
    first: np.ndarray  # the ids that may start the text,
    later: np.ndarray  # those that may follow,
    end: np.ndarray  # and those that may follow a loop
    ids: tuple[int, ...] = ()

    def allowed(self) -> np.ndarray:
        return self.first if not self.ids else self.end if looping(self.ids) else self.later

    def after(self, token: int) -> "Loopless":
        return replace(self, ids=(*self.ids, token))

    def guess(self) -> None:
        return None


def looping(ids: tuple[int, ...]) -> int:
    """How many of the last ids are copies in a loop; 0 if there is none."""
    for period in range(1, len(ids) // 2 + 1):
        if ids[-1] == ids[-1 - period]:
            count = max(period, REPEATED_TOKENS)
            if ids[-count:] == ids[-count - period : -period]:
                return count
    return 0
