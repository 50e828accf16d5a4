"""The processes that torchrun starts for one job. They take the inputs in turn, and the first gets all the rows.

They talk through torchrun's key-value store, so none waits for another to take a row, and they need no shared disk.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import torch

from ..errors import OptionError
from .journal import Row

END = None  # follows each process's rows; the first to come up in turn follows the last row of all
MEETING_SECONDS = 300
PIECE = 1 << 20  # the store refuses a value over 8 MiB, which the words of a long recording can reach


class Team:
    """Without torchrun, or if the others have other jobs, a team of one."""

    def __init__(self, job: str) -> None:
        self.rank, self.size = 0, 1
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return
        store, self.rank, self.size = next(torch.distributed.rendezvous("env://"))
        # The store outlives a restart, and a script may run several commands.
        prefix = f"zoo/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self._store = torch.distributed.PrefixStore(f"{prefix}/{store.add(f'{prefix}/runs/{self.rank}', 1)}", store)
        if not self.agrees("job", job, time.monotonic() + MEETING_SECONDS):
            self.rank, self.size = 0, 1
        elif torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    def agrees(self, name: str, value: Any, deadline: float | None = None) -> bool:
        """Whether every process has this value."""
        if self.size == 1:
            return True
        self._put(f"{name}/{self.rank}", value)
        return all(self._get(f"{name}/{rank}", deadline) == value for rank in range(self.size))

    def tell(self, name: str, value: Any) -> Any:
        """Give a value to the other processes, and back."""
        if self.size > 1:
            self._put(name, value)
        return value

    def hear(self, name: str) -> Any:
        return self._get(name)

    def share[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        return islice(items, self.rank, None, self.size)

    def send(self, rows: Iterable[Row]) -> None:
        """Give the first process the rows of this one's share."""
        for key, row in self._numbered(rows):
            self._put(key, row)

    def gather(self, rows: Iterable[Row]) -> Iterator[Row]:
        """For the first process: its own rows and those that the others send, in the order of the inputs."""
        if self.size == 1:
            yield from rows
            return
        turn = 0
        for key, own in self._numbered(rows):
            self._put(key, own)
            while own is END or self._store.check([f"row/{turn}"]):  # it waits only when it has nothing left to do
                if (row := self._get(f"row/{turn}", remove=True)) is END:
                    return
                yield Row(*row)
                turn += 1

    def _numbered(self, rows: Iterable[Row]) -> Iterator[tuple[str, Row | None]]:
        return zip(map("row/{}".format, count(self.rank, self.size)), chain(rows, [END]), strict=False)

    def _put(self, name: str, value: Any) -> None:
        text = json.dumps(value)
        for start in range(0, len(text), PIECE):
            self._store.set(f"{name}/{start}", text[start : start + PIECE])
        self._store.set(name, str(len(text)))

    def _get(self, name: str, deadline: float | None = None, *, remove: bool = False) -> Any:
        while not self._store.check([name]):  # the store's own wait would not hear Ctrl-C
            if deadline is not None and time.monotonic() > deadline:
                raise OptionError("not all of torchrun's processes came; to run alone, unset TORCHELASTIC_RUN_ID")
            time.sleep(0.02)
        keys = [f"{name}/{start}" for start in range(0, int(self._store.get(name)), PIECE)]
        value = json.loads(b"".join(map(self._store.get, keys)))
        for key in (name, *keys) if remove else ():
            self._store.delete_key(key)
        return value
