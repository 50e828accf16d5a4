"""Our checkpoint: a folder with config.json, model.safetensors, and the files that say what the tokens spell.

Files can only be replaced one at a time. So each carries a stamp, the digest of the JSON files as they were
saved, and a mixture of two different models does not load. The config has the digest of a tokenizer's file.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ..byte_pairs import BytePairTokenizer
from ..errors import CheckpointError, reason
from ..models.heads import CTC, Classifier, Seq2Seq
from ..models.mu2slam import Mu2SLAM
from ..models.t5 import T5
from ..models.whisper import Whisper
from ..tagging import Tagging
from ..tokenizer import Tokenizer
from ..vocabulary import Vocabulary
from .adapter import Adapter, merged
from .description import build, describe, differences
from .files import (
    STAGING,
    TAGGING,
    assign_weights,
    check_tensors,
    make_config,
    make_labels,
    make_tokenizer,
    read_bytes,
    read_json,
    read_safetensors,
    some,
    stored_weights,
)

FORMAT, VERSION = "speech-zoo", 1
ADAPTER_VERSION = 2
CONFIG, WEIGHTS = "config.json", "model.safetensors"
VOCABULARY, LABELS, PIECES, TOKENIZER = "vocabulary.json", "labels.json", "pieces.json", "tokenizer.model"
TOKEN_FILES = (VOCABULARY, LABELS, PIECES, TOKENIZER, TAGGING)
# The one table that each type has.
TABLES = {"ctc": VOCABULARY, "classifier": LABELS, "seq2seq": TAGGING, "t5": TAGGING, "whisper": PIECES}


LoadBase = Callable[[str], nn.Module]


def is_ours(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and read_json(folder / CONFIG).get("format") == FORMAT


def read(folder: Path, load_base: LoadBase | None = None, *, mapped: bool = False) -> nn.Module:
    """`mapped` leaves the weights as views of the file, which is quicker, but safe only if nobody rewrites it."""
    model, config, tensors = opened(folder)
    if not mapped:
        for name in tensors:
            tensors[name] = tensors[name].clone()
    assign_weights(model, _weights_for(model, tensors, config, load_base, folder))
    return model


def opened(folder: Path) -> tuple[nn.Module, dict[str, Any], dict[str, Tensor]]:
    """The model with all but its weights, its config, and the stored tensors."""
    config, attributes, tensors = _read_files(folder)
    if custom := config.get("custom_modules"):
        raise CheckpointError(
            f"{folder}: holds modules that only your code can build ({some(list(custom))}); "
            "build that model and call zoo.load(folder, into=model)"
        )
    model = build(config, attributes, folder / CONFIG)
    vars(model).update(attributes)
    return model, config, tensors


def read_into(model: nn.Module, folder: Path, load_base: LoadBase) -> None:
    """Give a model the stored weights and tokens, if it is built as the saved one was."""
    model, (config, attributes, tensors) = _unwrapped(model), _read_files(folder)
    if different := differences(model, config, attributes, folder / CONFIG):
        raise CheckpointError(f"{folder}: the saved model differs from yours in {some(list(different))}")
    assign_weights(model, _weights_for(model, tensors, config, load_base, folder), copy=True)
    vars(model).update(attributes)


def _weights_for(
    model: nn.Module, tensors: dict[str, Tensor], config: dict[str, Any], load_base: LoadBase | None, folder: Path
) -> dict[str, Tensor]:
    if "base" in config and load_base is not None:
        tensors = merged(tensors, model, config["base"], load_base, folder)
    check_tensors(tensors, stored_weights(model), folder / WEIGHTS)
    return tensors


def _read_files(folder: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Tensor]]:
    """The config, the model's attributes that are neither config nor weights, and the weights."""
    config = read_json(folder / CONFIG)
    if (version := config.get("format_version")) != _version(config):
        raise CheckpointError(f"{folder}: format version {version!r} is not {_version(config)}; upgrade speech-zoo")
    for name in ("base", "custom_modules", "head", "model", "tokenizer"):
        if not isinstance(config.get(name, {}), dict):
            raise CheckpointError(f"{folder / CONFIG}: {name} is not a JSON object")
    tensors, metadata = read_safetensors(folder / WEIGHTS)
    file = TABLES.get(str(config.get("head", config.get("model", {})).get("type")))
    table = read_json(folder / file) if file else {}
    # A file with no stamp was put there by hand.
    if len({str(part.pop("stamp")) for part in (config, metadata, table) if "stamp" in part}) > 1:
        raise CheckpointError(f"{folder}: its files come from different models; a save is under way or was cut short")

    attributes: dict[str, Any] = {}
    if file == VOCABULARY:
        attributes["vocabulary"] = make_config(Vocabulary, table, folder / file)
    elif file == LABELS:
        attributes["labels"] = make_labels(table.get("labels"), folder / file)
    elif file == TAGGING:
        attributes["tagging"] = make_config(Tagging, table, folder / file)
    elif file == PIECES:
        attributes["tokenizer"] = make_config(BytePairTokenizer, table, folder / file) if table else None
    if "tokenizer" in config:
        attributes["tokenizer"] = _read_tokenizer(folder, config["tokenizer"])
    return config, attributes, tensors


