"""The files and options that all checkpoints of transformers have in common."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import CheckpointError
from ..files import read_json, read_tensors, some

# In order of preference. An index lists the shards.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "spiece.model",
    "tokenizer.json",
)
# With the text generation settings that older releases wrote into every config.
BOOKKEEPING = re.compile(
    r"_.*|architectures|model_type|transformers_version|(torch_)?dtype|initializer_(range|factor)|processor_class"
    r"|gradient_checkpointing|return_dict|output_(attentions|hidden_states)|use_cache|attn_implementation"
    r"|finetuning_task|max_length|num_beams|num_beam_groups|num_return_sequences|temperature|top_[kp]|typical_p"
    r"|(length|repetition)_penalty|torchscript|name_or_path|model_name|task_specific_params"
    r"|id2label|label2id|num_labels|problem_type"
)

Allowed = Mapping[str, tuple[Any, ...]]


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise CheckpointError(f"{index}: weight_map must name files in the same folder")
    return sorted(set(shards.values()))


def read_weights(folder: Path) -> tuple[Path, dict[str, Tensor]]:
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise CheckpointError(f"{folder}: has no model.safetensors or pytorch_model.bin")
    tensors: dict[str, Tensor] = {}
    for name in shard_names(path) if path.suffix == ".json" else [path.name]:
        shard = read_tensors(folder / name)
        if repeated := sorted(shard.keys() & tensors.keys()):
            raise CheckpointError(f"{folder / name}: repeats tensors of another shard: {some(repeated)}")
        tensors |= shard
    return path, tensors


def check_options(
    config: dict[str, Any], read: Collection[str], allowed: Allowed, others: re.Pattern[str], where: Path
) -> None:
    """An option that none of the tables names must be off: null, false, 0 or empty."""
    check_allowed(config, allowed, where)
    refused = [
        f"{name} = {value!r:.40}"
        for name, value in config.items()
        if value and not (name in read or name in allowed or others.fullmatch(name) or BOOKKEEPING.fullmatch(name))
    ]
    if refused:
        raise CheckpointError(
            f"{where}: options that are not implemented: {some(refused)}; remove any that has no effect"
        )


def check_allowed(settings: dict[str, Any], allowed: Allowed, where: Path) -> None:
    for name, values in allowed.items():
        if settings.get(name) is not None and settings[name] not in values:
            choices = " or ".join(map(repr, values))
            raise CheckpointError(f"{where}: {name} = {settings[name]!r:.40} is not implemented, only {choices}")


def translate(settings: dict[str, Any], table: dict[str, str]) -> dict[str, Any]:
    return {ours: settings[theirs] for ours, theirs in table.items() if theirs in settings}


def optional_json(path: Path, allowed: Allowed) -> dict[str, Any]:
    content = read_json(path) if path.exists() else {}
    check_allowed(content, allowed, path)
    return content


def feature_settings(folder: Path, allowed: Allowed) -> dict[str, Any]:
    """From release 5 on, a processor keeps its feature extractor's settings in its own file."""
    settings = optional_json(folder / "processor_config.json", allowed).get("feature_extractor")
    return settings if isinstance(settings, dict) else optional_json(folder / "preprocessor_config.json", allowed)


def drop_copies(tensors: dict[str, Tensor], kept: str, copies: Collection[str]) -> None:
    """A pickle has a tied weight under all its names, and a safetensors file under any one of them."""
    for name in copies:
        if name in tensors and tensors.setdefault(kept, tensors[name]).equal(tensors[name]):
            del tensors[name]


def added_tokens(settings: dict[str, Any], folder: Path) -> dict[str, int]:
    """Newer releases list them in the tokenizer's config, and then ignore their own file."""
    listed = {token["content"]: int(index) for index, token in settings.get("added_tokens_decoder", {}).items()}
    return listed or optional_json(folder / "added_tokens.json", {})
