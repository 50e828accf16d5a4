"""The plug-in that tells the search which tokens may come next."""

from typing import Protocol

import numpy as np


class Constraint(Protocol):
    """One place in a grammar. It never changes, as many hypotheses may share it."""

    def allowed(self) -> np.ndarray:
        """The ids that may come next, in rising order; the end token among them if the output may stop here."""

    def after(self, token: int) -> "Constraint":
        """The place that an allowed token, other than the end, leads to."""

    def guess(self) -> int | None:
        """An allowed token, other than the end, that is forced or likely. It affects only the speed."""