def _version(config: dict[str, Any]) -> int:
    return ADAPTER_VERSION if "base" in config else VERSION


def _read_tokenizer(folder: Path, settings: dict[str, Any]) -> Tokenizer | BytePairTokenizer:
    path = folder / (PIECES if settings.get("byte_pairs") else TOKENIZER)
    if _digest(model := read_bytes(path)) != settings.get("digest"):
        raise CheckpointError(f"{path}: is damaged, or comes from another model than {CONFIG}")
    if path.name == PIECES:
        return make_config(BytePairTokenizer, read_json(path), path)
    return make_tokenizer(model, settings, path)


def write(
    model: nn.Module, folder: Path, adapter: Adapter | None = None, weights: Mapping[str, Tensor] | None = None
) -> None:
    """Write to a folder that holds no checkpoint, or over one of ours. `weights` stand in for the model's."""
    model = _unwrapped(model)
    files, stamp = _small_files(model, folder, {} if adapter is None else {"base": adapter.described(model)})
    names = [*files, WEIGHTS]  # the config first, so that a folder is ours from its first file on
    if not is_ours(folder) and (taken := [name for name in names if (folder / name).exists()]):
        raise CheckpointError(f"{folder}: already holds {taken[0]}, which is not ours; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as staging:
            for name, content in files.items():
                Path(staging, name).write_bytes(content)
            weights = (weights or stored_weights(model)) if adapter is None else adapter.tensors
            save_file(_storable(weights), Path(staging, WEIGHTS), stamp)
            shutil.copymode(Path(staging, CONFIG), Path(staging, WEIGHTS))  # safetensors makes its file private
            for name in names:
                with Path(staging, name).open("rb+") as file:
                    os.fsync(file.fileno())
            for name in names:
                os.replace(Path(staging, name), folder / name)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{folder}: cannot be written: {reason(error)}") from error


def _small_files(model: nn.Module, folder: Path, more: dict[str, Any]) -> tuple[dict[str, bytes], dict[str, str]]:
    """All but the weights, and their stamp."""
    tables = {CONFIG: {"format": FORMAT, "format_version": _version(more), **more, **describe(model, folder)}}
    binary = {}
    if isinstance(model, CTC):
        tables[VOCABULARY] = asdict(model.vocabulary)
    if isinstance(model, Classifier):
        tables[LABELS] = {"labels": make_labels(model.labels, folder)}
    if isinstance(model, Whisper):
        tables[PIECES] = {} if model.tokenizer is None else _pieces(model.tokenizer)
    if isinstance(model, T5 | Seq2Seq):
        tables[TAGGING] = asdict(model.tagging)
    if isinstance(model, T5 | Seq2Seq | Mu2SLAM):
        if isinstance(model.tokenizer, BytePairTokenizer):
            binary[PIECES] = json.dumps(_pieces(model.tokenizer), ensure_ascii=False).encode()
            tables[CONFIG]["tokenizer"] = {"digest": _digest(binary[PIECES]), "byte_pairs": True}
        elif model.tokenizer is not None:
            binary[TOKENIZER] = model.tokenizer.model
            tables[CONFIG]["tokenizer"] = {
                "digest": _digest(model.tokenizer.model),
                "added": model.tokenizer.added,
                "whole_words": model.tokenizer.whole_words,
            }
    stamp = {"stamp": _digest(json.dumps(tables).encode())}
    texts = {name: json.dumps(table | stamp, indent=2, ensure_ascii=False) + "\n" for name, table in tables.items()}
    return {name: text.encode() for name, text in texts.items()} | binary, stamp


def _pieces(tokenizer: BytePairTokenizer) -> dict[str, Any]:
    return {"pieces": tokenizer.pieces, "special": tokenizer.special}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _storable(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors wants each tensor contiguous and in memory of its own, which tied weights are not."""
    tensors, seen = {}, set()
    for name, tensor in weights.items():
        tensor = tensor.detach().cpu().contiguous()
        tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return tensors
