"""The recordings that rows name, and how long they are, without opening a million files."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from zoo import audio
from zoo.audio import Segment
from zoo.errors import AudioError, ManifestError, ZooError, reason
from zoo.text import manifest
from zoo.text.manifest import Record

from .corpus import Example

OPENED = 5000  # recordings. Later ones get the duration that their row states, or one guessed from their size.
SAMPLE = 50  # of each manifest are opened all the same, to check its durations
MIN_SECONDS = 0.1

Fault = Callable[[float], str | None]
"""What is wrong with an example of so many seconds."""


@dataclass
class _Seen:
    """What has been opened of one manifest's recordings of one kind."""

    count: int = 0
    misstated: int = 0
    seconds: float = 0
    size: int = 0


class Recordings:
    def __init__(self, folders: Sequence[str], min_seconds: float = MIN_SECONDS) -> None:
        self.folders: Sequence[str | None] = folders or (None,)  # which is beside the manifest
        self.min_seconds, self.starts = min_seconds, manifest.Starts()
        self.opened, self.seen = 0, defaultdict[tuple[str, str], _Seen](_Seen)
        self.file_seconds = lru_cache(8)(_seconds)  # a file's parts tend to come together

    def examples(
        self, record: Record, target: object, fault: Fault = lambda _: None, sure_above: float = math.inf
    ) -> Iterator[Example | ZooError]:
        """A guess at the length never leaves an example out, and is not used above `sure_above` seconds."""

        def any_fault(seconds: float) -> str | None:
            return f"lasts under {self.min_seconds} s" if seconds < self.min_seconds else fault(seconds)

        if not (listed := manifest.audio_records(record)):
            yield ManifestError(f"{record.where}: lists no recordings")
        for one in listed:
            try:
                example = self._example(one, target, any_fault, sure_above)
            except AudioError as error:
                yield AudioError(str(error) if str(error).startswith(one.where) else f"{one.where}: {error}")
            except ManifestError as error:
                yield error
            else:
                yield example

    def _example(self, record: Record, target: object, fault: Fault, sure_above: float) -> Example:
        source, span, size = self._find(record)
        name = source if isinstance(source, str) else "its recording"
        stated, seen = _stated(record), self.seen[record.where.rpartition(", ")[0], name.rpartition(".")[2]]
        hurried = self.opened >= OPENED and seen.count >= SAMPLE and size > 0
        if hurried and stated and (span or 2 * seen.misstated < seen.count):
            seconds = stated
        elif hurried and not span and (guess := size * seen.seconds / seen.size) < sure_above and not fault(guess):
            seconds = guess
        else:
            whole = self.file_seconds(source)
            seconds = min(whole - span[0], span[1] or whole) if span else whole
            self.opened, seen.count = self.opened + 1, seen.count + 1
            seen.seconds, seen.size = seen.seconds + whole, seen.size + size
            seen.misstated += stated is not None and abs(stated - seconds) > 0.1 + seconds / 10
        if problem := fault(seconds):
            raise AudioError(f"{name}: {problem}")
        return Example(record.where, seconds, target, source, span)

    def _find(self, record: Record) -> tuple[str | bytes, tuple[float, float | None] | None, int]:
        """The path or the content, the part of it, and its size."""
        if isinstance(content := record.fields.get("audio"), bytes):
            return content, None, len(content)
        for folder in self.folders:
            found = manifest.recording(record, folder, self.starts).audio
            path, span = (
                (str(found.path), (found.offset, found.duration)) if isinstance(found, Segment) else (found, None)
            )
            try:
                return path, span, os.stat(path).st_size
            except OSError as error:
                problem = f"{path}: {reason(error)}"
        raise AudioError(problem)


def pieces(example: Example, seconds: float) -> Iterator[Example]:
    """A long recording as equal parts of up to so many seconds."""
    count, start = -int(-example.length // seconds), example.span[0] if example.span else 0.0
    if count == 1 or isinstance(example.source, bytes):
        yield example
        return
    length = example.length / count
    yield from (example._replace(length=length, span=(start + number * length, length)) for number in range(count))


def _seconds(source: str | bytes) -> float:
    """As the header has it. With none, decoding gives the length, or the reason that there is none."""
    return audio.stated_seconds(source) or sum(map(len, audio.stream(source, 8000))) / 8000


def _stated(record: Record) -> float | None:
    try:
        seconds = float(record.fields.get("duration") or 0)
    except (TypeError, ValueError, OverflowError):
        return None
    return seconds if 0 < seconds < 1e6 else None
