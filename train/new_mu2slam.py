"""The Mu2SLAM that a run starts from: new or pretrained, with the tokenizers and the languages that its data needs."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import zoo
from zoo.checkpoint.files import assign_weights, read_safetensors, stored_weights
from zoo.errors import AudioError, CheckpointError, OptionError
from zoo.models import mu2slam
from zoo.models.conformer import Conformer
from zoo.models.mu2slam import BLANK, END, MASK, Mu2SLAM, Mu2SLAMConfig
from zoo.tasks.languages import find
from zoo.tasks.task import load_model

from . import pieces, starting
from .data.corpus import Example
from .settings import Mu2SLAMSettings

# Each one's config, and SentencePiece's type of model.
SHAPES = {
    "new-mu2slam-small": (mu2slam.SMALL, "unigram"),
    "new-mu2slam-characters": (mu2slam.CHARACTERS, "char"),
    "new-mu2slam-pieces": (mu2slam.PIECES, "unigram"),
}
PRIOR_CLIPS = 200
# A codebook fits only the frames that it was learnt on.
FRAMES = (
    "sample_rate",
    "window",
    "window_hop",
    "fft_size",
    "mels",
    "preemphasis",
    "log_floor",
    "normalize",
    "subsampling",
)


class Start:
    """Whatever can be wrong with the options fails here, before the data is read."""

    def __init__(self, settings: Mu2SLAMSettings) -> None:
        self.settings, self.source, self.codebook = settings, None, None
        if settings.init in SHAPES:
            config = SHAPES[settings.init][0]
            if settings.speech_tokenizer:
                self.codebook, frames = _codebook(Path(settings.speech_tokenizer).expanduser())
                config = replace(config, speech_ids=len(self.codebook), **frames)
            self.config: Mu2SLAMConfig = starting.configured(config, settings, {})
            if self.codebook is not None and any(getattr(self.config, n) != getattr(config, n) for n in FRAMES):
                raise OptionError("--model-options changes the frames that --speech-tokenizer was learnt on")
        elif settings.init.startswith("new-") and not Path(settings.init).exists():
            raise OptionError(f"--init {settings.init} is not for this recipe, which has {', '.join(SHAPES)}")
        elif settings.speech_tokenizer:
            raise OptionError(f"{settings.init} keeps its own speech tokenizer; leave out --speech-tokenizer")
        else:
            loaded = load_model(settings.init, Mu2SLAM, "this recipe", "cpu", "float32")
            self.source = starting.rebuilt(loaded, settings, {})
            self.source.tokenizer, self.config = loaded.tokenizer, self.source.config

    def insist_on_codebook(self) -> None:
        if self.codebook is None and not (self.source and self.source.speech_tokenizer.codebook.any()):
            raise OptionError(
                "pre-training on speech needs a new model and --speech-tokenizer, a folder from `zoo-train contrastive`"
            )

    def model(
        self,
        codes: Collection[str],
        labels: Collection[str],
        texts: list[str],
        clips: list[Example],
        notes: dict[str, str],
    ) -> Mu2SLAM:
        source, self.source = self.source, None
        languages = list(source.config.languages if source else ())
        for code in sorted(codes, key=lambda code: (len(code), code)):  # fr before fr-CA, which it then stands for
            languages += [code] * (find(code, languages) is None)
        config = replace(self.config, languages=tuple(languages), labels=tuple(sorted(labels)) or self.config.labels)
        if source is not None:
            return _with_config(source, config)

        tokenizer = pieces.noted(notes, lambda: self._pieces(texts))
        model = Mu2SLAM(replace(config, text_ids=len(tokenizer)), tokenizer)
        model.speech_tokenizer.codebook.copy_(torch.tensor(0) if self.codebook is None else self.codebook)
        _start_at_prior(model, [tokenizer.encode(text) for text in texts], clips)
        return model

    def _pieces(self, texts: list[str]) -> bytes:
        """Bytes spell any character that it has not met, so a later run can add a language."""
        least = len(set().union(*texts)) + 256 + len(mu2slam.SPECIAL) + 1
        options = {"model_type": SHAPES[self.settings.init][1], "control_symbols": ["<extra_id_0>"]}
        return pieces.learnt(texts or ["a"], max(self.config.text_ids, least), byte_fallback=True, **options)


@torch.no_grad()
def _start_at_prior(model: Mu2SLAM, texts: list[list[int]], clips: list[Example]) -> None:
    """The biases start at each id's frequency. Or else the encoder would learn that, by losing its input."""
    config, speech = model.config, [torch.zeros(0, dtype=torch.long)]
    for clip in clips[:: len(clips) // PRIOR_CLIPS + 1]:
        with suppress(AudioError):  # it is named when its turn comes
            samples = zoo.audio.read(clip.audio, config.sample_rate)[None]
            speech.append(model.speech_ids(model.encoder.features(samples, torch.tensor([samples.shape[1]]))[0])[0])
    ids = torch.cat([torch.tensor([token for text in texts for token in text], dtype=torch.long), *speech])
    counts = 1.0 + ids.bincount(minlength=model.output.out_features)
    counts[[END, MASK]] += len(texts)
    model.output.bias.copy_(torch.cat([(x / x.sum()).log() for x in counts.tensor_split([config.text_ids])]))
    model.ctc_bias[BLANK] = 1.5 - model.output.bias[BLANK]  # about four frames in five


def _with_config(source: Mu2SLAM, config: Mu2SLAMConfig) -> Mu2SLAM:
    """A new language starts as the mean of the known ones."""
    with torch.device("meta"):
        model = Mu2SLAM(config, source.tokenizer)
    known = source.language_embedding.detach()
    new = known.mean(0).expand(len(config.languages) - len(known), -1)
    assign_weights(model, stored_weights(source) | {"language_embedding": torch.cat([known, new])})
    return model


def _codebook(folder: Path) -> tuple[Tensor, dict[str, Any]]:
    """The entries that a contrastive run compares frames with, in its first codebook; and those frames' options."""
    file = folder / starting.PRETRAINING_HEAD
    if not file.is_file() or not isinstance(encoder := zoo.load(folder), Conformer):
        raise CheckpointError(f"{folder}: is not a folder from `zoo-train contrastive`, which has {file.name}")
    head, config = read_safetensors(file)[0], encoder.config
    entries, codebooks = head.get("quantizer.scores.weight"), head.get("quantizer.codebooks")
    if entries is None or codebooks is None or entries.shape[1:] != (config.subsampling * config.mels,):
        raise CheckpointError(f"{file}: has no quantizer for the encoder beside it")
    return entries[: codebooks.shape[1]].clone(), {name: asdict(config)[name] for name in FRAMES}
