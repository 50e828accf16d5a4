"""Every option of every recipe, with defaults for a small data set, and the published settings as presets."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml

from zoo.errors import OptionError, reason

from .options import converted, flag, option

MIN_STEPS = 300  # by default, however little data there is


@dataclass(frozen=True, kw_only=True)
class Settings:
    default_epochs: ClassVar[int] = 10
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    train: tuple[str, ...] = option((), "manifests, Parquet files or folders to learn from", free=True)
    dev: tuple[str, ...] = option((), "the same, to score on; by default any dev partition of --train", free=True)
    init: str = option("", "the model to start from: a catalog name, Hub id, folder, .nemo file or new-SHAPE")
    model_options: dict[str, Any] = option({}, "changes to its config, such as '{depth: 4, dim: 128}'")  # noqa: RUF009
    dropout: float | None = option(None, "one rate for its dropout and layer drop; by default its own", high=0.9)

    max_steps: int | None = option(None, "how many updates to make, in place of --epochs", low=1)
    epochs: float | None = option(None, f"passes over the data; by default enough for {MIN_STEPS} steps", low=1e-6)
    batch_size: int = option(16, "the most examples in one process's pass", low=1, free=True)
    accumulate: int = option(1, "passes in each step", low=1, free=True)

    learning_rate: float = option(1e-3, "at its peak")
    schedule: Literal["linear", "cosine", "noam"] = option("linear", "how it falls after the warm-up")
    warmup: float = option(0.1, "under 1, a share of the run; or else steps, up to a quarter of the run")
    floor: float = option(0.0, "the least learning rate after the warm-up, as a share of the peak", high=1)
    weight_decay: float = option(0.01, "AdamW's, on all but biases and norms", high=1)
    clip: float = option(1.0, "the greatest norm of a step's gradient; 0 for any")

    evaluate_every: int | None = option(None, "steps; by default a tenth of the run, and at least 20", low=1)
    average: int = option(1, "also try the mean of up to this many best checkpoints", low=1, high=100)
    seed: int = option(0, "for the order of the data, new weights, masks and dropout")

    device: str = option("auto", "cpu, cuda, or auto for a GPU if there is one", free=True)
    precision: Literal["float32", "bfloat16", "float16"] = option("float32", "of the products; weights stay float32")
    recompute: bool = option(False, "checkpoint activations: less memory for more time", free=True)
    workers: int | None = option(None, "processes that read data; by default 4 for a GPU, else 0", high=64, free=True)
    save_minutes: float = option(10.0, "between saves of the state, besides those at evaluations", free=True)

    def steps(self, epoch_steps: int) -> int:
        if self.max_steps is not None:
            return self.max_steps
        if self.epochs is not None:
            return math.ceil(self.epochs * epoch_steps)
        return max(self.default_epochs * epoch_steps, MIN_STEPS)


@dataclass(frozen=True, kw_only=True)
class AudioSettings(Settings):
    audio: tuple[str, ...] = option((), "folders that hold the recordings; by default the manifest's", free=True)
    max_seconds: float = option(30.0, "longer recordings are left out, or cut up if any part will do", low=1, high=600)

    mask_share: float = option(0.05, "of the frames to hide, in patches", high=0.9)
    mask_seconds: float = option(0.2, "the length of a patch", low=0.02, high=10)
    time_masks: int = option(0, "SpecAugment's bands across time, on a spectrogram", high=100)
    time_mask_share: float = option(0.05, "the most of a clip that one hides", high=1)
    frequency_masks: int = option(0, "SpecAugment's bands across frequency", high=100)
    frequency_mask_bins: int = option(10, "the most mel bins that one hides")
    speeds: tuple[float, ...] = option((), "play each clip at one of these, such as 0.9 1 1.1", low=0.5, high=2)
    rooms: tuple[str, ...] = option((), "recordings of room responses: files, folders or manifests", free=True)
    room_share: float = option(0.3, "of the clips that get a room", high=1)
    noises: tuple[str, ...] = option((), "recordings of noise: files, folders or manifests", free=True)
    noise_share: float = option(0.5, "of the clips that get noise", high=1)
    noise_decibels: tuple[float, ...] = option((5.0, 20.0), "how far below the speech, from and to", low=-20, high=100)

    @property
    def changes_waveforms(self) -> bool:
        return bool(self.rooms or self.noises or set(self.speeds) - {1})


@dataclass(frozen=True, kw_only=True)
class SpeechSettings(AudioSettings):
    batch_seconds: float = option(80.0, "the most audio in one process's pass, with its padding", low=1, free=True)
    layers: int | None = option(None, "keep only this many of the encoder's lowest layers", low=1)
    freeze: Literal["none", "front", "encoder"] | None = option(None, "by default a pretrained encoder's front end")
    encoder_learning_rate: float | None = option(None, "by default a tenth of --learning-rate, or all if it is new")


@dataclass(frozen=True, kw_only=True)
class CTCSettings(SpeechSettings):
    """Speech to text: a CTC head that spells the data's characters."""

    default_epochs = 20
    presets: ClassVar = {
        "mhubert-fr": {"init": "utter-project/mHuBERT-147", "interface_layers": 3, "final_dropout": 0.3},
    }

    init: str = "facebook/wav2vec2-base-960h"
    batch_size: int = 8
    normalize: Literal["whisper", "case", "none"] = option("whisper", "case keeps punctuation, and none capitals too")
    interface_layers: int | None = option(None, "linear layers before the output; by default as in --init", high=16)
    final_dropout: float | None = option(None, "before the head; by default --dropout, or 0.1", high=0.9)


