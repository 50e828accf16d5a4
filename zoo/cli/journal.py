"""The record that lets a job go on after it is stopped. It is a folder beside the output, and goes when the job ends.

lock    held by the run; the system frees it if that dies
log     a line that identifies the job, then one for each input: its row's size, a checksum, and whether it failed
rows    the output so far, if an old one is to be replaced at the end
claims  a mark for each file that the job has begun, if it writes one for each input
"""

import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

from filelock import FileLock, Timeout

from ..errors import OptionError
from .output import encoded, holds_something

SUFFIX = ".unfinished"


class Row(NamedTuple):
    """All that is written for one input."""

    source: str
    text: str
    failed: bool


class Journal:
    """Writes a job's rows to `output`, or with none only keeps track of them."""

    def __init__(self, folder: Path, job: str, output: Path | None) -> None:
        self.folder, self.heading, self.output = folder, f"{job}\n".encode(), output
        self.lock, self.log, self.rows, self.claims = (folder / name for name in ("lock", "log", "rows", "claims"))
        self.done, self.failed = 0, False
        self._is_new = output is None or not os.path.lexists(output)
        self._good_sizes = 0, 0  # of the log and the rows, as far as they agree
        self._files: tuple[IO[bytes], IO[bytes]] | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._stack.enter_context(FileLock(self.lock, timeout=0))
        except Timeout:
            raise OptionError(f"{self.output or self.folder.parent}: another run is writing it") from None
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()
        if not self.log.exists():
            with suppress(OSError):
                self.lock.unlink(missing_ok=True)
                self.folder.rmdir()

    @property
    def _target(self) -> Path:
        return self.rows if self.output is None or self.rows.exists() else self.output

    def resume(self, sources: Iterator[str]) -> None:
        """Take from `sources` those whose rows an earlier run of this job left whole."""
        if not (self.log.exists() and self._target.exists()):
            return
        with self.log.open("rb") as log, self._target.open("rb") as rows:
            if log.readline() != self.heading:
                if holds_something(self.output):
                    raise self._refusal("is from an unfinished run with other options or another model")
                return
            for line in log:
                entry = re.fullmatch(rb"(\d+) \d+ ([01])\n", line)
                if entry is None or len(data := rows.read(int(entry[1]))) < int(entry[1]):
                    break
                source, failed = next(sources, None), entry[2] == b"1"
                if source is None or line != _entry(source, data, failed):
                    raise self._refusal(f"is unfinished, but its row {self.done + 1} or that input has changed")
                self.done += 1
                self.failed |= failed
                self._good_sizes = log.tell(), rows.tell()
            rows.seek(self._good_sizes[1])
            if self.done and rows.peek(1):
                self._set_aside(rows)

    def claim(self, mark: str) -> None:
        """Any of the job's processes may call this."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.claims.open("a") as file:
            print(mark, file=file)

    def claimed(self) -> set[str]:
        return set(self.claims.read_text().split()) if self.claims.exists() else set()

    def add(self, row: Row) -> None:
        log, rows = self._opened()
        # The log is written first, so a kill leaves nothing in the output that it does not describe.
        for file, data in ((log, _entry(row.source, encoded(row.text), row.failed)), (rows, encoded(row.text))):
            file.write(data)
            file.flush()
        self.failed |= row.failed

    def finish(self) -> None:
        log, rows = self._opened()
        os.fsync(rows.fileno())
        log.close()
        rows.close()
        if self.failed and not holds_something(self._target):
            if self._is_new:  # a run with no result leaves things as they were
                self._target.unlink()
        elif self.output is not None and self.rows.exists():
            with suppress(FileNotFoundError):
                shutil.copymode(self.output, self.rows)
            shutil.move(self.rows, self.output.resolve())
        for path in (self.log, self.rows, self.claims):
            path.unlink(missing_ok=True)

    def _opened(self) -> tuple[IO[bytes], IO[bytes]]:
        """Nothing is changed before the first row, as the model may yet fail to load."""
        if self._files is None:
            if not self.done:
                self.log.unlink(missing_ok=True)
                self.rows.unlink(missing_ok=True)
                if holds_something(self.output):
                    self.rows.touch()
            self._files = log, rows = self._append(self.log), self._append(self._target)
            for file, size in zip((log, rows), self._good_sizes, strict=True):
                file.truncate(size)
            log.write(b"" if self.done else self.heading)
        return self._files

    def _append(self, path: Path) -> IO[bytes]:
        return self._stack.enter_context(path.open("ab"))

    def _set_aside(self, rest: IO[bytes]) -> None:
        """After a power cut the output may be ahead of the log. But those lines could also be somebody else's."""
        path = self.folder.with_suffix(".cut")
        with path.open("ab") as file:
            shutil.copyfileobj(rest, file)
        logging.getLogger(__name__).warning("%s: what follows row %d moves to %s", self._target, self.done, path)

    def _refusal(self, problem: str) -> OptionError:
        return OptionError(f"{self.output or self.folder.parent}: {problem}; pass --overwrite to start again")


def _entry(source: str, data: bytes, failed: bool) -> bytes:
    return b"%d %d %d\n" % (len(data), zlib.crc32(data, zlib.crc32(encoded(source))), failed)
