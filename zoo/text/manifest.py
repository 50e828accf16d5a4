"""Lists of recordings or texts: JSON lines, a JSON array, CSV, or TSV as Common Voice writes it; plain or gzip."""

import csv
import gzip
import itertools
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TextIO

from ..audio.segment import Segment
from ..errors import ManifestError, OptionError, reason

SUFFIXES = tuple(suffix + packing for suffix in (".jsonl", ".json", ".csv", ".tsv") for packing in ("", ".gz"))
# In order of preference.
AUDIO_FIELDS = ("audio_filepath", "audio_path", "path", "audio", "file", "file_name", "filename", "wav", "source")
TEXT_FIELDS = ("text", "sentence", "transcript", "transcription")

MAX_ROW_CHARACTERS, MAX_BLANK_LINES = 32 << 20, 100_000

_SPACES = re.compile(r"\s*")
_UNTIDY = re.compile(r"^[~.]|/[./]|/$" if os.sep == "/" else "")

Starts = dict[str | Segment, Any]  # the `start` of each recording that a manifest has listed so far


class Unreadable(ManifestError):
    """The fault is not in one row, so whatever follows is lost."""


@dataclass(frozen=True)
class Record:
    where: str
    """The manifest and the line, for messages."""
    folder: Path
    fields: dict[str, Any]
    """The whole row, with its names in lower case."""

    def first(self, names: Sequence[str]) -> Any:
        """The first of these fields that is filled in, or None."""
        for name in names:
            if (value := self.fields.get(name)) not in (None, ""):
                return value
        return None

    @property
    def partition(self) -> str:
        """Such as `train` or `test`, or empty."""
        name = self.first(["partition", "split"])
        return "" if name is None else unicodedata.normalize("NFKC", str(name)).strip().lower()


@dataclass(frozen=True)
class Row:
    where: str
    audio: str | Segment
    written: str
    """The path as the manifest has it."""
    text: str | None
    fields: dict[str, Any]


def read(path: str | os.PathLike[str]) -> Iterator[Row | ManifestError]:
    """Each row's recording, or what is wrong with it. An error that ends the reading comes last."""
    starts: Starts = {}
    for record in records(path, AUDIO_FIELDS, "recordings"):
        try:
            yield record if isinstance(record, ManifestError) else recording(record, None, starts)
        except ManifestError as error:
            yield error


def records(
    path: str | os.PathLike[str], columns: Sequence[str], listing: str = "rows"
) -> Iterator[Record | ManifestError]:
    """Each row's fields, or what is wrong with it. A table's header is the line that names one of the columns."""
    path, empty = Path(path), True
    name, folder = path.name.lower(), path.parent
    try:
        with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            is_table = name.removesuffix(".gz").endswith((".csv", ".tsv"))
            for place, item in _table(_lines(file), columns) if is_table else _json(file):
                empty = False
                try:
                    yield Record(f"{path}, {place}", folder, fields_of(item))
                except (ValueError, MemoryError, RecursionError) as error:
                    yield ManifestError(f"{path}, {place}: {reason(error)}")
        if empty:
            yield Unreadable(f"{path}: lists no {listing}")
    except UnicodeDecodeError:
        yield Unreadable(f"{path}: not UTF-8 text; save it as UTF-8")
    except (OSError, EOFError, ValueError, csv.Error, zlib.error, MemoryError, RecursionError) as error:
        yield Unreadable(f"{path}: {reason(error)}")


def strictly[Item](rows: Iterable[Item | ManifestError]) -> Iterator[Item]:
    """A score over only some rows would mislead, so a bad one is an error."""
    for row in rows:
        if isinstance(row, ManifestError):
            raise row
        yield row


def scored_partition(path: str, records: Iterable[Record], wanted: str | None) -> str | None:
    """The one that is wanted, or else of several the test set. None stands for all rows."""
    found = {record.partition for record in records}
    if wanted is None and len(found) < 2:
        return None
    if (wanted := (wanted or "test").lower()) not in found:
        raise OptionError(f"{path}: has no partition {wanted!r}; it has {', '.join(sorted(found - {''})) or 'none'}")
    return wanted


def audio_records(record: Record) -> list[Record]:
    """A row of SLURP lists several recordings."""
    listed = record.fields.get("recordings")
    if not isinstance(listed, list):
        return [record]
    return [replace(record, fields=item if isinstance(item, dict) else {}) for item in listed]


def recording(record: Record, folder: str | None = None, starts: Starts | None = None) -> Row:
    """The audio that a row names, which is looked for in `folder` or else beside the manifest."""
    try:
        row = _row(record.where, record.fields, record.folder if folder is None else folder)
        # Corpora count `start` in seconds, milliseconds or samples, or from a file that was cut up since.
        start = row.fields.get("start")
        if starts is not None and "start" in row.fields and starts.setdefault(row.audio, start) != start:
            raise ValueError("lists a file again with another start; give offset and duration, in seconds")
        return row
    except (ValueError, TypeError, OverflowError) as error:
        raise ManifestError(f"{record.where}: {reason(error)}") from error


