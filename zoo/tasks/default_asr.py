"""What `ASR.load()` gives when no model is named."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import checkpoint
from ..audio import Audio
from ..errors import AudioError
from ..transcript import Transcript
from . import langid
from .asr import ASR
from .languages import OTHERS
from .router import Router


class DefaultASR(ASR):
    """wav2vec 2.0, its `model`, for English. Other speech goes to the Whisper that tells the two apart."""

    def __init__(self, device: str | torch.device, precision: str) -> None:
        super().__init__(ASR.load(checkpoint.DEFAULT_MODEL, device=device, precision=precision).model)
        self.others = ASR.load(langid.DEFAULT_MODEL, device=device, precision=precision)
        self.languages = self.others.languages

    def each(self, inputs: Iterable[Audio], **options: Any) -> Iterator[Transcript | AudioError]:
        english = ASR(self.model)
        english.windowing, english.languages = self.windowing, ("en",)
        return Router({"en": english, OTHERS: self.others}, langid.LangID(self.others.model)).each(inputs, **options)
