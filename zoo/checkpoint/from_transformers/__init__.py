"""Checkpoints as the transformers library saves them. Each architecture has tables from their names to ours."""

from pathlib import Path

from torch import nn

from ...errors import CheckpointError
from ..files import read_json
from . import hubert, t5
from .reading import check_allowed

CONVERTERS = {"hubert": hubert.convert, "wav2vec2": hubert.convert, "t5": t5.convert, "mt5": t5.convert}


def convert(folder: Path) -> nn.Module:
    config = read_json(where := folder / "config.json")
    if not config.get("model_type"):
        raise CheckpointError(f"{where}: has no model_type")
    check_allowed(config, {"model_type": tuple(CONVERTERS)}, where)
    return CONVERTERS[config["model_type"]](config, folder)
