"""Between a model's modules and the JSON that describes them."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import CheckpointError
from ..models.heads import CTC, CTCConfig
from ..models.hubert import Hubert, HubertConfig
from ..models.t5 import T5, T5Config
from ..runtime import kind_of
from ..vocabulary import Vocabulary
from .files import is_tied, make_config

REMOVED = "removed"


def build(config: dict[str, Any], vocabulary: Vocabulary | None, where: Path) -> nn.Module:
    """The skeleton that a config describes, on the meta device, without its custom modules."""

    def options(part: str, kind: str) -> dict[str, Any]:
        section = config.get(part)
        if not isinstance(section, dict) or section.get("type") != kind:
            raise CheckpointError(f"{where}: the {part} is not of type {kind!r}")
        return {name: value for name, value in section.items() if name != "type"}

    with torch.device("meta"):
        if "model" in config:
            return T5(make_config(T5Config, options("model", "t5"), where))
        encoder = Hubert(make_config(HubertConfig, options("encoder", "hubert"), where))
        if vocabulary is None:
            return encoder
        return CTC(encoder, vocabulary, make_config(CTCConfig, options("head", "ctc"), where))


def describe(model: nn.Module, where: Path) -> dict[str, Any]:
    """The config of a model as it is now, which may not be as it was built."""
    config: dict[str, Any] = {}
    encoder, vocabulary = (model.encoder, model.vocabulary) if isinstance(model, CTC) else (model, None)
    if isinstance(encoder, Hubert):
        config["encoder"] = {"type": "hubert", **asdict(replace(encoder.config, depth=len(encoder.layers)))}
    if isinstance(model, CTC):
        classes = getattr(model.output, "out_features", len(model.vocabulary))
        if classes != len(model.vocabulary):
            raise CheckpointError(
                f"{where}: the head has {classes} classes but model.vocabulary has {len(model.vocabulary)} tokens"
            )
        config["head"] = {"type": "ctc", **asdict(replace(model.config, interface_layers=len(model.interface)))}
    if isinstance(model, T5):
        current = replace(
            model.config,
            encoder_depth=len(model.encoder.layers),
            decoder_depth=len(model.decoder.layers),
            vocabulary_size=getattr(model.embedding, "num_embeddings", model.config.vocabulary_size),
            tied=is_tied(model),
        )
        config["model"] = {"type": "t5", **asdict(current)}
    # A swapped activation has no tensor to give it away, and must not come back as the original.
    if custom := differences(model, config, vocabulary, where):
        config["custom_modules"] = custom
    return config


def differences(model: nn.Module, config: dict[str, Any], vocabulary: Vocabulary | None, where: Path) -> dict[str, str]:
    """The model's modules that are not as the config says, by name."""
    described = _signatures(build(config, vocabulary, where)) if config.keys() & {"encoder", "model"} else {}
    described |= config.get("custom_modules", {})
    actual = _signatures(model)
    found = {name: actual.get(name, REMOVED) for name in described | actual}
    return {name: signature for name, signature in found.items() if signature != described.get(name)}


def _signatures(model: nn.Module) -> dict[str, str]:
    def signature(module: nn.Module) -> str:
        options = "" if type(module) is nn.Dropout else module.extra_repr()  # a changed rate changes no result
        tensors = sorted(name for name, tensor in (module._parameters | module._buffers).items() if tensor is not None)
        patched = ["forward"] if "forward" in module.__dict__ else []
        return " ".join([f"{kind_of(module).__name__}({options})", *tensors, *patched])

    return {name or "model": signature(module) for name, module in model.named_modules(remove_duplicate=False)}
