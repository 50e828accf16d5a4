"""The rows of whatever holds a data set: a manifest, Parquet files, a folder for each label, a recording, or text."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo.errors import ManifestError, OptionError, ZooError, reason
from zoo.tasks import inputs
from zoo.text import manifest
from zoo.text.manifest import Record, Unreadable

DEV_NAMES = ("dev", "devel", "development", "val", "valid", "validation")
_PARTITION = re.compile(rf"(train(ing)?|test|{'|'.join(DEV_NAMES)})(?![a-z])", re.IGNORECASE)


def records(path: str, columns: Sequence[str]) -> Iterator[Record | ZooError]:
    """Each row, or what is wrong with it. A table has one of the `columns`."""
    if not os.path.exists(path):
        raise Unreadable(f"{path}: No such file or directory")
    if path.lower().endswith(".parquet"):
        yield from _parquet(Path(path), columns)
    elif path.lower().endswith(manifest.SUFFIXES):
        yield from manifest.records(path, columns)
    elif path.lower().endswith(".txt") and "text" in columns:
        yield from _lines(Path(path))
    elif os.path.isdir(path) and (shards := sorted(Path(path).rglob("[!.]*.parquet"))):
        for shard in shards:
            yield from _parquet(shard, columns)
    elif os.path.isdir(path) or inputs.MEDIA_NAME.fullmatch(os.path.basename(path)):
        for found in inputs.expand([path]):
            yield found.audio if isinstance(found.audio, ZooError) else _labelled_by_folder(found.source, path)
    else:
        raise Unreadable(f"{path}: is not a folder, a recording, or a .jsonl, .json, .csv, .tsv or .parquet file")


def _lines(path: Path) -> Iterator[Record]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            numbered = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
            yield from (Record(f"{path}, line {number}", path.parent, {"text": line}) for number, line in numbered)
    except (OSError, UnicodeDecodeError) as error:
        raise Unreadable(f"{path}: {reason(error) if isinstance(error, OSError) else 'not UTF-8 text'}") from error


def _labelled_by_folder(file: str, root: str) -> Record:
    """ROOT/label/..., or ROOT/partition/label/..."""
    *folders, _ = os.path.relpath(file, root).split(os.sep)
    partition = folders.pop(0) if len(folders) > 1 and _PARTITION.fullmatch(folders[0]) else None
    label = folders[0] if folders else None
    return Record(file, Path(), {"source": file, "partition": partition, "label": label, "intent": label})


def _parquet(path: Path, columns: Sequence[str]) -> Iterator[Record | ManifestError]:
    """As Hugging Face's `datasets` writes it: a class as its number, and a recording as its file's bytes or path."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise OptionError(f"{path}: reading Parquet needs pyarrow; install speech-zoo's extra `train`") from error

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {})
            classes = {name: kind["names"] for name, kind in features.items() if "names" in kind}
            wanted = [name for name in file.schema_arrow.names if name != "audio" or "audio" in columns]
            named = _PARTITION.match(path.name) or _PARTITION.fullmatch(path.parent.name)
            given = {"split": named and named[1]}  # train-00000-of-00009.parquet, or train/0000.parquet
            rows = (given | row for batch in file.iter_batches(64, columns=wanted) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield Record(f"{path}, row {number}", path.parent, manifest.fields_of(_plain(row, classes)))
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise Unreadable(f"{path}: not Parquet, or damaged: {reason(error)}") from error


def _plain(row: dict[str, Any], classes: dict[str, list[str]]) -> dict[str, Any]:
    for name, names in classes.items():
        if isinstance(number := row.get(name), int):
            row[name] = names[number] if 0 <= number < len(names) else None
    if isinstance(audio := row.get("audio"), dict):
        row["audio"] = audio.get("bytes") or audio.get("path")
    return row
