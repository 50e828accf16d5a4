"""From a catalog name, Hub id or folder to a model, and from a model to a folder."""

import logging
import os
from pathlib import Path

import torch
from torch import nn

from .. import catalog
from ..errors import CheckpointError
from ..runtime import place
from . import cache, format, from_transformers, hub

__all__ = ["DEFAULT_MODEL", "convert", "load", "save"]

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    precision: str = "float32",
    into: nn.Module | None = None,
) -> nn.Module:
    """An ordinary module, in evaluation mode. A foreign checkpoint is converted on first use.

    `into` receives the weights, for a checkpoint saved from a model with modules of your own.
    """
    source = _locate(model)
    ours = isinstance(source, Path) and format.is_ours(source)
    if into is not None:
        if not ours:
            raise CheckpointError(f"{model}: into= needs a folder that zoo.save or zoo convert wrote")
        format.read_into(loaded := into, Path(source))
    elif isinstance(source, str):
        loaded = _from_hub(source)
    elif ours:
        loaded = format.read(source)
    else:
        name, version = str(source.resolve()), cache.folder_version(source)
        loaded = cache.find(name, version) or cache.add(name, version, lambda: from_transformers.convert(source))
    return place(loaded, device, precision).eval()


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a model, as it is now, in our format. A checkpoint of ours in that folder is replaced."""
    format.write(model, Path(folder).expanduser())


def convert(model: str | os.PathLike[str], folder: str | os.PathLike[str]) -> None:
    """Write a foreign checkpoint, as its source has it now, in our format. Nothing is overwritten."""
    if Path(folder, format.CONFIG).expanduser().exists():
        raise CheckpointError(f"{folder}: already holds a checkpoint; choose another folder")
    source = _locate(model)
    save(_read(hub.download(source) if isinstance(source, str) else source), folder)


def _from_hub(name: str) -> nn.Module:
    # The Hub is asked only when nothing is converted yet, or its client has fetched another commit since.
    if converted := cache.find(name, hub.downloaded_version(name)):
        return converted
    try:
        folder = hub.download(name)
        return cache.add(name, hub.version(folder), lambda: _read(folder))
    except CheckpointError as error:
        if not (earlier := cache.find(name, None)):
            raise
        logging.getLogger(__name__).warning("%s; using the version that was converted earlier", error)
        return earlier


def _read(folder: Path) -> nn.Module:
    return format.read(folder) if format.is_ours(folder) else from_transformers.convert(folder)


def _locate(model: str | os.PathLike[str]) -> Path | str:
    """A local folder, or else a Hub id."""
    name, folder = os.fspath(model), Path(os.path.expanduser(model))
    if os.path.isfile(folder / format.CONFIG):
        return folder
    if isinstance(model, str):
        source = next((entry.source for entry in catalog.entries() if entry.name == name), name)
        if hub.is_hub_id(source) and (source != name or not os.path.exists(folder)):
            return source
    if os.path.isdir(folder):
        raise CheckpointError(f"{name}: has no {format.CONFIG}, so it is not a checkpoint")
    if os.path.exists(folder):
        raise CheckpointError(f"{name}: is a file; give the checkpoint's folder")
    raise CheckpointError(f"{name}: not a folder, a Hub id (owner/name) or a name from `zoo list`")
