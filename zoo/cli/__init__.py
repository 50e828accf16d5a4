"""The `zoo` command. It exits with 0, with 1 if any input was bad, and with 2 for a wrong call."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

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
        with _no_collection():
            commands = import_module(f".{_HOMES.get(args.command, 'commands')}", __name__)  # imports torch
        return int(getattr(commands, args.command)(args))

    return exit_status("zoo", command)


def exit_status(program: str, command: Callable[[], int]) -> int:
    """Run a command, with one line on standard error for whatever the user can put right."""
    logging.basicConfig(format=f"{program}: %(message)s")
    try:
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
def _no_collection() -> Iterator[None]:
    """Spare the garbage collector the many objects that imports make. Scanning them is a fifth of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
