"""Pairing a manifest's references with predictions made earlier."""

import os
from collections.abc import Iterable, Iterator

from ..audio import Segment
from ..errors import ManifestError
from ..text import manifest
from ..text.manifest import Row


def references(path: str) -> list[Row]:
    """Every row, each with a text. A score over only some of them would mislead, so any bad row is an error."""
    rows = list(_good_rows(path))
    for row in rows:
        if row.text is None:
            raise ManifestError(f"{row.where}: has no reference in any of {', '.join(manifest.TEXT_FIELDS)}")
    if not any(row.text and row.text.strip() for row in rows):
        raise ManifestError(f"{path}: every reference is empty")
    return rows


def stored_predictions(rows: Iterable[Row], path: str) -> Iterator[str | ManifestError]:
    """For each reference, the text that a file of predictions has for the same recording."""
    texts: dict[str, str] = {}
    for row in _good_rows(path):
        text = row.fields.get("pred_text", row.text)  # NeMo writes its prediction beside the reference
        if text is None:
            continue
        for key in _keys(row):
            if texts.setdefault(key, str(text)) != str(text):
                raise ManifestError(f"{row.where}: a second, different prediction for {row.audio}")
    for row in rows:
        missing = ManifestError(f"{row.audio}: has no prediction in {path}")
        yield next((texts[key] for key in _keys(row) if key in texts), missing)


def _keys(row: Row) -> list[str]:
    """A recording's full path and, as the audio need not be at hand, its name as written and as seen from here."""
    written = str(next(row.fields[field] for field in manifest.AUDIO_FIELDS if field in row.fields))
    if isinstance(row.audio, Segment):
        written = str(Segment(written, row.audio.offset, row.audio.duration))
    return [os.path.realpath(str(row.audio)), os.path.realpath(written)]


def _good_rows(path: str) -> Iterator[Row]:
    for row in manifest.read(path):
        if isinstance(row, ManifestError):
            raise row
        yield row
