"""Speech to text."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .. import checkpoint, runtime
from ..audio.windows import Windowing, join
from ..decoding import ctc
from ..errors import CheckpointError, ZooError
from ..layers import centre
from ..models.heads import CTC
from ..models.hubert import Hubert
from .task import SpeechTask

# A model normalises its input, so it would hear letters in rounding noise. This is one step of 16-bit audio.
SILENCE = 2.0**-15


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
        """Load the default model, or a catalog name, Hub id or folder, and pack it for inference."""
        loaded = checkpoint.load(
            checkpoint.DEFAULT_MODEL if model is None else model, device=device, precision=precision
        )
        if not isinstance(loaded, CTC):
            kind = "an encoder with no CTC head, so it gives features but no text"
            raise CheckpointError(f"{model}: is {kind if isinstance(loaded, Hubert) else 'not a speech model'}")
        return cls(runtime.pack(loaded))

    def _forward(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        logits, frames = self.model(waveform, lengths)
        silent = centre(waveform[:, :, None], lengths)[1] < SILENCE**2  # [B, 1, 1]
        is_blank = torch.arange(logits.shape[-1], device=logits.device) == self.model.vocabulary.blank
        return logits.masked_fill(silent & ~is_blank, -torch.inf), frames

    def _result(self, windows: Iterator[tuple[int, Tensor]]) -> ctc.Transcript:
        return ctc.greedy(join(windows, ctc.seam), self.model.vocabulary, self.frame_seconds)
