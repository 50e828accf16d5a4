"""From a catalog name, Hub id, folder or .nemo file to a model, and from a model to a folder."""

import logging
import os
import tempfile
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import nn

from .. import catalog, runtime
from ..errors import CheckpointError
from . import cache, format, from_nemo, from_transformers, hub, web

__all__ = ["DEFAULT_MODEL", "convert", "load", "save"]

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"

_bases: ContextVar[tuple[str, ...]] = ContextVar("bases", default=())  # that are being loaded for adapters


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
    source, target = _locate(model), runtime.checked_place(device, precision)
    if into is not None:
        if not (isinstance(source, Path) and format.is_ours(source)):
            raise CheckpointError(f"{model}: into= needs a folder that zoo.save or zoo convert wrote")
        format.read_into(into, source, _base)
    elif precision == "int8":
        return _in_int8(source).eval()
    return runtime.place((_in_floats(source) if into is None else into).eval(), target, precision)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a model, as it is now, in our format. A checkpoint of ours in that folder is replaced."""
    format.write(model, Path(folder).expanduser())


def convert(model: str | os.PathLike[str], folder: str | os.PathLike[str]) -> None:
    """Write a foreign checkpoint, as its source has it now, in our format. Nothing is overwritten."""
    if Path(folder, format.CONFIG).expanduser().exists():
        raise CheckpointError(f"{folder}: already holds a checkpoint; choose another folder")
    source = _locate(model)
    if isinstance(source, Path):
        save(_read(source), folder)
    else:
        save(_from_web(source) if web.is_address(source) else _read(hub.download(source)), folder)


def _in_floats(source: Path | str) -> nn.Module:
    if isinstance(source, str):
        is_web = web.is_address(source)
        return cache.MODELS.fetch(source, "web", lambda: _from_web(source)) if is_web else _from_hub(source)
    if format.is_ours(source):
        return format.read(source, _base)
    return cache.MODELS.fetch(str(source.resolve()), cache.local_version(source), lambda: _read(source))


@torch.inference_mode(False)  # a tensor made in that mode does not count its changes
def _in_int8(source: Path | str) -> nn.Module:
    """Each version of a source is rounded once."""

    def version() -> str | None:
        if isinstance(source, Path):
            return cache.local_version(source)
        return "web" if web.is_address(source) else hub.downloaded_version(source)

    name = f"{source.resolve() if isinstance(source, Path) else source}-int{runtime.int8.weight_bits()}"
    if found := cache.INT8_MODELS.find(name, known := version()):
        return found
    model = _in_floats(source).eval()
    return cache.INT8_MODELS.add(name, known or version() or "unknown", lambda: model)


def _base(name: str) -> nn.Module:
    if web.is_address(name):
        raise CheckpointError(f"{name}: a checkpoint may not name an address to fetch")
    if name in _bases.get():
        raise CheckpointError(f"{name}: is its own base")
    token = _bases.set((*_bases.get(), name))
    try:
        return load(name)
    finally:
        _bases.reset(token)


def _from_web(address: str) -> nn.Module:
    cache.root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="download-", dir=cache.root()) as scratch:
        path = web.download(address, Path(scratch))
        try:
            return from_nemo.convert(path)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(str(path), address)) from error


def _from_hub(name: str) -> nn.Module:
    # The Hub is asked only when nothing is converted yet, or its client has fetched another commit since.
    if converted := cache.MODELS.find(name, hub.downloaded_version(name)):
        return converted
    try:
        folder = hub.download(name)
        return cache.MODELS.add(name, hub.version(folder), lambda: _read(folder))
    except CheckpointError as error:
        if not (earlier := cache.MODELS.find(name, None)):
            raise
        logging.getLogger(__name__).warning("%s; using the version that was converted earlier", error)
        return earlier


def _read(source: Path) -> nn.Module:
    if nemo := from_nemo.find(source):
        return from_nemo.convert(nemo)
    return format.read(source, _base) if format.is_ours(source) else from_transformers.convert(source)


def _locate(model: str | os.PathLike[str]) -> Path | str:
    """A local folder or .nemo file, or else a Hub id or an address."""
    name, path = os.fspath(model), Path(os.path.expanduser(model))
    if nemo := from_nemo.find(path):
        return nemo
    if os.path.isfile(path / format.CONFIG):
        return path
    if isinstance(model, str):
        if shipped := catalog.shipped(name):
            return shipped
        source = next((entry.source for entry in catalog.entries() if entry.name == name), name)
        looks_local = source == name and (os.path.exists(path) or name.endswith(".nemo"))
        if web.is_address(source) or (hub.is_hub_id(source) and not looks_local):
            return source
    if os.path.isdir(path):
        raise CheckpointError(f"{name}: has no {format.CONFIG} and no .nemo file, so it is not a checkpoint")
    if os.path.exists(path):
        raise CheckpointError(f"{name}: is a file; give the checkpoint's folder, or a .nemo file")
    raise CheckpointError(f"{name}: not a folder, a .nemo file, a Hub id (owner/name) or a name from `zoo list`")
