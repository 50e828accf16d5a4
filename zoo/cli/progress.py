"""A progress bar in seconds of audio, shown on a terminal only."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from tqdm import tqdm

from ..audio import stated_seconds
from ..errors import ZooError
from ..tasks.inputs import Input

MEASURED = 200  # for more recordings than this, the total is estimated from an even spread of them

tqdm.set_lock(threading.RLock())  # its own is a semaphore, for which Python starts a process that warns after a kill


def is_hidden() -> bool | None:
    """tqdm's `disable`, where None leaves it to the terminal. Under torchrun, the first process shows its share."""
    return os.environ.get("LOCAL_RANK", "0") != "0" or None


@contextmanager
def progress_bar(inputs: Iterable[Input], count: int) -> Iterator[Callable[[float], None]]:
    layout = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
    with tqdm(total=1, bar_format=layout, disable=is_hidden(), delay=1, leave=False) as bar, ExitStack() as stack:
        if not bar.disable and count:
            from tqdm.contrib.logging import logging_redirect_tqdm

            stack.enter_context(logging_redirect_tqdm())  # warnings get a line of their own
            measured = [item.audio for item in islice(inputs, 0, None, 1 + count // MEASURED)]
            seconds = sum(stated_seconds(audio) or 0 for audio in measured if not isinstance(audio, ZooError))
            bar.total = seconds * count / len(measured)

        def advance(seconds: float) -> None:
            bar.total = max(bar.total or 0, bar.n + seconds, 1)
            bar.update(seconds)

        yield advance
