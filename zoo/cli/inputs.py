"""A command's recordings, kept on disk, so that any number of them can be counted and gone through again."""

import pickle
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import batched

from ..tasks.inputs import Input

PAGE = 256


class Inputs:
    def __init__(self, inputs: Iterable[Input]) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts, self._count = list[int](), 0
        for page in batched(inputs, PAGE):
            self._starts.append(self._file.tell())
            self._count += len(page)
            # An open file cannot be pickled, so standard input is put back on the way out.
            pickle.dump(
                [(item.source, None if _is_piped(item) else item.audio, item.text) for item in page], self._file
            )

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Input]:
        for start in self._starts:
            self._file.seek(start)
            for source, audio, text in pickle.load(self._file):
                yield Input(source, sys.stdin.buffer if audio is None else audio, text)


def _is_piped(item: Input) -> bool:
    return hasattr(item.audio, "read")
