"""Checkpoints as the transformers library saves them. Each architecture has tables from their names to ours."""

from pathlib import Path

from torch import nn

from ...errors import CheckpointError
from ..files import read_json
from . import hubert, t5, whisper
from .reading import check_allowed

CONVERTERS = {
    "hubert": hubert.convert,
    "wav2vec2": hubert.convert,
    "t5": t5.convert,
    "mt5": t5.convert,
    "whisper": whisper.convert,
}


def has_known_config(folder: Path) -> bool:
    """Whether config.json is ours, or that of an architecture that is converted here."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return "format_version" in config or config.get("model_type") in list(CONVERTERS)


def convert(folder: Path) -> nn.Module:
    config = read_json(where := folder / "config.json")
    if not config.get("model_type"):
        raise CheckpointError(f"{where}: has no model_type")
    check_allowed(config, {"model_type": tuple(CONVERTERS)}, where)
    return CONVERTERS[config["model_type"]](config, folder)
