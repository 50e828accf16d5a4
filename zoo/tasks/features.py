"""Speech to an encoder's layers."""

import os
from collections.abc import Iterable, Iterator
from typing import Self

import torch
from torch import Tensor, nn

from .. import checkpoint, runtime
from ..audio.windows import join
from ..errors import ZooError
from ..layers import checked_layers
from ..models.conformer import Conformer
from ..models.heads import Head
from ..models.hubert import Hubert
from ..models.whisper import Whisper, WhisperEncoder
from .task import SpeechTask


class Features(SpeechTask[dict[str, Tensor]]):
    """Gives `{"layer_6": [T, D], ...}` for the chosen layers, or else the encoder's `{"output": [T, D]}`."""

    model: Hubert | Conformer | WhisperEncoder

    def __init__(self, model: nn.Module, layers: Iterable[int] | None = None) -> None:
        encoder = model.encoder if isinstance(model, Head | Whisper) else model
        if not isinstance(encoder, Hubert | Conformer | WhisperEncoder):
            raise ZooError(f"Features needs a speech encoder, not {type(encoder).__name__}")
        self.layers = None if layers is None else checked_layers(layers, len(encoder.layers))
        super().__init__(encoder, encoder)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        layers: Iterable[int] | None = None,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> Self:
        """Load the default model, or a catalog name, Hub id, folder or .nemo file, and pack it for inference."""
        loaded = checkpoint.load(
            checkpoint.DEFAULT_MODEL if model is None else model, device=device, precision=precision
        )
        return cls(runtime.pack(loaded), layers)

    @property
    def names(self) -> list[str]:
        return ["output"] if self.layers is None else [f"layer_{number}" for number in self.layers]

    def _forward(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.layers is None:
            output, frames = self.model(waveform, lengths)
            return output[:, :, None], frames
        states, frames = self.model.hidden_states(waveform, lengths, layers=self.layers)
        return torch.stack([states[number] for number in self.layers], 2), frames  # [B, T, layers, D]

    def _result(self, name: str, windows: Iterator[tuple[int, Tensor]]) -> dict[str, Tensor]:
        chunks = list(join(windows))
        return {key: torch.cat([chunk[:, index] for chunk in chunks]) for index, key in enumerate(self.names)}
