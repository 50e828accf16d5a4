"""Where results go. No file that holds something is replaced without --overwrite."""

import functools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from ..errors import OptionError


def chosen_format(given: str | None, output: str | None, formats: Sequence[str]) -> str:
    suffix = Path(output or "").suffix.lower().lstrip(".")
    suffix = "jsonl" if suffix == "json" else suffix
    return given or (suffix if suffix in formats else "text")


def is_folder(path: str | None) -> bool:
    return path is not None and (os.path.isdir(path) or path.endswith(("/", os.sep)))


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
    if os.path.getsize(path) and not overwrite:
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
        if target.is_file() and target.stat().st_size:
            target = stack.enter_context(replacing(target.resolve()))
        return stack.enter_context(target.open("w", buffering=1, encoding="utf-8", errors="backslashreplace"))

    with ExitStack() as stack:
        yield lambda text: tqdm.write(text, opened(), end="")


def paths_in(folder: str, sources: Sequence[str], suffix: str) -> dict[str, Path]:
    """A path for each source, laid out as the sources are below the folder that they share."""
    names = {source: Path(os.path.abspath("stdin" if source == "-" else source)) for source in sources}
    root = os.path.commonpath([name.parent for name in names.values()] or [Path()])
    short = {name: name.with_suffix(suffix) for name in names.values() if name.name}
    # a.wav beside a.mp3, and segments of one file, keep their full names.
    uses = Counter(str(path).casefold() for name in short for path in (short[name], f"{name}{suffix}"))
    paths = {}
    for source, name in names.items():
        unique = uses[str(short[name]).casefold()] == 1 and "#t=" not in name.name
        paths[source] = Path(folder, (short[name] if unique else Path(f"{name}{suffix}")).relative_to(root))
    return paths


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which then takes the place of `path`: the file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
