"""From the names that a user gives to the recordings that they stand for."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..audio import Audio, name_of
from ..errors import AudioError, ZooError, reason
from ..text import manifest

# What to pick from a folder: not hidden files, such as the ._name.wav that macOS adds.
# A file named directly is read whatever its extension.
MEDIA_NAME = re.compile(
    r"[^.].*\.(3g[ap]|aac|ac3|aif[cf]?|amr|ape|au|avi|awb|caf|flac|flv|g722|gsm|m4[abv]|mk[av]|mov|mp[234]|mpe?g|mpga"
    r"|og[agv]|(m2?)?ts|opus|sph|spx|w64|wave?|web[am]|wm[av]|wv)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Input:
    source: str
    audio: Audio | ZooError
    """The recording, or why there is none."""
    text: str | None = None
    """What a manifest says is said in it."""


def is_collection(name: str) -> bool:
    return name != "-" and (os.path.isdir(name) or name.lower().endswith(manifest.SUFFIXES))


def expand(names: Iterable[str]) -> Iterator[Input]:
    """A file is itself, a folder its media at any depth, a manifest its rows, and `-` standard input."""
    for name in names:
        if name == "-":
            yield Input(name, sys.stdin.buffer if sys.stdin else AudioError("-: standard input is closed"))
        elif not is_collection(name):
            yield Input(name, name)
        elif os.path.isdir(name):
            found = _walk(name)
            yield next(found, Input(name, AudioError(f"{name}: the folder holds no audio or video files")))
            yield from found
        else:
            for row in manifest.read(name):
                yield Input(name, row) if isinstance(row, ZooError) else Input(name_of(row.audio), row.audio, row.text)


def _walk(root: str) -> Iterator[Input]:
    errors, seen = list[OSError](), set()
    for folder, folders, files in os.walk(root, onerror=errors.append, followlinks=True):
        if os.path.realpath(folder) in seen:  # a link back to where we have been
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        media = (os.path.join(folder, name) for name in sorted(filter(MEDIA_NAME.fullmatch, files)))
        yield from (Input(path, path) for path in media if not Path(path).is_fifo())  # a pipe could block for ever
    yield from (Input(error.filename, AudioError(f"{error.filename}: {reason(error)}")) for error in errors)