@dataclass(frozen=True, kw_only=True)
class NLUSettings(Settings):
    """Text to intent and slots: a T5 that writes a tag for each word, and then the intent."""

    presets: ClassVar = {"speech-massive": {"init": "google/mt5-base", "word_rules": False}}

    init: str = "google/flan-t5-small"
    learning_rate: float | None = option(None, "at its peak; by default 5e-4, or 3e-3 for an adapter")  # type: ignore[assignment]
    adapter_rank: int = option(0, "train a low-rank adapter in place of all weights", high=1024)
    prefix: str | None = option(None, "what the model reads before each text; by default as in --init, or 'Annotate: '")
    word_rules: bool = option(True, "ignore case and punctuation, and split words at apostrophes and hyphens")


@dataclass(frozen=True, kw_only=True)
class SLUSettings(SpeechSettings):
    """Speech to intent and slots: a Transformer decoder on a speech encoder."""

    default_epochs = 30
    presets: ClassVar = {
        "slurp": {
            "init": "conformer-ctc-large-en", "layers": 17, "freeze": "none", "pieces": 58,
            "decoder_options": {"depth": 3, "dim": 512, "heads": 8, "inner_dim": 2048, "dropout": 0.0},
            "learning_rate": 3e-4, "encoder_learning_rate": 2e-4, "schedule": "cosine", "warmup": 2000, "floor": 1 / 30,
            "batch_size": 16, "batch_seconds": 480, "epochs": 100,
            "mask_share": 0, "frequency_masks": 2, "frequency_mask_bins": 27, "time_masks": 10, "time_mask_share": 0.05,
        },
    }  # fmt: skip

    init: str = "facebook/wav2vec2-base-960h"
    learning_rate: float = 5e-4
    average: int = 5
    pieces: int = option(256, "the most in a new tokenizer, unless the text has more characters", low=8, high=64_000)
    decoder_options: dict[str, Any] = option({}, "changes to the decoder's config, such as '{depth: 2}'")  # noqa: RUF009
    adapter_rank: int = option(0, "keep the decoder of --init, a Whisper's too, and train an adapter on it", high=1024)
    transcribe: bool | None = option(None, "write each row's text before its meaning; by default as --init does")
    cache: bool = option(False, "freeze the encoder, and keep its output for one augmentation of each clip on disk")


@dataclass(frozen=True, kw_only=True)
class LangIDSettings(SpeechSettings):
    """Speech to its language: a classifier on the statistics of an encoder's frames."""

    presets: ClassVar = {
        "pearlnet": {
            "init": "new-conformer-large", "layers": 9, "freeze": "none", "epochs": 20, "warmup": 0.2,
            "mask_share": 0.5, "mask_seconds": 0.24, "frequency_masks": 4, "speeds": (0.95, 1, 1.05),
        },
    }  # fmt: skip

    init: str = "openai/whisper-base"
    batch_seconds: float = 96.0
    max_seconds: float = 20.0
    schedule: Literal["linear", "cosine", "noam"] = "noam"
    average: int = 5
    frequency_masks: int = 2
    segment_seconds: tuple[float, ...] = option((4.0, 6.0), "from and to; a shorter clip is whole", low=0.2, high=600)
    bottleneck: int = option(256, "the width of a new head's embedding", low=1, high=16_384)
    dev_share: float = option(0.1, "of each language's files to score on, if there is no dev set", high=0.5)


@dataclass(frozen=True, kw_only=True)
class ContrastiveSettings(SpeechSettings):
    """Pre-training of a Conformer on speech with no labels, for the other recipes to start from."""

    default_epochs = 40
    presets: ClassVar = {
        "pearlnet": {
            "init": "new-conformer-large", "learning_rate": 1.4e-3, "schedule": "noam", "warmup": 25_000,
            "max_steps": 400_000, "mask_seconds": 0.48,
        },
    }  # fmt: skip

    init: str = "new-conformer-small"
    max_seconds: float = 15.0
    freeze: Literal["none", "front", "encoder"] | None = "none"
    mask_share: float = 0.5
    groups: int = option(2, "codebooks, each of which gives part of a target", low=1, high=16)
    codes: int = option(300, "in each codebook", low=2, high=65_536)
    projection: int = option(128, "the width in which frames and targets are compared", low=1, high=4096)
    negatives: int = option(100, "the most wrong targets for a frame, from its own clip", low=1)
    temperature: float = option(0.1, "divides the cosines", low=1e-3)
    diversity: float = option(0.1, "the weight of the loss that keeps all codes in use")


