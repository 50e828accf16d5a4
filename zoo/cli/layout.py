"""A file for each input, laid out as the inputs are below the folder that they share."""

import os
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import numpy as np

from ..errors import OptionError, ZooError
from .inputs import Inputs


class Layout:
    def __init__(self, folder: str, inputs: Inputs, suffix: str) -> None:
        if folder == "-" or os.path.isfile(folder):
            raise OptionError(f"{folder}: is not a folder, and one is needed")
        self.folder, self.inputs, self.suffix = folder, inputs, suffix
        folders = (str(_absolute(source).parent) for source in self._sources())
        self.root = reduce(lambda root, other: os.path.commonpath([root or other, other]), folders, "")
        # Numbers in place of names keep a long list small: each name's own, and those of the two paths it could get.
        different = np.unique(np.fromiter(self._keys(), np.dtype((np.int64, 3))), axis=0)
        wanted, uses = np.unique(different[:, 1:], return_counts=True)
        self.contested = set(wanted[uses > 1].tolist())  # the paths that two different inputs could get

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
            yield hash(str(name)), *(hash(path.casefold()) for path in self._choices(name))

    def _choices(self, name: Path) -> tuple[str, str]:
        return str(name.with_suffix(self.suffix)), f"{name}{self.suffix}"


def _absolute(source: str) -> Path:
    return Path(os.path.abspath("stdin" if source == "-" else source))
