"""Pairing a manifest's references with predictions made earlier."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ..audio import Segment
from ..errors import ManifestError
from ..text import manifest
from ..text.manifest import Row

Prediction = TypeVar("Prediction")

# These come before `text`, which is the reference where a file has both.
PREDICTION_FIELDS = ("pred_text", "prediction", "hypothesis", "hyp")


def references(path: str) -> list[Row]:
    """Every row, each with a text. A score over only some of them would mislead, so any bad row is an error."""
    rows = list(_good_rows(path))
    for row in rows:
        if row.text is None:
            raise ManifestError(f"{row.where}: has no reference in any of {', '.join(manifest.TEXT_FIELDS)}")
    if not any(row.text and row.text.strip() for row in rows):
        raise ManifestError(f"{path}: every reference is empty")
    return rows


def stored_predictions(rows: Sequence[Row], path: str) -> Iterator[str | ManifestError]:
    """For each reference, the text that a file of predictions has for the same recording."""

    def predictions() -> Iterator[tuple[Row, str]]:
        for row in _good_rows(path):
            text = next((row.fields[field] for field in PREDICTION_FIELDS if field in row.fields), row.text)
            if isinstance(text, str):
                yield row, text

    for row, texts in zip(rows, by_recording(rows, predictions()), strict=True):
        problem = "has different predictions" if texts else "has no prediction"
        yield next(iter(texts)) if len(texts) == 1 else ManifestError(f"{row.audio}: {problem} in {path}")


def by_recording(rows: Iterable[Row], predictions: Iterable[tuple[Row, Prediction]]) -> Iterator[set[Prediction]]:
    """For each row, the predictions for the same recording.

    That is the same file. Where a prediction's path leads nowhere from here, because it was made in
    another folder or on another machine, it is enough that one path ends in the whole of the other.
    """
    by_file, by_path, by_ending = (defaultdict[object, set[Prediction]](set) for _ in range(3))
    for row, prediction in predictions:
        by_file[os.path.realpath(str(row.audio))].add(prediction)
        if not os.path.exists(row.audio.path if isinstance(row.audio, Segment) else str(row.audio).partition("#t=")[0]):
            endings = _endings(_as_written(row))
            by_path[endings[0]].add(prediction)
            for ending in endings:
                by_ending[ending].add(prediction)

    for row in rows:
        candidates = [by_file.get(os.path.realpath(str(row.audio))), by_ending.get(_endings(_as_written(row))[0])]
        candidates += [by_path.get(ending) for ending in _endings(os.path.abspath(str(row.audio)))]
        yield next(filter(None, candidates), set())


def _as_written(row: Row) -> str:
    return str(replace(row.audio, path=row.written)) if isinstance(row.audio, Segment) else row.written


def _endings(path: str) -> list[tuple[str, ...]]:
    """a/b/c, b/c and c."""
    parts = tuple(part for part in Path(os.path.normpath(path)).parts if part != "..")
    return [parts[start:] for start in range(len(parts))] or [()]


def _good_rows(path: str) -> Iterator[Row]:
    for row in manifest.read(path):
        if isinstance(row, ManifestError):
            raise row
        yield row
