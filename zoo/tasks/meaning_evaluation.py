"""Pairing labelled rows with predicted intents and slots, from a model or from a file."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ..errors import ManifestError
from ..text import annotations, manifest
from ..text.annotations import Example
from ..text.meaning_metrics import Meaning, massive_scores, slurp_scores, tags_line_up
from .evaluation import by_recording
from .inputs import MEDIA_NAME

FAILED = Meaning()


@dataclass(frozen=True)
class References:
    path: str
    examples: list[Example]
    split: str | None
    """The partition that was chosen, of a file that has several."""
    unlabelled: int
    """How many rows were left out for having no intent."""

    @classmethod
    def read(cls, path: str, split: str | None = None) -> Self:
        examples = list(annotations.read(path))
        if split := manifest.scored_partition(path, (example.record for example in examples), split):
            examples = [example for example in examples if example.record.partition == split]
        labelled = [example for example in examples if example.meaning.intent]
        if not labelled:
            raise ManifestError(f"{path}: no row has an intent, or a scenario and an action")
        for example in labelled:
            words, tags = (example.text or "").split(), example.meaning.tags
            if tags is not None and len(tags) != len(words):
                raise ManifestError(f"{example.record.where}: has {len(tags)} tags for {len(words)} words")
        return cls(path, labelled, split, len(examples) - len(labelled))

    def texts(self) -> list[tuple[Example, str]]:
        for example in self.examples:
            if example.text is None:
                raise ManifestError(f"{example.record.where}: has none of {', '.join(annotations.TEXT_FIELDS)}")
        return [(example, str(example.text)) for example in self.examples]

    def recordings(self, folder: str | None = None) -> list[tuple[Example, manifest.Row]]:
        starts: manifest.Starts = {}
        listed = ((example, record) for example in self.examples for record in manifest.audio_records(example.record))
        found = [(example, manifest.recording(record, folder, starts)) for example, record in listed]
        if not found:
            raise ManifestError(f"{self.path}: lists no recordings")
        return found

    def paired(self, path: str) -> list[tuple[Example, Meaning | ManifestError | None]]:
        """Each reference with its prediction from a file, why that failed, or None if it has none."""
        predictions = list(annotations.read(path, predicted=True))
        if all("error" not in p.record.fields and p.meaning == FAILED for p in predictions):
            raise ManifestError(f"{path}: no row has an intent, or a scenario and an action")
        pairs = [(example, _outcome(example, found, path)) for example, found in self._candidates(predictions, path)]
        if all(outcome is None for _, outcome in pairs):
            raise ManifestError(f"{path}: no prediction matches a row of {self.path}")
        return pairs

    def _candidates(self, predictions: list[Example], path: str) -> Iterable[tuple[Example, set[Meaning]]]:
        """Rows match by the first of recording, id and text that both files have throughout."""
        if all(map(_has_audio, (*predictions, *self.examples))):
            return self._by_recording(predictions)
        keys: list[Callable[[Example], object]] = [_locale_and_id, _id]
        if not any(map(_has_audio, predictions)):  # by text, only the rows that were heard right would be scored
            keys.append(_words)
        predictions = [p for p in predictions if _words(p) or p.meaning.intent or _id(p)]  # not those of blank lines
        key = next((key for key in keys if all(map(key, (*predictions, *self.examples)))), None)
        if key is None:
            raise ManifestError(f"{path}: its rows share no recording, id or text field with those of {self.path}")
        if any(len(texts) > 1 for texts in _grouped((key(e), _words(e)) for e in self.examples).values()):
            raise ManifestError(f"{self.path}: different rows share an id; give the predictions a locale")
        by_key = _grouped((key(p), p.meaning) for p in predictions)
        return [(example, by_key[key(example)]) for example in self.examples]

    def _by_recording(self, predictions: list[Example]) -> Iterable[tuple[Example, set[Meaning]]]:
        examples, rows = zip(*self.recordings(), strict=True)
        heard = [(manifest.recording(p.record), replace(p.meaning, tags=None, tagged=None)) for p in predictions]
        if "recordings" not in examples[0].record.fields:
            return zip(examples, by_recording(rows, heard), strict=True)
        by_name = _grouped((os.path.basename(row.written), meaning) for row, meaning in heard)  # as SLURP's scorer does
        return [(example, by_name[row.written]) for example, row in zip(examples, rows, strict=True)]

    def scores(self, outcomes: Sequence[tuple[Example, Meaning | Exception | None]]) -> dict[str, Any]:
        """A failure counts as wrong. A row with no prediction is left out, as SLURP's scorer leaves it out."""
        pairs = [(e.meaning, p if isinstance(p, Meaning) else FAILED) for e, p in outcomes if p is not None]
        by_position = tags_line_up(pairs)
        return {
            **massive_scores(pairs, by_position=by_position),
            "slots_matched_by": "position" if by_position else "value",
            **slurp_scores(pairs),
            "split": self.split,
            "scored": len(pairs),
            "failed": sum(isinstance(outcome, Exception) for _, outcome in outcomes),
            "not_predicted": len(outcomes) - len(pairs),
            "unlabelled": self.unlabelled,
        }


def _outcome(example: Example, found: set[Meaning], path: str) -> Meaning | ManifestError | None:
    if len(found) > 1:
        return ManifestError(f"{example.record.where}: has different predictions in {path}")
    if found == {FAILED}:
        return ManifestError(f"{example.record.where}: its prediction in {path} is an error, or empty")
    return next(iter(found), None)


def _has_audio(example: Example) -> bool:
    """A `source` may as well be a text that was annotated, or where a row came from."""
    fields = example.record.fields
    source = str(fields.get("source")).partition("#t=")[0]
    is_media = source != example.text and (MEDIA_NAME.fullmatch(os.path.basename(source)) or os.path.isfile(source))
    return bool(is_media) or any(fields.get(name) for name in {*manifest.AUDIO_FIELDS, "recordings"} - {"source"})


def _words(example: Example) -> str:
    return " ".join((example.text or "").split())


def _id(example: Example) -> str | None:
    """MASSIVE's rows have SLURP's ids."""
    fields = example.record.fields
    return next((str(fields[name]) for name in ("slurp_id", "id") if fields.get(name) is not None), None)


def _locale_and_id(example: Example) -> tuple[str, str] | None:
    locale, number = example.record.fields.get("locale"), _id(example)
    return (str(locale), number) if locale and number else None


def _grouped(pairs: Iterable[tuple[object, Any]]) -> defaultdict[object, set[Any]]:
    groups = defaultdict(set)
    for key, value in pairs:
        groups[key].add(value)
    return groups
