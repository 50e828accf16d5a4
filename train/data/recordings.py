"""The recordings that rows name, and how long they are, without opening a million files."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

from zoo import audio
from zoo.audio import Segment
from zoo.errors import AudioError, ManifestError, ZooError, reason
from zoo.text import manifest
from zoo.text.manifest import Record

from .corpus import Example

OPENED = 10_000  # recordings. Later ones get the duration that their row states, or one guessed from their size.
MIN_SECONDS = 0.1

Fault = Callable[[float], str | None]
"""What is wrong with an example of so many seconds."""


class Recordings:
    def __init__(self, folder: str | None, min_seconds: float = MIN_SECONDS) -> None:
        self.folder, self.min_seconds, self.starts = folder, min_seconds, manifest.Starts()
        self.opened = self.misstated = 0
        self.totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # by suffix: seconds and bytes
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
        source: str | bytes
        if isinstance(source := record.fields.get("audio", ""), bytes):
            name, span = "its recording", None
        else:
            found = manifest.recording(record, self.folder, self.starts).audio
            name = source = str(found.path) if isinstance(found, Segment) else found
            span = (found.offset, found.duration) if isinstance(found, Segment) else None
        try:
            size = len(source) if isinstance(source, bytes) else os.stat(source).st_size
        except OSError as error:
            raise AudioError(f"{name}: {reason(error)}") from error

        stated, totals = _stated(record), self.totals[name.rpartition(".")[2]]
        guess = size * totals[0] / totals[1] if totals[1] and not span else math.inf
        if self.opened >= OPENED and size and stated and (span or self.misstated < OPENED / 2):
            seconds = stated
        elif self.opened >= OPENED and guess < sure_above and not fault(guess):
            seconds = guess
        else:
            seconds = self.file_seconds(source)
            totals[:] = totals[0] + seconds, totals[1] + size
            seconds = min(seconds - span[0], span[1] or seconds) if span else seconds
            self.opened += 1
            self.misstated += stated is not None and abs(stated - seconds) > 0.1 + seconds / 10
        if problem := fault(seconds):
            raise AudioError(f"{name}: {problem}")
        return Example(record.where, seconds, target, source, span)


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
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        if 0 < (seconds := float(record.fields["duration"])) < 1e6:
            return seconds
    return None
