"""Intent and slots as one string, in the form that NeMo's SLU models write: Python's `str` of a dictionary.

{'scenario': 'alarm', 'action': 'set', 'entities': [{'type': 'time', 'filler': 'five am'}]}
"""

import json
import re
from collections.abc import Iterable
from typing import Any

UNKNOWN = "none"  # NeMo's value for what does not parse
# A string that never closes matches too, or each quote in it would start another scan to the end.
_STRING = re.compile(r"""'([^'\\]*(?:\\.[^'\\]*)*)'?|"([^"\\]*(?:\\.[^"\\]*)*)"?""")
_ESCAPE = re.compile(r"""\\(['"\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})""")


def flatten(scenario: str, action: str, slots: Iterable[tuple[str, str]], words: str | None = None) -> str:
    """After `words`, each filler starts with a space, so that it repeats their tokens."""
    before, space = ("", "") if words is None else (f" {words} ", " ")
    entities = [{"type": kind, "filler": space + value} for kind, value in slots]
    return before + str({"scenario": scenario, "action": action, "entities": entities})


def intent(scenario: str, action: str) -> str:
    return f"{scenario}_{action}" if action else scenario


def parse(text: str) -> tuple[str, str, list[tuple[str, str]]]:
    """The scenario, the action, and each slot's type and value. Some models write | for every comma."""

    def as_json(string: re.Match[str]) -> str:
        return json.dumps(
            _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), string[1] or string[2] or "")
        )

    try:
        content = json.loads(_STRING.sub(as_json, text.replace("|", ",")))
    except (ValueError, RecursionError):
        content = None
    entities = content.get("entities") if isinstance(content, dict) else None
    listed = [entity for entity in entities if isinstance(entity, dict)] if isinstance(entities, list) else []
    slots = [(_field(entity, "type"), _field(entity, "filler")) for entity in listed]
    return _field(content, "scenario"), _field(content, "action"), slots


def _field(content: Any, name: str) -> str:
    value = content.get(name) if isinstance(content, dict) else None
    return value if isinstance(value, str) else UNKNOWN
