"""The models that we know by name, with their licences and how far each is verified."""

import json
from dataclasses import dataclass
from importlib import resources
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    name: str
    source: str
    task: str
    languages: list[str]
    licence: str
    verified: str


def entries() -> list[Entry]:
    folder = _folder()
    return [] if folder is None else [Entry(**entry) for entry in json.loads((folder / "catalog.json").read_bytes())]


def shipped(name: str) -> Path | None:
    """The folder of a model that comes with the package."""
    folder = _folder()
    listed = any(entry.name == name for entry in entries())
    return folder / name if folder is not None and listed and (folder / name).is_dir() else None


def _folder() -> Path | None:
    try:
        return Path(str(resources.files("zoo_checkpoints")))
    except ModuleNotFoundError:  # a copy of this package in another project has no catalog
        return None