def _lines(file: TextIO, start: str = "") -> Iterator[str]:
    """Each line, where `start` has already been read. A file of zeros or blank lines is refused before its end."""
    blank, read = 0, partial(file.readline, MAX_ROW_CHARACTERS)
    for number, line in enumerate(itertools.chain([start + read()], iter(read, "")), start=1):
        if len(line) >= MAX_ROW_CHARACTERS:
            raise ValueError(f"line {number} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
        if (blank := blank + 1 if line.isspace() else 0) > MAX_BLANK_LINES:
            raise ValueError(f"has more than {MAX_BLANK_LINES:,} blank lines in a row")
        yield line


def _json(file: TextIO) -> Iterator[tuple[str, Any]]:
    space = ""
    while (first := file.read(1)).isspace() and len(space) < MAX_BLANK_LINES:
        space += first
    if first == "[":
        return ((f"item {number}", item) for number, item in enumerate(_array(file), start=1))
    lines = enumerate(_lines(file, first), start=space.count("\n") + 1)
    return ((f"line {number}", line) for number, line in lines if line.strip())


def _array(file: TextIO) -> Iterator[Any]:
    """The items after a `[`. `json.load` would hold them all at once."""
    text, place, count, decode = "", 0, 0, json.JSONDecoder().raw_decode
    while True:
        try:
            item, end = decode(text, _after_spaces(text, place))
            end = _after_spaces(text, end)
            if text[end : end + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except json.JSONDecodeError as error:  # which may be only the end of what has been read
            text, place = text[place:], 0
            if len(text) < MAX_ROW_CHARACTERS and (more := file.read(max(len(text), 1 << 16))):
                text += more
                continue
            if not count and text.strip() == "]":
                return
            raise ValueError(f"item {count + 1} is not JSON, or is cut short or too long: {error.msg}") from error
        yield item
        place, count = end + 1, count + 1
        if text[end] == "]":
            if (text[place:] + file.read(1 << 16)).strip():
                raise ValueError("has more text after the end of its array")
            return


def _after_spaces(text: str, place: int) -> int:
    return _SPACES.match(text, place).end()  # type: ignore[union-attr]


def _header(lines: Iterator[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names one of the columns: its number, its delimiter and its names."""
    for number, line in enumerate(itertools.islice(lines, 20), start=1):
        for delimiter in "\t,;":
            names = [_field_name(name) for name in next(csv.reader([line], delimiter=delimiter), [])]
            if set(names) & set(columns):
                return number, delimiter, names
    raise ValueError(f"has no header that names one of the columns {', '.join(columns)}")


def _table(lines: Iterator[str], columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    above, delimiter, header = _header(lines, columns)
    # Common Voice leaves quotes bare, so in a TSV a quote never reaches past its own cell.
    tabs = delimiter == "\t"
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if tabs else csv.QUOTE_MINIMAL, strict=True)
    for cells in reader:
        cells = [(_unquoted(cell) if tabs else cell).strip() for cell in cells]
        if any(cells[len(header) :]):
            yield (
                f"line {above + reader.line_num}",
                ValueError(f"has more cells than the header; a {delimiter!r} splits one"),
            )
        elif any(cells):
            yield f"line {above + reader.line_num}", dict(zip(header, cells, strict=False))


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


@lru_cache(1024)
def _field_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, ValueError):
        raise record
    if isinstance(record, str):
        try:
            record = json.loads(record)
        except json.JSONDecodeError as error:
            raise ValueError(f"not JSON: {error.msg}") from error
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    return dict(zip(map(_field_name, record), record.values(), strict=True))


def _row(where: str, fields: dict[str, Any], folder: Path | str) -> Row:
    field = next(filter(fields.__contains__, AUDIO_FIELDS), "")
    name = fields.get(field)
    if not name or not isinstance(name, str) or "\0" in name:
        raise ValueError(f"names no audio file in any of {', '.join(AUDIO_FIELDS)}")
    audio: str | Segment = _found(name, _bases(folder, field == "source"))

    # Without an offset, a duration only describes the file.
    if fields.get("offset") not in (None, ""):
        audio = Segment(str(audio), _seconds(fields, "offset") or 0.0, _seconds(fields, "duration") or None)
    text = fields.get(next(filter(fields.__contains__, TEXT_FIELDS), TEXT_FIELDS[0]))
    return Row(where, audio, name, str(text) if type(text) in (str, int) else None, fields)


def _found(name: str, bases: Sequence[str]) -> str:
    """Under the first base that has it, or else the first. `Path` is too slow for a million rows that are tidy."""
    if _UNTIDY.search(name):
        places = [str(Path(base, os.path.expanduser(name))) for base in bases]
    else:
        places = [name] if name[0] == "/" else [base + name for base in bases]
    for place in places:
        if os.access(place, os.F_OK):
            return place
    return places[0]


@lru_cache(64)
def _bases(folder: Path | str, ours: bool) -> tuple[str, ...]:
    """Common Voice keeps its audio in clips/. NeMo, and our own `source`, count from the working directory."""
    beside, clips = (str(Path(folder, inside, "_"))[:-1] for inside in ("", "clips"))  # each as a prefix
    return ("", beside) if ours else (beside, clips, "")


def _seconds(fields: dict[str, Any], name: str) -> float | None:
    try:
        return None if fields.get(name) in (None, "") else float(fields[name])
    except (TypeError, ValueError):
        raise ValueError(f"the {name} {fields[name]!r} is not a number of seconds, such as 1.5") from None