MIX = {"speech": 4, "text": 8, "recognition": 1, "speech-translation": 1, "text-translation": 1, "labels": 1}
_FULL_SIZE = {"batch_size": 1, "learning_rate": 3e-4, "schedule": "noam", "warmup": 40_000, "shard": True}


@dataclass(frozen=True, kw_only=True)
class Mu2SLAMSettings(AudioSettings):
    """One encoder-decoder for speech and text: pre-training on any mix of them and their pairs, and fine-tuning."""

    presets: ClassVar = {
        "characters": {"init": "new-mu2slam-characters", "text_span": 20, **_FULL_SIZE},
        "pieces": {"init": "new-mu2slam-pieces", "text_span": 5, **_FULL_SIZE},
    }

    init: str = "new-mu2slam-small"
    batch_size: int = option(8, "one process's pass has this many times the --mix", low=1, free=True)
    shard: bool = option(False, "under torchrun, divide the weights and their moments among the processes", free=True)
    language: str | None = option(None, "of the rows that name none")
    to: str | None = option(None, "the same, for their translations")
    mix: dict[str, Any] = option({}, f"changes to the examples of each kind, which are {MIX}")  # noqa: RUF009
    temperature: float = option(2.0, "1 draws languages by their size, and more evens them out", low=0.1, high=100)

    stage: Literal["pretrain", "direct", "gradual", "noisy"] | None = option(
        None, "pre-training or a way to fine-tune; by default pretrain for a new model, or else direct"
    )
    task: Literal["recognition", "speech-translation", "text-translation", "labels"] | None = option(
        None, "what to fine-tune for; by default all that the data has"
    )
    gradual_share: float = option(0.5, "of the steps, in which gradual fine-tuning learns all tasks", high=1)
    noise: float | None = option(None, "the share of decoder inputs to replace; by default 0.06 if noisy", high=1)

    speech_tokenizer: str = option("", "a folder from the contrastive recipe, for a new model's speech ids", free=True)
    speech_mask: float = option(0.5, "the share of speech that pre-training hides", high=1)
    text_mask: float = option(0.5, "the same, of text", high=1)
    translation_mask: float = option(0.25, "the same, of both sides of a translation", high=1)
    speech_span: float = option(0.4, "seconds that are hidden together", low=0.01, high=10)
    text_span: int = option(3, "tokens that are hidden together", low=1, high=1000)


RECIPES: dict[str, type[Settings]] = {
    "ctc": CTCSettings,
    "nlu": NLUSettings,
    "slu": SLUSettings,
    "langid": LangIDSettings,
    "contrastive": ContrastiveSettings,
    "mu2slam": Mu2SLAMSettings,
}


def resolve(
    recipe: str, preset: str | None, config: str | os.PathLike[str] | None, options: Mapping[str, Any]
) -> Settings:
    """The defaults, then the preset, then the config file, then the options."""
    if recipe not in RECIPES:
        raise OptionError(f"there is no recipe {recipe!r}; choose from {', '.join(RECIPES)}")
    kind, values = RECIPES[recipe], dict[str, Any]()
    if preset is not None and preset not in kind.presets:
        raise OptionError(f"{recipe} has no preset {preset!r}; choose from {', '.join(kind.presets)}")
    for where, given in (("", kind.presets.get(preset or "", {})), (f"{config}: ", _read(config)), ("", options)):
        try:
            checked = _checked(kind, given)
        except OptionError as error:
            raise OptionError(f"{where}{error}") from None
        mappings = {name: values.get(name, {}) | value for name, value in checked.items() if isinstance(value, dict)}
        values |= ({"max_steps": None} if checked.get("epochs") else {}) | checked | mappings
    if not values.get("train"):
        raise OptionError("there is nothing to learn from; give --train")
    return kind(**values)


def _checked(kind: type[Settings], given: Mapping[str, Any]) -> dict[str, Any]:
    known, values = [field.name for field in fields(kind)], {}
    for written, value in given.items():
        if (name := str(written).replace("-", "_")) not in known:
            near = difflib.get_close_matches(name, known, 1)
            raise OptionError(f"this recipe has no option {written!r}" + "".join(f"; is it {flag(n)}?" for n in near))
        values[name] = converted(kind, name, value)
    return values


def _read(config: str | os.PathLike[str] | None) -> Mapping[str, Any]:
    try:
        content = None if config is None else yaml.safe_load(Path(config).read_bytes())
    except OSError as error:
        raise OptionError(f"{config}: {reason(error)}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise OptionError(f"{config}: is not YAML or JSON: {error}") from error
    if not isinstance(content, dict | None):
        raise OptionError(f"{config}: must hold options and values, such as `batch_size: 8`")
    return content or {}
