"""A back-off word n-gram model, in flat arrays: 16 bytes for each n-gram."""

import copy
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..vocabulary import folded
from .fusion import LanguageModel

MULTIPLIER, MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1
FEW_WORDS = 64  # are quicker to go through than to hand to NumPy
NO_UNK = -100 * math.log(10)  # KenLM's score for an unknown word, if the model has no <unk>

State = tuple[tuple[int, float], ...]
"""The key and the back-off weight of each ending of the history that can matter, shortest first."""


class Table(NamedTuple):
    """The n-grams of one order, sorted by key, with natural logarithms."""

    keys: np.ndarray  # uint64
    log_probs: np.ndarray  # float32; NaN for one that is only the start of longer ones
    backoffs: np.ndarray  # float32; NaN for one that has no bearing on the next word


def extended(key: Any, word: Any) -> Any:
    """The key of an n-gram, from that of its start (0 for none) and its last word's number. Arrays work too.

    As in KenLM, this is a 64-bit hash. Two of 100 million n-grams share one with a chance of 1 in 4,000.
    """
    return (key * MULTIPLIER + word + 1) & MASK


class NGram(LanguageModel):
    """`zoo.load_lm` gives one. A word that it has only in another letter case counts as that word."""

    def __init__(self, words: Sequence[str], tables: Sequence[Table], ignore_case: bool = False) -> None:
        """`words` are sorted as folded, so those that start alike are neighbours. `tables[0]` is in their order."""
        self.words, self.tables, self.ignore_case = words, tables, ignore_case
        self._views: list[list[Any]] = [
            [array.data for array in table] for table in tables
        ]  # far quicker to index than an array
        text = "\n".join(words)
        self._folded = words if text == (plain := folded(text)) else plain.split("\n")
        self._unk = self._numbers("<unk>")

    def __reduce__(self) -> tuple[Any, ...]:
        return NGram, (self.words, self.tables, self.ignore_case)

    def caseless(self) -> "NGram":
        (other := copy.copy(self)).ignore_case = True
        return other

    def start(self) -> State:
        return self.score((), "<s>")[1] if self.knows("<s>") else ()

    def end(self, state: State) -> float:
        return self.score(state, "</s>")[0] if self.knows("</s>") else 0.0

    def knows(self, word: str) -> bool:
        return (numbers := self._numbers(word)) != self._unk and bool(numbers)

    def score(self, state: State, word: str) -> tuple[float, State]:
        if numbers := self._numbers(word) or self._unk:
            return max([self._score(state, number) for number in numbers])
        return NO_UNK + sum(backoff for _, backoff in state), ()

    def guess(self, letters: str) -> float:
        start = folded(letters)
        first, last = bisect_left(self._folded, start), bisect_left(self._folded, start + "\U0010ffff")
        if last - first > FEW_WORDS:
            return float(self.tables[0].log_probs[first:last].max())
        return max(self._views[0][1][first:last], default=-math.inf)

    def sentence(self, words: Iterable[str] | str) -> float:
        """The log-probability of a whole sentence, with its start and end."""
        total, state = 0.0, self.start()
        for word in words.split() if isinstance(words, str) else words:
            log_prob, state = self.score(state, word)
            total += log_prob
        return total + self.end(state)

    def _numbers(self, word: str) -> list[int]:
        plain = folded(word)
        first = last = bisect_left(self._folded, plain)
        while last < len(self.words) and self._folded[last] == plain:
            if self.words[last] == word and not self.ignore_case:
                return [last]
            last += 1
        return list(range(first, last))

    def _score(self, state: State, word: int) -> tuple[float, State]:
        """The longest n-gram that the model has, times the back-off weight of each longer history."""
        _, log_probs, backoffs = self._views[0]
        log_prob, endings = log_probs[word], [(extended(0, word), backoffs[word])]
        for (history, backoff), (keys, log_probs, backoffs) in zip(state, self._views[1:], strict=False):
            row = bisect_left(keys, key := extended(history, word))
            found = row < len(keys) and keys[row] == key
            log_prob = log_probs[row] if found and not math.isnan(log_probs[row]) else log_prob + backoff
            endings.append((key, backoffs[row] if found else math.nan))
        del endings[len(self._views) - 1 :]
        while endings and math.isnan(endings[-1][1]):
            endings.pop()
        return log_prob, tuple([(key, 0.0 if math.isnan(backoff) else backoff) for key, backoff in endings])
