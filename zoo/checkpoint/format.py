"""Our checkpoint: a folder with config.json, model.safetensors and, for a CTC model, vocabulary.json."""

import json
import os
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import CheckpointError, reason
from ..models.heads import CTC, CTCConfig
from ..models.hubert import Hubert, HubertConfig
from ..runtime import kind_of, unpack
from ..vocabulary import Vocabulary
from .files import check_tensors, make_config, read_json, read_tensors, some

FORMAT, VERSION = "speech-zoo", 1
CONFIG, WEIGHTS, VOCABULARY = "config.json", "model.safetensors", "vocabulary.json"


def is_ours(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and read_json(folder / CONFIG).get("format") == FORMAT


def read(folder: Path, into: nn.Module | None = None) -> nn.Module:
    """The stored model, or `into` with the stored weights."""
    config = read_json(folder / CONFIG)
    if config.get("format_version") != VERSION:
        raise CheckpointError(
            f"{folder}: format version {config.get('format_version')!r} is not {VERSION}; upgrade speech-zoo"
        )
    tensors = read_tensors(folder / WEIGHTS)
    if into is not None:
        check_tensors(tensors, unpack(into).state_dict(), folder / WEIGHTS)
        into.load_state_dict(tensors)
        return into
    if custom := config.get("custom_modules"):
        raise CheckpointError(
            f"{folder}: holds modules that only your code can build ({some([str(name) for name in custom])}); "
            "build that model and call zoo.load(folder, into=model)"
        )
    vocabulary = read_json(folder / VOCABULARY) if "head" in config else None
    model = _build(config, vocabulary, folder)
    check_tensors(tensors, model.state_dict(), folder / WEIGHTS)
    model.load_state_dict(tensors, assign=True)
    return model


def _build(config: dict[str, Any], vocabulary: dict[str, Any] | None, folder: Path) -> nn.Module:
    """The model's skeleton, on the meta device."""

    def options(part: str, kind: str) -> dict[str, Any]:
        section = config.get(part)
        if not isinstance(section, dict) or section.get("type") != kind:
            raise CheckpointError(f"{folder / CONFIG}: the {part} is not of type {kind!r}")
        return {name: value for name, value in section.items() if name != "type"}

    with torch.device("meta"):
        encoder = Hubert(make_config(HubertConfig, options("encoder", "hubert"), folder / CONFIG))
        if vocabulary is None:
            return encoder
        head = make_config(CTCConfig, options("head", "ctc"), folder / CONFIG)
        return CTC(encoder, make_config(Vocabulary, vocabulary, folder / VOCABULARY), head)


def _describe(model: nn.Module, folder: Path) -> dict[str, dict[str, Any]]:
    """The JSON files for the model as it is now, which may not be as it was built."""
    config: dict[str, Any] = {"format": FORMAT, "format_version": VERSION}
    files = {CONFIG: config}
    encoder = model.encoder if isinstance(model, CTC) else model
    if not isinstance(encoder, Hubert):
        config["custom_modules"] = {type(model).__name__: _signature(model)}
        return files

    config["encoder"] = {"type": "hubert", **asdict(replace(encoder.config, depth=len(encoder.layers)))}
    if isinstance(model, CTC):
        classes = getattr(model.output, "out_features", len(model.vocabulary))
        if classes != len(model.vocabulary):
            raise CheckpointError(
                f"{folder}: the head has {classes} classes but model.vocabulary has {len(model.vocabulary)} tokens"
            )
        config["head"] = {"type": "ctc", **asdict(replace(model.config, interface_layers=len(model.interface)))}
        files[VOCABULARY] = asdict(model.vocabulary)

    # A swapped activation has no tensor to give it away, and must not come back as the original.
    ours, theirs = (
        {name or "model": _signature(module) for name, module in root.named_modules(remove_duplicate=False)}
        for root in (_build(config, files.get(VOCABULARY), folder), model)
    )
    if custom := {name: theirs.get(name, "removed") for name in ours | theirs if ours.get(name) != theirs.get(name)}:
        config["custom_modules"] = custom
    return files


def _signature(module: nn.Module) -> str:
    kind = kind_of(module)
    options = "" if kind is nn.Dropout else module.extra_repr()  # a changed rate changes no result
    return f"{kind.__module__}.{kind.__qualname__}({options})"


def _storable(model: nn.Module) -> dict[str, Tensor]:
    """safetensors wants each tensor contiguous and in memory of its own, which tied weights are not."""
    tensors, seen = {}, set()
    for name, tensor in model.state_dict().items():
        tensor = tensor.cpu().contiguous()
        tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return tensors


def write(model: nn.Module, folder: Path) -> None:
    """Write to a new or empty folder, or over a checkpoint of ours. An interruption leaves no mixture that loads."""
    texts = {
        name: json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
        for name, content in _describe(model, folder).items()
    }
    if (folder / CONFIG).exists() and not is_ours(folder):
        raise CheckpointError(f"{folder}: holds a checkpoint of another kind; choose another folder")
    if not (folder / CONFIG).exists() and (clash := [n for n in (WEIGHTS, *texts) if (folder / n).exists()]):
        raise CheckpointError(f"{folder}: already holds {clash[0]}; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            staging = Path(name)
            for name, text in texts.items():
                (staging / name).write_bytes(text)
            save_file(_storable(model), staging / WEIGHTS)
            shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # safetensors makes its file private
            _publish(staging, folder, texts)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{folder}: cannot be written: {reason(error)}") from error


def _publish(staging: Path, folder: Path, texts: dict[str, bytes]) -> None:
    for path in staging.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    # The config vouches for the other files, so it goes first and returns last, unless only the weights change.
    if any(not (folder / name).is_file() or (folder / name).read_bytes() != text for name, text in texts.items()):
        (folder / CONFIG).unlink(missing_ok=True)
    for name in sorted([WEIGHTS, *texts], key=lambda name: name == CONFIG):
        os.replace(staging / name, folder / name)
