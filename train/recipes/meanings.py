"""What the two recipes for intent and slots share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zoo.errors import ManifestError
from zoo.tagging import OUTSIDE, Tagging
from zoo.text import annotations
from zoo.text.manifest import Record
from zoo.text.meaning_metrics import Meaning, massive_scores, slurp_scores


def labelled(record: Record) -> tuple[annotations.Example, str]:
    """A row's labels, and its intent."""
    example = annotations.example(record)
    if not (intent := example.meaning.intent):
        raise ManifestError(f"{record.where}: has no intent, or scenario and action")
    for label in {intent, *(example.meaning.tags or ()), *dict(example.meaning.slots or ())}:
        if label.split() != [label]:
            raise ManifestError(f"{record.where}: the label {label!r} is not one word; write _ for a space")
    return example, intent


def with_labels(tagging: Tagging, targets: Iterable[tuple[str, Iterable[str]]]) -> Tagging:
    """Add each example's intent and slot types to those that a model has already."""
    intents, slots = set(tagging.intents), set(tagging.slots)
    for intent, kinds in targets:
        intents.add(intent)
        slots.update(kinds)
    return replace(tagging, intents=tuple(sorted(intents)), slots=tuple(sorted(slots - {OUTSIDE})))


def predicted(result: Any) -> Meaning:
    if isinstance(result, Exception):
        return Meaning()
    slots = [(slot.type, slot.value) for slot in result.slots]
    return annotations.meaning(result.intent, slots, getattr(result, "tags", None))


def scores(pairs: Sequence[tuple[Meaning, Meaning]], *, by_position: bool) -> dict[str, float]:
    return massive_scores(pairs, by_position=by_position) | {"slu_f1": slurp_scores(pairs)["slu_f1"]["f1"]}


def merit(found: Mapping[str, float]) -> float:
    return found["intent_accuracy"] + found["slot_f1"]
