"""Transcripts from a Mu2SLAM: its decoder writes the words, and its CTC head times them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from ..decoding import alignment
from ..decoding.search import Hypothesis
from ..errors import TextError
from ..models.mu2slam import BLANK
from ..transcript import Transcript, Word
from ..vocabulary import Vocabulary
from .translation import Direction, SpeechTranslator


class Transcriber(SpeechTranslator):
    """What `ASR` runs for this model."""

    @cached_property
    def vocabulary(self) -> Vocabulary:
        assert self.model.tokenizer is not None
        return Vocabulary(tuple(text.decode(errors="ignore") for text in self.model.tokenizer.spellings), BLANK, " ")

    def _output(self, best: Hypothesis, memory: Tensor) -> Any:
        assert self.model.tokenizer is not None
        logits = self.model.ctc_logits(memory)[:, : len(self.vocabulary)]
        return best, self._words(self.model.tokenizer.decode(best.ids), logits.float().cpu())

    def _words(self, text: str, logits: Tensor) -> tuple[Word, ...]:
        try:
            return alignment.align(logits, text, self.vocabulary, self.frame_seconds).words
        except TextError:  # the two heads disagree, so the words are spread evenly, with no confidence
            edges = np.linspace(0, len(logits) * self.frame_seconds, len(text.split()) + 1).round(3).tolist()
            return tuple(Word(word, *span, 0.0) for word, span in zip(text.split(), pairwise(edges), strict=True))

    def _joined(self, direction: Direction, name: str, windows: Iterator[tuple[int, Any]]) -> Any:
        parts, words = [], list[Word]()
        for frame, (best, own) in (window for window in windows if window[1]):
            at = frame * self.frame_seconds
            parts.append(best)
            words += (replace(word, start=round(at + word.start, 3), end=round(at + word.end, 3)) for word in own)
        found = direction.result(name, parts)
        return Transcript(found.text, tuple(words), found.language)
