"""Examples, checked once and then kept on disk, so that memory holds just three numbers for each."""

import logging
import marshal
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from zoo.audio import Segment
from zoo.errors import ManifestError, ZooError
from zoo.text.manifest import Record, Unreadable

from . import sources

_log = logging.getLogger(__name__)

NAMED = 20  # bad rows on standard error; a file lists them all
UNMARKED, TRAIN, DEV, OTHER = range(4)
_BROKEN = re.compile(r"\\(ud[89a-f]|x00)")  # as `repr` writes them


class Example(NamedTuple):
    where: str
    length: float
    """In seconds, or words."""
    target: Any = None
    """Strings, and tuples of them."""
    source: str | bytes | None = None
    """A recording's path, or its file's content."""
    span: tuple[float, float | None] | None = None
    """The offset and duration of a part of it."""

    @property
    def audio(self) -> Any:
        return Segment(self.source, *self.span) if isinstance(self.source, str) and self.span else self.source


Parse = Callable[[Record], Iterable[Example | ZooError]]


@dataclass(frozen=True)
class Corpus:
    file: Path
    offsets: np.ndarray
    lengths: np.ndarray
    sums: np.ndarray
    """A checksum of each example's target and length, which stays the same if the data moves."""

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Example]:
        return self.read(range(len(self)))

    def read(self, indices: Iterable[int]) -> Iterator[Example]:
        with self.file.open("rb") as file:
            for index in indices:
                file.seek(self.offsets[index])
                yield Example(*marshal.loads(file.read(int.from_bytes(file.read(4), "little"))))

    def subset(self, chosen: Any) -> "Corpus":
        return Corpus(self.file, self.offsets[chosen], self.lengths[chosen], self.sums[chosen])

    def digest(self) -> str:
        return f"{len(self)}-{zlib.crc32(self.sums.astype('<u4').tobytes()):08x}"


class Reader:
    """Reads data sets into files in a scratch folder, and tells of the rows that it leaves out."""

    def __init__(self, scratch: Path, left_out: Path | None = None) -> None:
        self.scratch, self.left_out, self.count = scratch, left_out, 0

    def read(
        self, paths: Sequence[str], columns: Sequence[str], parse: Parse, *, dev: bool = False
    ) -> Sequence[Corpus]:
        """The examples, and those to score on beside them. A source that marks its partitions gives just those."""
        self.count += 1
        file = self.scratch / f"examples-{self.count}"
        offsets, lengths, sums, wanted, beside = array("q"), array("f"), array("I"), [], []
        with file.open("wb") as output:
            for path in paths:
                parts = array("b")
                for part, example in self._examples(path, columns, parse):
                    content = marshal.dumps(tuple(example))
                    offsets.append(output.tell())
                    output.write(len(content).to_bytes(4, "little") + content)
                    lengths.append(example.length)
                    sums.append(zlib.crc32(f"{example.length:.2f} {example.target!a}".encode()))
                    parts.append(part)
                marks, own = np.array(parts), DEV if dev else TRAIN
                wanted.append(np.isin(marks, (own, UNMARKED)) if own in marks else _all_alike(marks, path, dev))
                beside.append((marks == DEV) & ~wanted[-1])
        corpus = Corpus(file, np.array(offsets), np.array(lengths), np.array(sums))
        return [corpus.subset(np.concatenate(chosen)) for chosen in (wanted, beside)]

    def _examples(self, path: str, columns: Sequence[str], parse: Parse) -> Iterator[tuple[int, Example]]:
        problems, first, good = 0, None, 0
        for record in tqdm(sources.records(path, columns), path, unit=" rows", disable=None, delay=2, leave=False):
            if isinstance(record, Unreadable):
                raise record
            for outcome in _outcomes(record, parse):
                if isinstance(outcome, ZooError):
                    problems, first = problems + 1, first or outcome
                    self._name(outcome, problems)
                elif isinstance(record, Record):
                    good += 1
                    yield _partition(record), outcome
        if not good:
            raise ManifestError(f"{path}: none of its {problems:,} rows can be used; the first: {first}")
        if problems:
            listed = f"; {self.left_out} lists them" if problems > NAMED else ""
            _log.warning(f"{path}: left out {problems:,} of {good + problems:,} examples{listed}")

    def _name(self, problem: ZooError, number: int) -> None:
        if number <= NAMED:
            _log.warning("%s", problem)
        if self.left_out is not None:
            with self.left_out.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(problem, file=file)


def _outcomes(record: Record | ZooError, parse: Parse) -> Iterable[Example | ZooError]:
    try:
        outcomes = [record] if isinstance(record, ZooError) else list(parse(record))
        for outcome in outcomes:
            if isinstance(outcome, Example) and _BROKEN.search(repr(outcome.target)):
                raise ManifestError(f"{outcome.where}: its text has a null or half of a surrogate pair")
        return outcomes
    except ZooError as error:
        return [error]


def _partition(record: Record) -> int:
    name = record.fields.get("partition") or record.fields.get("split")
    if not isinstance(name, str):
        return UNMARKED
    name = name.strip().lower()
    return TRAIN if name.startswith("train") else DEV if name.startswith(("dev", "val")) else OTHER


def _all_alike(marks: np.ndarray, path: str, dev: bool) -> np.ndarray:
    """A source with no partition for the purpose is used whole, unless that would mix its partitions."""
    if len(np.unique(marks)) > 1:
        raise ManifestError(f"{path}: has several partitions, and none of them is {'dev' if dev else 'train'}")
    return np.ones(len(marks), bool)
