"""Our checkpoint: a folder with config.json, model.safetensors and, for a CTC model, vocabulary.json.

Files can only be replaced one at a time. So each carries a stamp, the digest of the two JSON files as they
were saved, and a mixture of two different models does not load.
"""

import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import CheckpointError, reason
from ..models.heads import CTC
from ..vocabulary import Vocabulary
from .description import build, describe, differences
from .files import check_tensors, make_config, read_json, read_safetensors, some

FORMAT, VERSION = "speech-zoo", 1
CONFIG, WEIGHTS, VOCABULARY = "config.json", "model.safetensors", "vocabulary.json"


def is_ours(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and read_json(folder / CONFIG).get("format") == FORMAT


def read(folder: Path, *, mapped: bool = False) -> nn.Module:
    """`mapped` leaves the weights as views of the file, which is quicker, but safe only if nobody rewrites it."""
    config, vocabulary, tensors = _read_files(folder)
    if custom := config.get("custom_modules"):
        raise CheckpointError(
            f"{folder}: holds modules that only your code can build ({some(list(custom))}); "
            "build that model and call zoo.load(folder, into=model)"
        )
    model = build(config, vocabulary, folder / CONFIG)
    check_tensors(tensors, model.state_dict(), folder / WEIGHTS)
    model.load_state_dict(tensors if mapped else {name: x.clone() for name, x in tensors.items()}, assign=True)
    return model


def read_into(model: nn.Module, folder: Path) -> None:
    """Give a model the stored weights and vocabulary, if it is built as the saved one was."""
    model, (config, vocabulary, tensors) = _unwrapped(model), _read_files(folder)
    if different := differences(model, config, vocabulary, folder / CONFIG):
        raise CheckpointError(f"{folder}: the saved model differs from yours in {some(list(different))}")
    check_tensors(tensors, model.state_dict(), folder / WEIGHTS)
    model.load_state_dict(tensors)
    if isinstance(model, CTC) and vocabulary is not None:
        model.vocabulary = vocabulary


def _read_files(folder: Path) -> tuple[dict[str, Any], Vocabulary | None, dict[str, Tensor]]:
    config = read_json(folder / CONFIG)
    if (version := config.get("format_version")) != VERSION:
        raise CheckpointError(f"{folder}: format version {version!r} is not {VERSION}; upgrade speech-zoo")
    if not isinstance(config.get("custom_modules", {}), dict):
        raise CheckpointError(f"{folder / CONFIG}: custom_modules is not a JSON object")
    tensors, metadata = read_safetensors(folder / WEIGHTS)
    tokens = read_json(folder / VOCABULARY) if "head" in config else {}
    # A file with no stamp was put there by hand.
    if len({str(part.pop("stamp")) for part in (config, metadata, tokens) if "stamp" in part}) > 1:
        raise CheckpointError(f"{folder}: its files come from different models; a save is under way or was cut short")
    return config, make_config(Vocabulary, tokens, folder / VOCABULARY) if "head" in config else None, tensors


def write(model: nn.Module, folder: Path) -> None:
    """Write to a folder that holds no checkpoint, or over one of ours."""
    model = _unwrapped(model)
    files = {CONFIG: {"format": FORMAT, "format_version": VERSION, **describe(model, folder)}}
    if isinstance(model, CTC):
        files[VOCABULARY] = asdict(model.vocabulary)
    stamp = {"stamp": hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]}

    names = [*files, WEIGHTS]  # the config first, so that a folder is ours from its first file on
    if not is_ours(folder) and (taken := [name for name in names if (folder / name).exists()]):
        raise CheckpointError(f"{folder}: already holds {taken[0]}, which is not ours; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            for name, content in files.items():
                Path(staging, name).write_text(
                    json.dumps(content | stamp, indent=2, ensure_ascii=False) + "\n", "utf-8"
                )
            save_file(_storable(model), Path(staging, WEIGHTS), stamp)
            shutil.copymode(Path(staging, CONFIG), Path(staging, WEIGHTS))  # safetensors makes its file private
            for name in names:
                with Path(staging, name).open("rb+") as file:
                    os.fsync(file.fileno())
            for name in names:
                os.replace(Path(staging, name), folder / name)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{folder}: cannot be written: {reason(error)}") from error


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _storable(model: nn.Module) -> dict[str, Tensor]:
    """safetensors wants each tensor contiguous and in memory of its own, which tied weights are not."""
    tensors, seen = {}, set()
    for name, tensor in model.state_dict().items():
        tensor = tensor.cpu().contiguous()
        tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return tensors
