"""Between a model's modules and the JSON that describes them."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import CheckpointError
from ..models.conformer import Conformer, ConformerConfig
from ..models.heads import CTC, Classifier, ClassifierConfig, CTCConfig, Head, Seq2Seq
from ..models.hubert import Hubert, HubertConfig
from ..models.mu2slam import Mu2SLAM, Mu2SLAMConfig
from ..models.t5 import T5, T5Config
from ..models.transformer import TransformerConfig
from ..models.whisper import Whisper, WhisperConfig, WhisperEncoder
from ..runtime import kind_of
from .files import make_config, tied_embedding, without_weights

REMOVED = "removed"

# For each section of a config, its types: their module and its config.
TYPES: dict[str, dict[str, tuple[Any, Any]]] = {
    "encoder": {
        "hubert": (Hubert, HubertConfig),
        "conformer": (Conformer, ConformerConfig),
        "whisper": (WhisperEncoder, WhisperConfig),
    },
    "head": {
        "ctc": (CTC, CTCConfig),
        "classifier": (Classifier, ClassifierConfig),
        "seq2seq": (Seq2Seq, TransformerConfig),
    },
    "model": {"t5": (T5, T5Config), "whisper": (Whisper, WhisperConfig), "mu2slam": (Mu2SLAM, Mu2SLAMConfig)},
}
CLASS_NAMES = {CTC: "vocabulary", Classifier: "labels"}  # the attribute that names a head's classes


def build(config: dict[str, Any], attributes: dict[str, Any], where: Path) -> nn.Module:
    """The skeleton that a config describes, on the meta device, without its custom modules."""

    def part(section: str) -> tuple[Any, Any]:
        options = config.get(section)
        if not isinstance(options, dict) or options.get("type") not in list(TYPES[section]):
            raise CheckpointError(f"{where}: the {section} is not of type {' or '.join(map(repr, TYPES[section]))}")
        module, kind = TYPES[section][options["type"]]
        return module, make_config(kind, {name: value for name, value in options.items() if name != "type"}, where)

    with without_weights():
        module, options = part("model" if "model" in config else "encoder")
        if "head" not in config:
            return module(options)
        head, head_options = part("head")
        classes = [attributes[CLASS_NAMES[head]]] if head in CLASS_NAMES else []
        return head(module(options), *classes, head_options)


def describe(model: nn.Module, where: Path) -> dict[str, Any]:
    """The config of a model as it is now, which may not be as it was built."""
    parts = {"encoder": model.encoder if isinstance(model, Head) else model, "head": model, "model": model}
    config: dict[str, Any] = {
        section: {"type": name, **asdict(_current_config(part))}
        for section, part in parts.items()
        for name, (module, _) in TYPES[section].items()
        if isinstance(part, module)
    }
    for head, attribute in CLASS_NAMES.items():
        if isinstance(model, head):
            names = len(getattr(model, attribute))
            if (classes := getattr(model.output, "out_features", names)) != names:
                raise CheckpointError(
                    f"{where}: the head has {classes} classes but model.{attribute} has {names} tokens"
                )
    # A swapped activation has no tensor to give it away, and must not come back as the original.
    if custom := differences(model, config, vars(model), where):
        config["custom_modules"] = custom
    return config


def _current_config(part: Any) -> Any:
    if isinstance(part, Hubert | Conformer):
        return replace(part.config, depth=len(part.layers))
    if isinstance(part, CTC):
        return replace(part.config, interface_layers=len(part.interface))
    if isinstance(part, Seq2Seq):
        return replace(
            part.config,
            depth=len(part.decoder.layers),
            vocabulary_size=getattr(part.output, "out_features", part.config.vocabulary_size),
            tied=tied_embedding(part) is not None,
        )
    if isinstance(part, T5):
        return replace(
            part.config,
            encoder_depth=len(part.encoder.layers),
            decoder_depth=len(part.decoder.layers),
            vocabulary_size=getattr(part.embedding, "num_embeddings", part.config.vocabulary_size),
            tied=tied_embedding(part) is not None,
        )
    if isinstance(part, Mu2SLAM):
        return replace(part.config, depth=len(part.encoder.layers), decoder_depth=len(part.decoder.layers))
    if isinstance(part, WhisperEncoder):
        return replace(part.config, encoder_depth=len(part.layers))
    if isinstance(part, Whisper):
        return replace(
            part.config,
            encoder_depth=len(part.encoder.layers),
            decoder_depth=len(part.decoder.layers),
            vocabulary_size=getattr(part.output, "out_features", part.config.vocabulary_size),
            tied=tied_embedding(part) is not None,
        )
    return part.config


def differences(model: nn.Module, config: dict[str, Any], attributes: dict[str, Any], where: Path) -> dict[str, str]:
    """The model's modules that are not as the config says, by name."""
    described = _signatures(build(config, attributes, where)) if config.keys() & {"encoder", "model"} else {}
    described |= config.get("custom_modules", {})
    actual = _signatures(model)
    found = {name: actual.get(name, REMOVED) for name in described | actual}
    return {name: signature for name, signature in found.items() if signature != described.get(name)}


def _signatures(model: nn.Module) -> dict[str, str]:
    def signature(module: nn.Module) -> str:
        options = "" if kind_of(module) is nn.Dropout else module.extra_repr()  # a changed rate changes no result
        tensors = sorted(name for name, tensor in (module._parameters | module._buffers).items() if tensor is not None)
        patched = ["forward"] if "forward" in module.__dict__ else []
        kind = nn.BatchNorm1d if type(module) is nn.SyncBatchNorm else kind_of(module)  # the same, on one machine
        return " ".join([f"{kind.__name__}({options})", *tensors, *patched])

    return {name or "model": signature(module) for name, module in model.named_modules(remove_duplicate=False)}
