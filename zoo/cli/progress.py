"""A progress bar in seconds of audio, shown on a terminal only."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from ..audio import Audio, stated_seconds

MEASURED = 200  # for more recordings than this, the total is estimated from an even spread of them


@contextmanager
def progress_bar(recordings: Sequence[Audio]) -> Iterator[Callable[[float], None]]:
    layout = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
    with tqdm(total=1, bar_format=layout, disable=None, delay=1, leave=False) as bar, ExitStack() as stack:
        if not bar.disable and recordings:
            from tqdm.contrib.logging import logging_redirect_tqdm

            stack.enter_context(logging_redirect_tqdm())  # warnings get a line of their own
            measured = recordings[:: 1 + len(recordings) // MEASURED]
            bar.total = sum(stated_seconds(audio) or 0 for audio in measured) * len(recordings) / len(measured)

        def advance(seconds: float) -> None:
            bar.total = max(bar.total or 0, bar.n + seconds, 1)
            bar.update(seconds)

        yield advance
