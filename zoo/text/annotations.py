"""Intent and slot labels, as the rows of MASSIVE, SLURP and our own output have them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import ManifestError, reason
from ..tagging import OUTSIDE, runs
from . import manifest
from .meaning_metrics import Meaning

# In order of preference.
TEXT_FIELDS = ("utt", *manifest.TEXT_FIELDS)
INTENT_FIELDS = ("intent_str", "intent")
BRACKET_FIELDS = ("annot_utt", "sentence_annotation", "annotation")

_BRACKET_OR_WORD = re.compile(r"\[\s*([^\s\[\]]+?)\s*:([^\[\]]*)\]|([^\s\[\]]+)|(\S)")


@dataclass(frozen=True)
class Example:
    record: manifest.Record
    text: str | None
    meaning: Meaning


def read(path: str) -> Iterator[Example]:
    """Every row. A score over only some of them would mislead, so a bad one is an error."""
    for record in manifest.records(path, (*INTENT_FIELDS, "scenario")):
        if isinstance(record, ManifestError):
            raise record
        try:
            yield _example(record)
        except ValueError as error:
            raise ManifestError(f"{record.where}: {reason(error)}") from error
        except (AttributeError, LookupError, TypeError) as error:
            raise ManifestError(f"{record.where}: its slots, entities or tags are malformed") from error


def brackets(annotated: str) -> tuple[list[str], list[str], list[tuple[str, str]]]:
    """`wake me at [time : five am]` -> its words, their tags, and its slots."""
    words, tags, slots = [], [], []
    for kind, value, word, stray in _BRACKET_OR_WORD.findall(annotated):
        if stray:
            raise ValueError(f"has a {stray} that is not part of a [type : value]")
        words += (value or word).split()
        tags += [kind or OUTSIDE] * len((value or word).split())
        slots += [(kind, value)] if kind else []
    return words, tags, slots


def meaning(intent: str | None, slots: Any, tags: Any = None) -> Meaning:
    """With values in lower case and single spaces, as SLURP's references are."""
    values = None if slots is None else tuple((str(kind), " ".join(value.lower().split())) for kind, value in slots)
    return Meaning(intent, values, None if tags is None else tuple(map(str, tags)))


def _example(record: manifest.Record) -> Example:
    fields = record.fields
    text, annotated = _string(fields, TEXT_FIELDS), _string(fields, BRACKET_FIELDS)
    scenario, action = _string(fields, ("scenario",)), _string(fields, ("action",))
    # SLURP's own `intent` is sometimes out of step with these two, which its scorer uses.
    intent = f"{scenario}_{action}" if scenario and action else _string(fields, INTENT_FIELDS)

    if "entities" in fields:
        found = Meaning(intent, tuple(_entity(entity, fields) for entity in fields["entities"]))
    elif annotated:
        words, tags, slots = brackets(annotated)
        text, found = " ".join(words), meaning(intent, slots, tags)
    else:
        found = meaning(intent, *_listed(fields.get("slots"), fields.get("tags"), text))
    return Example(record, text, Meaning(intent, found.slots, found.tags, scenario, action))


def _string(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    name = next((name for name in names if fields.get(name) not in (None, "")), None)
    if name is not None and not isinstance(fields[name], str):
        raise ValueError(f"its {name}, {fields[name]!r:.40}, is not text")
    return name and fields[name]


def _entity(entity: dict[str, Any], fields: dict[str, Any]) -> tuple[str, str]:
    """SLURP's references point at tokens. Its predictions have a filler, which is scored as it is."""
    if "span" in entity:
        return str(entity["type"]), " ".join(fields["tokens"][index]["surface"].lower() for index in entity["span"])
    return str(entity["type"]), str(entity["filler"])


def _listed(slots: Any, tags: Any, text: str | None) -> tuple[Any, Any]:
    tags = tags.split() if isinstance(tags, str) else tags
    if slots is not None:
        return slots.items() if isinstance(slots, dict) else [(slot["type"], slot["value"]) for slot in slots], tags
    if tags is None or text is None:
        return None, tags
    return [(tag, " ".join(text.split()[start:end])) for tag, start, end in runs(tags)], tags
