r"""Reading an n-gram model in ARPA's text format. Numbers are logarithms to base 10.

any text
\data\
ngram 1=3               how many there are of each order
ngram 2=1
\1-grams:
-0.5 word -0.3          the probability, the words, and the back-off weight if there is one
...
\end\
"""

import codecs
import gzip
import io
import math
import os
import re
import zlib
from array import array
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from ..errors import CheckpointError, reason
from ..vocabulary import folded
from .ngram import NGram, Table, extended

MAX_LINE_BYTES, MAX_ORDER = 1 << 16, 32
MAX_IDLE_LINES = 10_000  # before the data, or blank and in a row
ROUNDING = 1e-3  # IRSTLM writes some probabilities of 1 as slightly more


def read(path: str | os.PathLike[str]) -> NGram:
    """Plain or compressed with gzip."""
    try:
        with open(path, "rb") as raw:
            file: Any = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if file.peek(8).startswith((b"mmap lm ", b"Trie Language Model")):
                raise CheckpointError(f"{path}: is a KenLM or Sphinx binary; use the ARPA file that it was built from")
            return _Reader(file, path).model()
    except (OSError, EOFError, MemoryError, zlib.error) as error:
        raise CheckpointError(f"{path}: cannot be read: {reason(error)}") from error


class _Reader:
    def __init__(self, file: IO[bytes], path: object) -> None:
        self.path, self.number, self.line = path, 0, b""
        self.lines = self._filled(iter(partial(file.readline, MAX_LINE_BYTES), b""))
        self.words: dict[bytes, int] = {}

    def model(self) -> NGram:
        sections = [self._section(order, count) for order, count in enumerate(self._counts(), 1)]
        self._expect(b"\\end\\")

        words = [word.decode() for word in self.words]
        ranking = sorted(range(len(words)), key=lambda number: folded(words[number]))
        renumbered = np.argsort(ranking).astype(np.uint32)
        tables, contexts = [], np.zeros((0, len(sections)), np.uint32)
        while sections:
            grams, log_probs, backoffs = sections.pop()
            # Pruning can leave an n-gram without its start, which a state must still be able to hold.
            grams, extensible = renumbered[grams], _keys(contexts)
            lacking = contexts[~np.isin(extensible, _keys(grams))]
            grams = np.concatenate([grams, lacking])
            keys, rows = np.unique(_keys(grams), return_index=True)
            log_probs = np.pad(log_probs, (0, len(lacking)), constant_values=np.nan)
            backoffs = np.pad(backoffs, (0, len(lacking)))[rows]
            backoffs[(backoffs == 0) & ~np.isin(keys, extensible)] = np.nan
            tables.append(Table(keys, log_probs[rows], backoffs))
            contexts = grams[np.unique(_keys(grams[:, :-1]), return_index=True)[1], :-1]
        return NGram([words[number] for number in ranking], tables[::-1])

    def _counts(self) -> list[int]:
        while self._next().removeprefix(codecs.BOM_UTF8) != b"\\data\\":
            if not self.line or self.number > MAX_IDLE_LINES:
                raise CheckpointError(f"{self.path}: not an ARPA file in UTF-8: no line near its start is \\data\\")
        counts: list[int] = []
        while self._next().startswith(b"ngram") or not counts:
            if not (match := re.fullmatch(rb"ngram\s+%d\s*=\s*(\d{1,18})" % (len(counts) + 1), self.line)):
                raise self._error(f"expected 'ngram {len(counts) + 1}=' and a count")
            if len(counts) == MAX_ORDER:
                raise self._error(f"the order is over the limit of {MAX_ORDER}")
            counts.append(int(match[1]))
        if not counts[0]:
            raise self._error("the model has no words")
        return counts

    def _section(self, order: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Word numbers [count, order], log-probabilities and back-off weights."""
        self._expect(b"\\%d-grams:" % order)
        grams, log_probs, backoffs = array("I"), array("f"), array("f")
        number_of = self._new_word if order == 1 else self.words.__getitem__
        for fields in self._entries():
            try:
                if not order < len(fields) < order + 3:
                    raise self._error(f"expected a probability, {order} word(s) and perhaps a back-off weight")
                log_prob, backoff = float(fields[0]), float(fields[-1]) if len(fields) > order + 1 else 0.0
                if not (log_prob < ROUNDING and backoff < 1e30):
                    raise self._error("a log-probability must be 0 or less, and a back-off weight finite")
                grams.extend(map(number_of, fields[1 : order + 1]))
            except KeyError as error:
                raise self._error(f"{error.args[0].decode(errors='replace')!r} is not among the 1-grams") from None
            except UnicodeDecodeError:
                raise self._error("not UTF-8") from None
            except CheckpointError:
                raise
            except ValueError:
                raise self._error(f"expected a number before the {order} word(s), and only a number after") from None
            if len(log_probs) == count:
                raise self._error(f"there are more {order}-grams than the {count} that the header promised")
            log_probs.append(log_prob)
            backoffs.append(backoff)
        if len(log_probs) != count:
            raise self._error(f"the {order}-grams end after {len(log_probs)}, and the header promised {count}")
        natural = (np.maximum(np.asarray(values), -1e30) * np.float32(math.log(10)) for values in (log_probs, backoffs))
        return np.asarray(grams).reshape(count, order), next(natural), next(natural)

    def _entries(self) -> Iterator[list[bytes]]:
        """The fields of each line up to the next heading."""
        for line in self.lines:
            if line.startswith(b"\\"):
                self.line = line.lower()
                return
            yield line.split()
        self.line = b""

    def _filled(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        """Those that are not blank, stripped."""
        last = 0
        for self.number, line in enumerate(lines, 1):
            if len(line) == MAX_LINE_BYTES:
                raise self._error(f"not an ARPA file: the line is longer than {MAX_LINE_BYTES:,} bytes")
            if line := line.strip():
                last = self.number
                yield line
            elif self.number - last > MAX_IDLE_LINES:
                raise self._error(f"over {MAX_IDLE_LINES:,} blank lines in a row")

    def _new_word(self, word: bytes) -> int:
        text = word.decode()
        if word in self.words:
            raise self._error(f"{text!r} is listed twice")
        return self.words.setdefault(word, len(self.words))

    def _next(self) -> bytes:
        """The next line that is not empty, in lower case: a model's case is often changed with its whole file's."""
        self.line = next(self.lines, b"").lower()
        return self.line

    def _expect(self, heading: bytes) -> None:
        if self.line != heading:
            raise self._error(f"expected {heading.decode()}" + ("" if self.line else ", but the file ends"))

    def _error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}, line {self.number}: {problem}")


def _keys(grams: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(grams), np.uint64)
    for words in grams.T:
        keys = extended(keys, words)
    return keys
