"""Where results go. No file that holds something is replaced without --overwrite."""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from ..checkpoint.files import replacing
from ..errors import OptionError


def chosen_format(given: str | None, output: str | None, formats: Sequence[str]) -> str:
    suffix = Path(output or "").suffix.lower().lstrip(".")
    suffix = "jsonl" if suffix == "json" else suffix
    return given or (suffix if suffix in formats else "text")


def is_folder(path: str | None) -> bool:
    return path is not None and (os.path.isdir(path) or path.endswith(("/", os.sep)))


def is_stream(path: str | None) -> bool:
    """Whether what is written there cannot be read back, as with standard output or a pipe."""
    if path is None or path == "-" or path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def holds_something(path: Path | None) -> bool:
    return path is not None and path.is_file() and path.stat().st_size > 0


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def json_line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


def one_line(text: str) -> str:
    return re.sub(r"[\t\r\n]", " ", text)


def check_free(path: str | Path | None, overwrite: bool, inputs: Iterable[str | None] = ()) -> None:
    if path is not None and is_folder(str(path)):
        raise OptionError(f"{path}: is a folder, and a file is needed")
    if path is None or not os.path.isfile(path):
        return
    names = ("/dev/stdin" if name == "-" else name.partition("#t=")[0] for name in inputs if name)
    if any(os.path.exists(name) and os.path.samefile(name, path) for name in names):
        raise OptionError(f"{path}: is an input, so it cannot be the output")
    if holds_something(Path(path)) and not overwrite:
        raise OptionError(f"{path}: already exists; pass --overwrite to replace it")


@contextmanager
def writer(path: str | None) -> Iterator[Callable[[str], None]]:
    """Write UTF-8 to a file or standard output, as results come. Stray bytes in file names come out as escapes.

    No file is touched before the first result, and an old one is replaced only at the end.
    """

    @functools.cache
    def opened() -> TextIO:
        if path is None or path == "-":
            if hasattr(sys.stdout, "reconfigure"):
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
            return sys.stdout
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if holds_something(target):
            target = stack.enter_context(replacing(target.resolve()))
        return stack.enter_context(target.open("w", buffering=1, encoding="utf-8", errors="backslashreplace"))

    with ExitStack() as stack:
        yield lambda text: tqdm.write(text, opened(), end="")
