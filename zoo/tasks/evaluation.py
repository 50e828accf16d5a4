"""Pairing a manifest's references with predictions made earlier."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..audio import Segment
from ..errors import ManifestError
from ..text import manifest
from ..text.manifest import Row

# These come before `text`, which is the reference where a file has both.
PREDICTION_FIELDS = ("pred_text", "prediction", "hypothesis", "hyp")
LANGUAGE_FIELDS = ("lang", "language", "label", "locale")


def references(path: str) -> list[Row]:
    """Every row, each with a text. A score over only some of them would mislead, so any bad row is an error."""
    rows = list(manifest.strictly(manifest.read(path)))
    for row in rows:
        if row.text is None:
            raise ManifestError(f"{row.where}: has no reference in any of {', '.join(manifest.TEXT_FIELDS)}")
    if not any(row.text and row.text.strip() for row in rows):
        raise ManifestError(f"{path}: every reference is empty")
    return rows


def language_references(path: str) -> list[tuple[Row, str]]:
    rows = list(manifest.strictly(manifest.read(path)))
    for row in rows:
        if not _language(row, LANGUAGE_FIELDS):
            raise ManifestError(f"{row.where}: has no language in any of {', '.join(LANGUAGE_FIELDS)}")
    return [(row, str(_language(row, LANGUAGE_FIELDS))) for row in rows]


def stored_predictions(rows: Sequence[Row], path: str) -> Iterator[str | ManifestError]:
    """For each reference, the text that a file of predictions has for the same recording."""
    return _stored(
        rows, path, lambda row: next((row.fields[f] for f in PREDICTION_FIELDS if f in row.fields), row.text)
    )


def stored_languages(rows: Sequence[Row], path: str) -> Iterator[str | ManifestError]:
    """The same for languages, where an empty string is the answer to silence."""
    fields = (*(f"pred_{field}" for field in LANGUAGE_FIELDS), "prediction", "language", *LANGUAGE_FIELDS)
    return _stored(rows, path, lambda row: None if row.fields.get("error") else _language(row, fields))


def _language(row: Row, fields: Sequence[str]) -> str | None:
    return next((str(row.fields[field] or "").strip() for field in fields if field in row.fields), None)


def _stored(rows: Sequence[Row], path: str, prediction: Callable[[Row], object]) -> Iterator[str | ManifestError]:
    stored = manifest.strictly(manifest.read(path))
    predictions = ((row, value) for row in stored if isinstance(value := prediction(row), str))
    for row, found in zip(rows, by_recording(rows, predictions), strict=True):
        problem = "has different predictions" if found else "has no prediction"
        yield next(iter(found)) if len(found) == 1 else ManifestError(f"{row.audio}: {problem} in {path}")


def by_recording[Prediction](
    rows: Iterable[Row], predictions: Iterable[tuple[Row, Prediction]]
) -> Iterator[set[Prediction]]:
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
