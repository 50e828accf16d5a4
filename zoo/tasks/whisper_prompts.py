"""Whisper's special tokens: how to ask it for a transcript, and what it says of a clip before any text."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..decoding.loops import Loopless
from ..errors import ZooError
from ..key_values import Cache
from ..models.whisper import Whisper

SILENCE_SECONDS = 2  # after a clip, to identify it. Whisper was trained on 30 s in all, which costs far more.
NO_SPEECH = ("<|nospeech|>", "<|nocaptions|>")  # the same token, by its newer and its older name


@dataclass(frozen=True)
class Opening:
    """The decoder's first step, for a batch."""

    state: Tensor  # [B, D]
    languages: Tensor  # logits [B, languages]
    no_speech: Tensor  # probabilities [B]


class Prompts:
    def __init__(self, model: Whisper) -> None:
        if model.tokenizer is None:
            raise ZooError("this Whisper has no tokenizer; save it beside the model")
        self.model, self.tokenizer, self.ids = model, model.tokenizer, model.tokenizer.ids
        # Only a language's token has two or three letters between its marks.
        codes = [token[2:-2] for token in self.tokenizer.special if re.fullmatch(r"<\|[a-z]{2,3}\|>", token)]
        self.languages = tuple(codes) if model.config.multilingual else ("en",)

    def transcribe(self, language: str) -> tuple[int, ...]:
        task = (f"<|{language}|>", "<|transcribe|>") if self.model.config.multilingual else ()
        try:
            return (self.model.config.start_id, *(self.ids[token] for token in (*task, "<|notimestamps|>")))
        except KeyError as missing:
            raise ZooError(f"this Whisper's tokenizer lacks the token {missing}") from None

    def constraint(self) -> Loopless:
        """Text and then the end token, less what the checkpoint suppresses."""
        config = self.model.config
        later = np.ones(config.end_id + 1, bool)
        later[[token for token in config.suppressed if token < config.end_id]] = False
        first = later.copy()
        first[[token for token in config.suppressed_first if token <= config.end_id]] = False
        return Loopless(first.nonzero()[0], later.nonzero()[0], np.array([config.end_id]))

    def glance(self, waveform: Tensor, lengths: Tensor | None = None) -> Opening:
        """The opening, at the cost of the clip's own length."""
        encoder = self.model.encoder
        return self.opening(*self.model.encode(waveform, lengths, SILENCE_SECONDS * encoder.sample_rate // encoder.hop))

    def opening(self, memory: Tensor, mask: Tensor, cache: Cache | None = None) -> Opening:
        start = torch.full((memory.shape[0], 1), self.model.config.start_id, device=memory.device)
        state = self.model.decoder(start, memory, mask, cache)[:, 0]
        logits = self.model.output(state).float().cpu()
        languages = [self.ids[f"<|{code}|>"] for code in self.languages] if self.model.config.multilingual else [0]
        no_speech = logits.softmax(1)[:, [self.ids[token] for token in NO_SPEECH if token in self.ids]].sum(1)
        return Opening(state.float().cpu(), logits[:, languages], no_speech)


def full_scale(waveform: Tensor) -> Tensor:
    """[B, N]. Whisper does not normalise, so floats on the scale of integer PCM are brought down to 1."""
    peak = waveform.abs().amax(1, keepdim=True) if waveform.numel() else waveform.new_zeros(())
    return waveform / torch.where(peak > 4, peak, 1)
