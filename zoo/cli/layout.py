"""A file for each input, laid out as the inputs are below the folder that they share."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import OptionError, ZooError
from .inputs import Inputs


class Layout:
    def __init__(self, folder: str, inputs: Inputs, suffix: str) -> None:
        if folder == "-" or os.path.isfile(folder):
            raise OptionError(f"{folder}: is not a folder, and one is needed")
        self.folder, self.inputs, self.suffix, self.root = folder, inputs, suffix, ""
        # Numbers in place of names keep a long list small: each name's own, and those of the two paths it could get.
        keys = np.fromiter(self._keys(), np.dtype((np.int64, 3)))
        wanted, uses = np.unique(np.unique(keys, axis=0)[:, 1:], return_counts=True)
        self.contested = set(wanted[uses > 1].tolist())

    def __getitem__(self, source: str) -> Path:
        name = _absolute(source)
        short, full = self._choices(name)
        # a.wav beside a.mp3, and segments of one file, keep their full names.
        unique = hash(short.casefold()) not in self.contested and "#t=" not in name.name
        return Path(self.folder, os.path.relpath(short if unique else full, self.root))

    def paths(self) -> Iterator[Path]:
        return map(self.__getitem__, self._sources())

    def _sources(self) -> Iterator[str]:
        return (item.source for item in self.inputs if not isinstance(item.audio, ZooError))

    def _keys(self) -> Iterator[tuple[int, ...]]:
        for name in map(_absolute, self._sources()):
            self.root = os.path.commonpath([self.root or name.parent, name.parent])
            yield hash(str(name)), *(hash(path.casefold()) for path in self._choices(name))

    def _choices(self, name: Path) -> tuple[str, str]:
        return str(name.with_suffix(self.suffix)), f"{name}{self.suffix}"


def _absolute(source: str) -> Path:
    return Path(os.path.abspath("stdin" if source == "-" else source))
