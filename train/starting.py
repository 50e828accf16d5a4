"""The model that a run starts from: a checkpoint or a new encoder, with the changes that the settings ask for."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import zoo
from zoo.checkpoint.files import assign_weights, check_tensors, make_config, stored_weights
from zoo.errors import CheckpointError, OptionError
from zoo.models import conformer, hubert
from zoo.models.conformer import Conformer
from zoo.models.hubert import Hubert
from zoo.models.whisper import WhisperEncoder

from .settings import Settings, SpeechSettings

Encoder = Hubert | Conformer | WhisperEncoder

WHISPER_TAIL = 25  # frames
PRETRAINING_HEAD = "pretraining.safetensors"  # beside an encoder from the contrastive recipe

NEW: dict[str, tuple[Any, Any]] = {
    "new-conformer-tiny": (
        Conformer, replace(conformer.SMALL, subsampling_channels=32, depth=4, dim=144, inner_dim=576, kernel=15)
    ),
    "new-conformer-small": (Conformer, conformer.SMALL),
    "new-conformer-large": (Conformer, conformer.LARGE),
    "new-hubert-base": (Hubert, hubert.BASE),
    "new-hubert-large": (Hubert, hubert.LARGE),
}  # fmt: skip


def pretrained(name: str) -> nn.Module:
    if name.startswith("new-") and not Path(name).exists():
        raise OptionError(f"--init {name} is not for this recipe; those for speech have {', '.join(NEW)}")
    return zoo.load(name)


def speech_encoder(settings: SpeechSettings) -> tuple[Encoder, nn.Module | None]:
    """The encoder, and the model that it comes from if it is pretrained."""
    if settings.init in NEW:
        kind, config = NEW[settings.init]
        encoder, source = kind(configured(config, settings, _for_training(kind, config, settings))), None
    else:
        source = pretrained(settings.init)
        if not isinstance(found := getattr(source, "encoder", source), Encoder):
            raise CheckpointError(f"{settings.init}: has no speech encoder")
        encoder = rebuilt(found, settings, _for_training(type(found), found.config, settings))
    if settings.layers is not None:
        if settings.layers > len(encoder.layers):
            raise OptionError(f"--layers is {settings.layers}, and {settings.init} has {len(encoder.layers)}")
        del encoder.layers[settings.layers :]
    return encoder, source


def rebuilt(module: Any, settings: Settings, changes: dict[str, Any]) -> Any:
    """The same weights under another config. They are copied, as they may be views of a file in the cache."""
    with torch.device("meta"):
        fresh = type(module)(configured(module.config, settings, changes))
    check_tensors(weights := stored_weights(module), stored_weights(fresh), Path("--model-options"))
    assign_weights(fresh, {name: tensor.clone() for name, tensor in weights.items()})
    return fresh


def on_encoder(head: Any, encoder: Encoder) -> Any:
    """A pretrained head, with a copy of its own weights, on the encoder that is to be trained."""
    del head.encoder
    assign_weights(head, {name: tensor.clone() for name, tensor in stored_weights(head).items()})
    head.encoder = encoder
    return head


def changed(config: Any, changes: dict[str, Any], option: str) -> Any:
    try:
        return make_config(type(config), asdict(config) | changes, Path(option))
    except CheckpointError as error:
        raise OptionError(str(error)) from error


def front_end(encoder: Encoder) -> list[nn.Module]:
    """The convolutions before the layers."""
    if isinstance(encoder, WhisperEncoder):
        return list(encoder.convs)
    return [encoder.extractor if isinstance(encoder, Hubert) else encoder.subsampling]


def frame_offset(encoder: Encoder) -> int:
    """N samples give (N + this) // hop frames."""
    if isinstance(encoder, Hubert):
        return encoder.hop - encoder.extractor.reach
    if isinstance(encoder, Conformer):
        return encoder.hop - (0 if encoder.config.old_edges else encoder.config.window_hop)
    return encoder.hop - 1


def configured(config: Any, settings: Settings, changes: dict[str, Any]) -> Any:
    """With these changes, and then those that the settings ask for."""
    rates = [field.name for field in fields(config) if field.name.endswith(("dropout", "layer_drop"))]
    dropout = {} if settings.dropout is None else dict.fromkeys(rates, settings.dropout)
    return changed(config, changes | dropout | settings.model_options, "--model-options")


def _for_training(kind: type, config: Any, settings: SpeechSettings) -> dict[str, Any]:
    if kind is WhisperEncoder:  # no head needs every clip padded to 30 s, but Whisper's own looks for a little silence
        keeps_decoder = config.silence and getattr(settings, "adapter_rank", 0)
        return {"silence": 0, "tail": WHISPER_TAIL if keeps_decoder else config.tail}
    if kind is Hubert:  # which hides patches by itself. The usual two at least would hide much of a short command.
        with torch.device("meta"):
            span = max(round(settings.mask_seconds * config.sample_rate / hubert.FeatureExtractor(config).hop), 1)
        return {"time_mask_share": settings.mask_share, "time_mask_span": span, "time_mask_at_least": 0}
    return {}
