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

NAMED, LEFT_OUT = 20, "zoo-train/left-out.txt"  # so many bad rows go to standard error, and all to this file
UNMARKED, TRAIN, DEV, OTHER = range(4)
_BROKEN = re.compile(r"\\(ud[89a-f]|x00)")  # as `ascii` writes them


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
                file.seek(int(self.offsets[index]))
                yield Example(*marshal.loads(file.read(int.from_bytes(file.read(4), "little"))))

    def subset(self, chosen: Any) -> "Corpus":
        return Corpus(self.file, self.offsets[chosen], self.lengths[chosen], self.sums[chosen])

    def digest(self) -> str:
        return f"{len(self)}-{zlib.crc32(self.sums.astype('<u4').tobytes()):08x}"


class Reader:
    """Reads data sets into files in a scratch folder, and tells of the rows that it leaves out."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.left_out, self.digests = scratch, scratch / "left-out", list[str]()

    def read(self, paths: Sequence[str], columns: Sequence[str], parse: Parse, *, dev: bool = False) -> list[Corpus]:
        """The examples, and those to score on beside them. Of rows that mark their partition, only the right ones."""
        file = self.scratch / f"examples-{len(self.digests)}"
        offsets, lengths, sums, parts = array("q"), array("f"), array("I"), array("b")
        with file.open("wb") as output:
            written = 0
            for part, checksum, example in (found for path in paths for found in self._examples(path, columns, parse)):
                content = marshal.dumps(tuple(example))
                offsets.append(written)
                written += output.write(len(content).to_bytes(4, "little") + content)
                lengths.append(example.length)
                sums.append(checksum)
                parts.append(part)
        corpus, marks = Corpus(file, np.array(offsets), np.array(lengths), np.array(sums)), np.array(parts)
        wanted = _wanted(marks, ", ".join(paths), "dev" if dev else "train")
        self.digests.append(corpus.subset(wanted).digest())
        return [corpus.subset(wanted), corpus.subset((marks == DEV) & ~wanted)]

    def _examples(self, path: str, columns: Sequence[str], parse: Parse) -> Iterator[tuple[int, int, Example]]:
        """Each good one's partition, its checksum, and itself."""
        problems, first, good = 0, None, 0
        for record in tqdm(sources.records(path, columns), path, unit=" rows", disable=None, delay=2, leave=False):
            if isinstance(record, Unreadable):
                raise record
            for outcome in _outcomes(record, parse):
                target = "" if isinstance(outcome, ZooError) else ascii(outcome.target)
                if "\\" in target and isinstance(outcome, Example) and _BROKEN.search(target):
                    outcome = ManifestError(f"{outcome.where}: its text has a null or half of a surrogate pair")
                if isinstance(outcome, ZooError):
                    problems, first = problems + 1, first or outcome
                    self._name(outcome, problems)
                elif isinstance(record, Record):
                    good += 1
                    yield _partition(record), zlib.crc32(f"{outcome.length:.2f} {target}".encode()), outcome
        if not good:
            raise ManifestError(f"{path}: none of its {problems:,} rows can be used; the first: {first}")
        if problems:
            listed = f"; {LEFT_OUT} in the output folder lists them" if problems > NAMED else ""
            _log.warning(f"{path}: left out {problems:,} of {good + problems:,} examples{listed}")

    def _name(self, problem: ZooError, number: int) -> None:
        if number <= NAMED:
            _log.warning("%s", problem)
        with self.left_out.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(problem, file=file)


def _outcomes(record: Record | ZooError, parse: Parse) -> Iterable[Example | ZooError]:
    try:
        return [record] if isinstance(record, ZooError) else list(parse(record))
    except ZooError as error:
        return [error]


def _partition(record: Record) -> int:
    if not (name := record.partition):
        return UNMARKED
    return TRAIN if name.startswith("train") else DEV if name in sources.DEV_NAMES else OTHER


def _wanted(marks: np.ndarray, where: str, purpose: str) -> np.ndarray:
    """Data with no partition for the purpose is used whole, unless that would mix its partitions."""
    wanted = np.isin(marks, (UNMARKED, DEV if purpose == "dev" else TRAIN))
    if not wanted.any() and len(np.unique(marks)) > 1:
        raise ManifestError(f"{where}: has several partitions, and none of them is {purpose}")
    if wanted.any() and not wanted.all():
        _log.info(f"{where}: {np.sum(~wanted):,} examples are marked for other partitions than {purpose}")
    return wanted if wanted.any() else ~wanted
