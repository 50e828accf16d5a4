"""Speech to text."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .. import checkpoint, runtime
from ..audio.windows import Windowing, join
from ..decoding import ctc
from ..errors import ZooError
from ..models.heads import CTC
from .task import SpeechTask, is_silent, load_model


class ASR(SpeechTask[ctc.Transcript]):
    """`ASR.load()("talk.m4a").text`. `ASR(model)` runs a model of yours, as it is at each call."""

    model: CTC
    windowing = Windowing(level=True)

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, CTC):
            raise ZooError(f"ASR needs a model with a CTC head, not {type(model).__name__}; see ASR.load")
        super().__init__(model, model.encoder)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> "ASR":
        """Load the default model, or a catalog name, Hub id, folder or .nemo file, and pack it for inference."""
        name = checkpoint.DEFAULT_MODEL if model is None else model
        return cls(runtime.pack(load_model(name, CTC, "transcription", device, precision)))

    def _forward(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        logits, frames = self.model(waveform, lengths)
        silent = is_silent(waveform, lengths)[:, None, None]
        is_blank = torch.arange(logits.shape[-1], device=logits.device) == self.model.vocabulary.blank
        return logits.masked_fill(silent & ~is_blank, -torch.inf), frames

    def _result(self, name: str, windows: Iterator[tuple[int, Tensor]]) -> ctc.Transcript:
        return ctc.greedy(join(windows, ctc.seam), self.model.vocabulary, self.frame_seconds)
