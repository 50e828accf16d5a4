"""Intent and slot labels, as the rows of MASSIVE, SLURP and our own output have them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .. import semantics
from ..errors import ManifestError, reason
from ..tagging import OUTSIDE, runs
from . import manifest
from .meaning_metrics import Meaning

# In order of preference.
TEXT_FIELDS = ("utt", *manifest.TEXT_FIELDS)
INTENT_FIELDS = ("intent_str", "intent")
BRACKET_FIELDS = ("annot_utt", "sentence_annotation", "annotation")
COLUMNS = (*INTENT_FIELDS, "scenario", "pred_intent")  # a table's header has one of these

# Looking ahead for the ] spares a bracket that never closes a scan from each of its colons.
_BRACKET_OR_WORDS = re.compile(r"\[(?=[^\[\]]*\])\s*([^\s\[\]]+?)\s*:([^\[\]]*)\]|([^\[\]]+)|(\S)")


@dataclass(frozen=True)
class Example:
    record: manifest.Record
    text: str | None
    meaning: Meaning


def read(path: str, *, predicted: bool = False) -> Iterator[Example]:
    for record in manifest.strictly(manifest.records(path, COLUMNS)):
        yield example(record, predicted=predicted)


def example(record: manifest.Record, *, predicted: bool = False) -> Example:
    try:
        return Example(record, *_labels(_prediction(record.fields) if predicted else record.fields))
    except ValueError as error:
        raise ManifestError(f"{record.where}: {reason(error)}") from error
    except (AttributeError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ManifestError(f"{record.where}: its slots, entities or tags are malformed") from error


def brackets(annotated: str) -> tuple[list[str], list[str], list[tuple[str, str]]]:
    """`wake me at [time : five am]` -> its words, their tags, and its slots."""
    words, tags, slots = list[str](), list[str](), []
    for kind, value, outside, stray in _BRACKET_OR_WORDS.findall(annotated):
        if stray:
            raise ValueError(f"has a {stray} that is not part of a [type : value]")
        words += (own := (value or outside).split())
        tags += [kind or OUTSIDE] * len(own)
        slots += [(kind, value)] if kind else []
    return words, tags, slots


def meaning(intent: str | None, slots: Any, tags: Any = None, text: str | None = None) -> Meaning:
    """With values in lower case and single spaces, as SLURP's references are."""
    values = None if slots is None else tuple((str(kind), _plain(value)) for kind, value in slots)
    if tags is None:
        return Meaning(intent, values)
    return Meaning(intent, values, tuple(map(str, tags)), None if text is None else _plain(text))


def _plain(text: object) -> str:
    return " ".join(str(text).lower().split())


def _prediction(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the reference's labels, which scripts often carry over into their output."""
    texts = {name: fields[name] for name in TEXT_FIELDS if name in fields}
    if fields.get("error"):
        return texts
    if own := {name.removeprefix("pred_"): value for name, value in fields.items() if name.startswith("pred_")}:
        return own if "text" in own else own | texts
    if "intent" in fields and fields.keys() & {"slots", "tags"}:
        in_step = fields["intent"] == f"{fields.get('scenario')}_{fields.get('action')}"
        parts = ("scenario", "action") if in_step else ()
        return {name: fields.get(name) for name in ("intent", "slots", "tags", *parts)} | texts
    return fields


def _labels(fields: dict[str, Any]) -> tuple[str | None, Meaning]:
    text, annotated = _string(fields, TEXT_FIELDS), _string(fields, BRACKET_FIELDS)
    if text and text.startswith("{'scenario'") and not fields.keys() & {"intent", "scenario"}:  # NeMo's SLU manifests
        *labels, slots = semantics.parse(text)
        if labels == [semantics.UNKNOWN] * 2:
            raise ValueError("its text does not parse as a scenario, an action and entities")
        return None, replace(meaning(semantics.intent(*labels), slots), scenario=labels[0], action=labels[1])
    scenario, action = _string(fields, ("scenario_str", "scenario")), _string(fields, ("action",))
    # SLURP's own `intent` is sometimes out of step with these two, which its scorer uses.
    intent = semantics.intent(scenario, action) if scenario and action else _string(fields, INTENT_FIELDS)

    if "entities" in fields:
        found = Meaning(intent, tuple(_entity(entity, fields) for entity in _decoded(fields["entities"]) or ()))
    elif annotated:
        words, tags, slots = brackets(annotated)
        text = text or _BRACKET_OR_WORDS.sub(lambda match: match[2].strip() if match[1] else match[0], annotated)
        # A bracket may end inside a word, and then its tags are not those of the text's words.
        found = meaning(intent, slots, tags if _plain(text) == " ".join(words).lower() else None, text)
    else:
        slots, tags = _listed(_decoded(fields.get("slots")), _decoded(fields.get("tags")), text)
        blank = any(fields.get(name) == "" for name in (*BRACKET_FIELDS, "slots", "tags"))
        found = meaning(intent, () if slots is None and blank else slots, tags, text)
    return text, replace(found, scenario=scenario, action=action) if scenario or action else found


def _string(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    for name in names:
        if (value := fields.get(name)) not in (None, ""):
            if not isinstance(value, str):
                raise ValueError(f"its {name}, {value!r:.40}, is not text")
            return value
    return None


def _decoded(cell: Any) -> Any:
    """A table's cell holds a list as JSON, or as words."""
    if not isinstance(cell, str):
        return cell
    return json.loads(cell) if cell.startswith(("[", "{")) else cell.split() or None


def _entity(entity: dict[str, Any], fields: dict[str, Any]) -> tuple[str, str]:
    """SLURP's references point at tokens. Its predictions have a filler, which is scored as it is."""
    if "span" in entity:
        return str(entity["type"]), " ".join(
            fields["tokens"][int(place)]["surface"].lower() for place in entity["span"]
        )
    return str(entity["type"]), str(entity["filler"])


def _listed(slots: Any, tags: Any, text: str | None) -> tuple[Any, Any]:
    if tags and all(re.match("O$|[BI]-", tag) for tag in tags):
        tags = [OUTSIDE if tag == "O" else tag[2:] for tag in tags]
    if slots is not None:
        return slots.items() if isinstance(slots, dict) else [(slot["type"], slot["value"]) for slot in slots], tags
    if tags is None or text is None:
        return None, tags
    words = text.split()
    return [(tag, " ".join(words[start:end])) for tag, start, end in runs(tags)], tags
