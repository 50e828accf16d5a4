"""Where results go. No file that holds something is replaced without --overwrite."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from .arguments import WrongCall


def chosen_format(given: str | None, output: str | None, formats: Sequence[str]) -> str:
    suffix = Path(output or "").suffix.lower().lstrip(".")
    return given or (suffix if suffix in formats else "text")


def json_line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False)


def check_free(path: str | Path | None, overwrite: bool, inputs: Sequence[str | None] = ()) -> None:
    if path is None or not os.path.isfile(path):
        return
    if any(name and os.path.exists(name) and os.path.samefile(name, path) for name in inputs):
        raise WrongCall(f"{path}: is an input, so it cannot be the output")
    if os.path.getsize(path) and not overwrite:
        raise WrongCall(f"{path}: already exists; pass --overwrite to replace it")


@contextmanager
def opened(path: str | None) -> Iterator[TextIO]:
    """A file or standard output, in UTF-8. Bytes of a file name that are not UTF-8 come out as escapes."""
    if path in (None, "-"):
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
        yield sys.stdout
        return
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", buffering=1, encoding="utf-8", errors="backslashreplace") as file:
        yield file


def paths_in(folder: str, sources: Sequence[str], suffix: str) -> dict[str, Path]:
    """A path for each source, laid out as the sources are below the folder that they share."""
    names = {source: Path(os.path.abspath("stdin" if source == "-" else source)) for source in sources}
    root = os.path.commonpath([name.parent for name in names.values()] or [Path()])
    short = {name: name.with_suffix(suffix) for name in names.values() if name.name}
    # a.wav beside a.mp3, and segments of one file, keep their full names.
    uses = Counter(str(path).casefold() for path in short.values())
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
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
