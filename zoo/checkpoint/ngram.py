"""From an ARPA file to an n-gram model, by way of the cache."""

import os
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..decoding import arpa
from ..decoding.ngram import NGram, Table
from ..errors import CheckpointError, OptionError
from . import cache
from .files import read_safetensors

FILE = "ngram.safetensors"


def load_lm(path: str | os.PathLike[str]) -> NGram:
    """An ARPA file, plain or gzip. It is parsed once, and from then on mapped from the cache."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"a language model is an ARPA file or a zoo.LanguageModel, not {type(path).__name__}")
    if not (file := Path(path).expanduser()).is_file():
        return arpa.read(file)  # a pipe has no version to be found by
    return cache.Store(_read, _write).fetch(f"{file.resolve()}#lm", cache.local_version(file), lambda: arpa.read(file))


def _write(model: NGram, folder: Path) -> None:
    arrays = {"words": np.frombuffer("\n".join(model.words).encode(), np.uint8).copy()}
    for order, table in enumerate(model.tables, 1):
        arrays |= {f"{order}.{name}": array for name, array in table._asdict().items()}
    folder.mkdir(parents=True)
    try:
        save_file({name: torch.from_numpy(array) for name, array in arrays.items()}, folder / FILE)
    except SafetensorError as error:
        raise OSError(error) from error


def _read(folder: Path) -> NGram:
    arrays = {name: tensor.numpy() for name, tensor in read_safetensors(folder / FILE)[0].items()}
    try:
        orders = range(1, len(arrays) // len(Table._fields) + 1)
        tables = [Table(*(arrays[f"{order}.{name}"] for name in Table._fields)) for order in orders]
        return NGram(arrays["words"].tobytes().decode().split("\n"), tables)
    except (KeyError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{folder / FILE}: is damaged") from error
