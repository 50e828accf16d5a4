"""Converted checkpoints and language models, kept so that each version of a source is converted once.

<cache>/<source>/<version>/    a conversion, which appears whole, by a rename
<cache>/<source>.lock          held while converting; the system frees it if the holder dies
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..errors import CheckpointError, reason
from . import format, int8

# Raise this when a converter's output, or the rounding to int8, changes, so that older conversions are made again.
CONVERTERS_VERSION = 1


def root() -> Path:
    if folder := os.environ.get("ZOO_CACHE"):
        return Path(folder).expanduser()
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE) / "speech-zoo"


def digest(values: Iterable[object]) -> str:
    found = hashlib.sha256()
    for value in values:
        found.update(ascii(value).encode())
    return found.hexdigest()[:16]


def local_version(source: Path) -> str:
    """Changes whenever a file does. The change time catches copies that keep the modification time."""
    suffixes = (".json", ".safetensors", ".bin", ".model", ".nemo")
    files = [source] if source.is_file() else [p for p in source.iterdir() if p.suffix in suffixes and p.exists()]
    stats = {path.name: path.stat() for path in files}
    return digest([sorted((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items())])


@dataclass(frozen=True)
class Store[Item]:
    """How one kind of thing is kept in a folder."""

    read: Callable[[Path], Item]
    write: Callable[[Item, Path], object]

    def fetch(self, source: str, version: str, convert: Callable[[], Item]) -> Item:
        return self.find(source, version) or self.add(source, version, convert)

    def find(self, source: str, version: str | None) -> Item | None:
        """The conversion of this version of the source, or of any if None. A damaged one counts as absent."""
        for entry in _shelf(source).glob(_entry_name(version or "*")):
            with suppress(CheckpointError):
                return self.read(entry)
        return None

    def add(self, source: str, version: str, convert: Callable[[], Item]) -> Item:
        """Convert this version of the source, in place of any other, unless another process just did."""
        from filelock import FileLock

        shelf = _shelf(source)
        entry, staging = shelf / _entry_name(version), shelf / "converting"
        try:
            shelf.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{shelf}.lock"):
                if self.find(source, version) is None:
                    item = convert()
                    shutil.rmtree(shelf, ignore_errors=True)  # older versions, and what a killed process left
                    self.write(item, staging)
                    staging.rename(entry)
                return self.read(entry)
        except OSError as error:
            raise CheckpointError(f"{shelf.parent}: cannot use this cache ({reason(error)}); set ZOO_CACHE") from error


MODELS = Store(partial(format.read, mapped=True), format.write)
INT8_MODELS = Store(int8.read, int8.write)


def _shelf(source: str) -> Path:
    label = re.sub(r"[^\w.-]", "-", Path(source).name)[:60]
    return root() / f"{label}-{digest([source])}"


def _entry_name(version: str) -> str:
    return f"v{CONVERTERS_VERSION}-{version}"
