"""The models that we know by name, with their licences and how far each is verified."""

import json
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class Entry:
    name: str
    source: str
    task: str
    languages: list[str]
    licence: str
    verified: str


def entries() -> list[Entry]:
    try:
        folder = resources.files("zoo_checkpoints")
    except ModuleNotFoundError:  # a copy of this package in another project has no catalog
        return []
    return [Entry(**entry) for entry in json.loads((folder / "catalog.json").read_bytes())]
