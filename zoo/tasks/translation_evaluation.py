"""A manifest's translations or labels, and the predictions made earlier for them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ..errors import ManifestError
from ..text import manifest, pairs
from ..text.manifest import Row
from ..text.normalize import spacing_only
from .evaluation import PREDICTION_FIELDS, by_recording
from .languages import primary
from .translation import LABEL


@dataclass(frozen=True)
class Reference:
    source: str
    """The text, or the recording's name."""
    recording: Row | None
    language: str
    to: str
    wanted: str


def references(
    path: str, split: str | None, language: str | None, to: str | None, folder: str | None, as_text: bool
) -> list[Reference]:
    """Every row of one partition, by default the test set. Speech is the source wherever a row has it."""
    records = list(manifest.strictly(manifest.records(path, pairs.COLUMNS)))
    if split := manifest.scored_partition(path, records, split):
        records = [record for record in records if record.partition == split]

    found = []
    for record in records:
        pair = pairs.read(record, language, to)
        if not (wanted := pair.label if to == LABEL else pair.translation):
            fields = pairs.LABEL_FIELDS if to == LABEL else pairs.TRANSLATION_FIELDS
            raise ManifestError(f"{record.where}: has no reference in any of {', '.join(fields)}")
        row = manifest.recording(record, folder) if pairs.has_audio(record) and not as_text and to != LABEL else None
        if row is None and not pair.text:
            raise ManifestError(f"{record.where}: has no text in any of {', '.join(pairs.TEXT_FIELDS)}")
        target = LABEL if to == LABEL else pair.target_language
        found.append(Reference(pair.text if row is None else str(row.audio), row, pair.language, target, wanted))
    return found


def stored_outputs(rows: list[Reference], path: str) -> Iterator[str | ManifestError]:
    """For each reference, the text that `zoo translate` wrote for the same source in the same language."""
    by_text, spoken = dict[str, set[tuple[str, str]]](), []
    any_speech = any(row.recording for row in rows)
    for record in manifest.strictly(manifest.records(path, pairs.COLUMNS)):
        if not record.fields.get("error"):
            output = str(record.first(["language"]) or ""), str(record.first([*PREDICTION_FIELDS, "text"]) or "")
            by_text.setdefault(spacing_only(str(record.first(["source"]) or "")), set()).add(output)
            with suppress(ManifestError):
                spoken += [(manifest.recording(record), output)] if any_speech else []
    heard = by_recording((row.recording for row in rows if row.recording), spoken)
    for row in rows:
        outputs = next(heard) if row.recording else by_text.get(row.source, set())
        texts = {text for language, text in outputs if primary(language) in ("", primary(row.to))}
        problem = "has different predictions" if texts else "has no prediction"
        yield texts.pop() if len(texts) == 1 else ManifestError(f"{row.source}: {problem} in {path}")
