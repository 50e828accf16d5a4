"""What `ASR.load()` and `Cascade.load()` listen with when no model is named."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch
from torch import nn

from .. import checkpoint
from ..audio import Audio
from ..audio.spool import Spool
from ..errors import AudioError, CheckpointError
from ..transcript import Transcript
from . import langid
from .asr import ASR
from .langid import Identification, LangID
from .languages import OTHERS
from .router import Router

OTHER_LANGUAGES_MODEL = "openai/whisper-small"  # on French it makes half the errors of the Whisper that identifies
ENGLISH_WORDS, ENGLISH_CONFIDENCE = 3, 0.9
REFUSAL_SECONDS = 2.0
COMMAND_SILENCE = 300  # frames. On commands, 6 s is about as accurate as the usual 30, in a third of the time.


class DefaultASR(ASR):
    """wav2vec 2.0, its `model`, for English, and Whisper for other speech."""

    def __init__(self, device: str | torch.device, precision: str) -> None:
        super().__init__(ASR.load(checkpoint.DEFAULT_MODEL, device=device, precision=precision).model)
        self.identify = LangID.load(device=device, precision=precision)
        self.others: ASR = _OnFirstUse(self.identify.model, partial(ASR.load, device=device, precision=precision))
        self.languages = self.identify.languages

    def each(self, inputs: Iterable[Audio], **options: Any) -> Iterator[Transcript | AudioError]:
        english = ASR(self.model)
        english.windowing, english.languages = self.windowing, ("en",)
        return _EnglishFirst({"en": english, OTHERS: self.others}, self.identify).each(inputs, **options)


class _EnglishFirst(Router):
    def _reconsider(
        self, spool: Spool, found: Identification, identify: Callable[..., Any]
    ) -> Identification | AudioError:
        """Whisper takes a strong accent for another language. wav2vec 2.0 is sure of several words only in English."""
        words = getattr(next(self.routes["en"].each([spool])), "words", ()) if "en" in found.probabilities else ()
        if len(words) >= ENGLISH_WORDS and fmean(word.confidence for word in words) >= ENGLISH_CONFIDENCE:
            return Identification("en", {"en": 1.0})
        return super()._reconsider(spool, found, identify)


class CommandASR(Router):
    """Whisper, for short English or French speech. On commands it makes far fewer errors than wav2vec 2.0."""

    def __init__(self, device: str | torch.device, precision: str) -> None:
        def load(name: str) -> ASR:
            asr: Any = ASR.load(name, device=device, precision=precision)
            asr.model.encoder.config = replace(asr.model.encoder.config, silence=COMMAND_SILENCE)
            return asr

        english = load(langid.DEFAULT_MODEL)
        super().__init__({"en": english, "fr": _OnFirstUse(english.model, load)}, LangID(english.model))

    def _is_unclear(self, found: Identification | AudioError) -> bool:
        is_other = isinstance(found, Identification) and found.language not in (None, *self.routes)
        return is_other or super()._is_unclear(found)

    def _reconsider(
        self, spool: Spool, found: Identification, identify: Callable[..., Any]
    ) -> Identification | AudioError:
        """Only a language that is certain is refused. Of a word or two, Whisper can be certain and wrong."""
        again = super()._reconsider(spool, found, identify)
        if isinstance(again, AudioError) or (spool.seconds >= REFUSAL_SECONDS and not super()._is_unclear(again)):
            return again
        likelier = next((code for code in again.probabilities if code in self.routes), None)
        return again if likelier is None else Identification(likelier, {likelier: 1.0})


class _OnFirstUse(ASR):
    """Stands in for the larger Whisper, which those who bring only English need never download."""

    def __init__(self, smaller: nn.Module, load: Callable[[str], ASR]) -> None:
        super().__init__(smaller)
        self._load = load

    @cached_property
    def loaded(self) -> ASR:
        try:
            return self._load(OTHER_LANGUAGES_MODEL)
        except CheckpointError as error:
            logging.getLogger(__name__).warning("%s; using %s, which makes more errors", error, langid.DEFAULT_MODEL)
            return ASR(self.model)

    def each(self, inputs: Iterable[Audio], **options: Any) -> Iterator[Transcript | AudioError]:
        super().each([], **options)  # a wrong option should fail before the download
        return self.loaded.each(inputs, **options)
