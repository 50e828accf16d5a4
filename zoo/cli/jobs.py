"""A command over many inputs: its rows are written as they come, it goes on after a stop, and torchrun shares it."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol

from .. import __version__
from ..checkpoint.cache import digest, local_version
from .journal import SUFFIX, Journal, Row
from .output import check_free, is_stream, writer
from .team import Team


class HasSource(Protocol):
    @property
    def source(self) -> str: ...


type Work[Item] = Callable[[Iterator[Item]], Iterator[Row]]
"""Loads a model, and gives a row for each input."""
Claim = Callable[[Path], None]
"""Is called before a file is written, so that the job knows it for its own after a stop."""

INCIDENTAL = ("overwrite", "device", "batch_size")  # options that a rerun may change, as after running out of memory


class Job[Item: HasSource]:
    """Its methods run it, and say whether any input failed."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        options = {name: value for name, value in sorted(vars(args).items()) if name not in INCIDENTAL}
        self.team = Team(digest([options]))
        self.name = digest([__version__, options | {"output": None}, *_local_versions(args)])

    def to_file(self, items: Iterable[Item], work: Work[Item]) -> bool:
        """The rows go where -o says."""
        output = self.args.output
        journal = None if is_stream(output) else Journal(Path(output + SUFFIX), self.name, Path(output))

        def check() -> None:
            check_free(output, self.args.overwrite or bool(journal and journal.done))

        return self._run(items, work, journal, check, output)

    def to_folder(
        self,
        items: Iterable[Item],
        work: Callable[[Claim, Iterator[Item]], Iterator[Row]],
        paths: Callable[[], Iterable[Path]],
    ) -> bool:
        """The work claims and writes these files in the folder that -o names, and the rows go to standard output."""
        # Other jobs may be writing other files in the same folder.
        journal = Journal(Path(self.args.output, digest(paths()) + SUFFIX), self.name, None)
        overwrite, everything = self.args.overwrite, digest([self.name])

        def claim(path: Path) -> None:
            journal.claim(everything if overwrite else digest([self.name, path]))

        def check() -> None:
            claimed = journal.claimed()
            for path in paths():
                check_free(path, overwrite or everything in claimed or digest([self.name, path]) in claimed)

        return self._run(items, partial(work, claim), journal, check, None)

    def _run(
        self,
        items: Iterable[Item],
        work: Work[Item],
        journal: Journal | None,
        check: Callable[[], None],
        output: str | None,
    ) -> bool:
        remaining, team = iter(items), self.team
        if team.rank:
            team.send(work(team.share(islice(remaining, team.hear("done"), None))))
            return False  # at the first other status, torchrun would stop the process that writes

        with ExitStack() as stack:
            done, failed = 0, False
            if journal is not None:
                stack.enter_context(journal)
                if not self.args.overwrite:
                    journal.resume(item.source for item in remaining)
                done, failed = journal.done, journal.failed
            check()
            if done:
                logging.getLogger(__name__).warning("%s: going on after %d inputs", self.args.output, done)
            team.tell("done", done)

            write = stack.enter_context(writer(output)) if is_stream(output) else None
            for row in team.gather(work(team.share(remaining))):
                failed |= row.failed
                if write is not None:
                    write(row.text)
                if journal is not None:
                    journal.add(row)
            if journal is not None:
                journal.finish()
        return failed


def _local_versions(args: Namespace) -> Iterator[str]:
    """A model may be trained anew in the same folder, and its rows must not follow those of the old one."""
    for option in ("model", "asr", "nlu", "langid", "lm"):
        given = getattr(args, option, None) or []
        for name in [given] if isinstance(given, str) else given:
            paths = (os.path.expanduser(path) for path in (name, name.partition("=")[2]))
            yield from (local_version(Path(path)) for path in paths if os.path.isdir(path) or os.path.isfile(path))
