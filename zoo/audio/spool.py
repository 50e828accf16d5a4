"""A recording that is decoded once and can then be read again and again, even if it came through a pipe."""

import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

IN_MEMORY_BYTES, BLOCK_BYTES = 8 << 20, 1 << 18  # beyond the first, two minutes of speech, it goes to a temporary file


class Spool:
    def __init__(self, name: str, blocks: Iterable[NDArray[np.float32]], rate: int) -> None:
        self.name, self.rate = name, rate
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        for block in blocks:
            self._file.write(block.tobytes())
        self.seconds = self._file.tell() / 4 / rate

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        self._file.seek(0)
        while data := self._file.read(BLOCK_BYTES):
            yield np.frombuffer(data, np.float32)

    def __del__(self) -> None:
        self._file.close()
