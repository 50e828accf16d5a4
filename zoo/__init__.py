"""Readable, fast, pure-PyTorch models for spoken language understanding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import AudioError, CheckpointError, InputError, ManifestError, OptionError, TextError, ZooError

if TYPE_CHECKING:
    from . import audio, export, layers, models, runtime, semantics, testing
    from .audio import Segment
    from .checkpoint import convert, load, save
    from .checkpoint.ngram import load_lm
    from .decoding.alignment import align
    from .decoding.beam import BeamSearch
    from .decoding.fusion import LanguageModel
    from .key_values import Cache
    from .tagging import Tagging
    from .tasks.asr import ASR
    from .tasks.cascade import Cascade
    from .tasks.features import Features
    from .tasks.generator import Generation, Generator
    from .tasks.langid import Identification, LangID
    from .tasks.nlu import NLU, Annotation, Slot, TimedSlot
    from .tasks.router import Router
    from .tasks.slu import SLU, Semantics
    from .tasks.translation import SpeechTranslator, TextTranslator, Translation
    from .tokenizer import Tokenizer
    from .transcript import Transcript, Word
    from .vocabulary import Vocabulary

__version__ = "0.1.0"

__all__ = [
    "ASR",
    "NLU",
    "SLU",
    "Annotation",
    "AudioError",
    "BeamSearch",
    "Cache",
    "Cascade",
    "CheckpointError",
    "Features",
    "Generation",
    "Generator",
    "Identification",
    "InputError",
    "LangID",
    "LanguageModel",
    "ManifestError",
    "OptionError",
    "Router",
    "Segment",
    "Semantics",
    "Slot",
    "SpeechTranslator",
    "Tagging",
    "TextError",
    "TextTranslator",
    "TimedSlot",
    "Tokenizer",
    "Transcript",
    "Translation",
    "Vocabulary",
    "Word",
    "ZooError",
    "align",
    "audio",
    "convert",
    "export",
    "layers",
    "load",
    "load_lm",
    "models",
    "runtime",
    "save",
    "semantics",
    "testing",
]

# Names are imported on first use, so that the models need only torch and `zoo --help` not even that.
_HOMES = {
    "ASR": "tasks.asr",
    "NLU": "tasks.nlu",
    "SLU": "tasks.slu",
    "Annotation": "tasks.nlu",
    "BeamSearch": "decoding.beam",
    "Cache": "key_values",
    "Cascade": "tasks.cascade",
    "Features": "tasks.features",
    "Generation": "tasks.generator",
    "Generator": "tasks.generator",
    "Identification": "tasks.langid",
    "LangID": "tasks.langid",
    "LanguageModel": "decoding.fusion",
    "Router": "tasks.router",
    "Segment": "audio",
    "Semantics": "tasks.slu",
    "Slot": "tasks.nlu",
    "SpeechTranslator": "tasks.translation",
    "Tagging": "tagging",
    "TextTranslator": "tasks.translation",
    "TimedSlot": "tasks.nlu",
    "Tokenizer": "tokenizer",
    "Transcript": "transcript",
    "Translation": "tasks.translation",
    "Vocabulary": "vocabulary",
    "Word": "transcript",
    "align": "decoding.alignment",
    "convert": "checkpoint",
    "load": "checkpoint",
    "load_lm": "checkpoint.ngram",
    "save": "checkpoint",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
