"""The `zoo` command. It exits with 0, with 1 if any input was bad, and with 2 for a wrong call."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import FrameType

from ..errors import OptionError, ZooError, reason
from .arguments import parse

_HOMES = {
    "transcribe": "transcripts",
    "align": "transcripts",
    "annotate": "text_commands",
    "generate": "text_commands",
    "understand": "text_commands",
    "translate": "translations",
    "evaluate": "evaluate",
    "tune": "tune",
    "demo": "demo",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)

    def command() -> int:
        if args.command == "list":
            from .listing import list_models

            return list_models(args)
        with heeding_ctrl_c(at_once=False), _no_collection():
            commands = import_module(f".{_HOMES.get(args.command, 'commands')}", __name__)  # imports torch
        return int(getattr(commands, args.command)(args))

    return exit_status("zoo", command)


def exit_status(program: str, command: Callable[[], int]) -> int:
    """Run a command, with one line on standard error for whatever the user can put right."""
    logging.basicConfig(format=f"{program}: %(message)s")
    try:
        with heeding_ctrl_c():
            return command()
    except ZooError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"{program}: {error.filename or 'cannot write the output'}: {reason(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


@contextmanager
def heeding_ctrl_c(*, at_once: bool = True) -> Iterator[None]:
    """After Ctrl-C a block ends with `KeyboardInterrupt`, even if a library swallows it or raises another error.

    Torch's import must not be stopped `at_once`, as its C++ may abort.
    """
    usual, pressed = signal.getsignal(signal.SIGINT), threading.Event()
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        pressed.set()
        if at_once:
            usual(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if pressed.is_set():
            raise KeyboardInterrupt


@contextmanager
def _no_collection() -> Iterator[None]:
    """Spare the garbage collector the many objects that imports make. Scanning them is a fifth of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
