"""Heads that turn any speech encoder into a model for a task."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from ..vocabulary import Vocabulary


class SpeechEncoder(Protocol):
    """What a head asks of the module beneath it."""

    dim: int
    sample_rate: int

    @property
    def hop(self) -> int:
        """Samples from one frame to the next."""

    def __call__(self, waveform: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Samples [B, N] and their lengths [B] -> features [B, T, D] and their lengths [B]."""


@dataclass(frozen=True, kw_only=True)
class CTCConfig:
    interface_layers: int = 0  # Linear + ReLU pairs before the output layer; mHuBERT-147-ASR-fr has 3
    dropout: float = 0.1


class CTC(nn.Module):
    """Scores every token, and the blank, at every frame (Graves et al., 2006)."""

    def __init__(self, encoder: SpeechEncoder, vocabulary: Vocabulary, config: CTCConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or CTCConfig()
        self.vocabulary = vocabulary
        self.encoder = encoder
        self.dropout = nn.Dropout(config.dropout)
        self.interface = nn.ModuleList(nn.Linear(encoder.dim, encoder.dim) for _ in range(config.interface_layers))
        self.output = nn.Linear(encoder.dim, len(vocabulary))

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Samples [B, N] and their lengths [B] -> logits [B, T, V] and their lengths [B]."""
        x, lengths = self.encoder(waveform, lengths)  # [B, T, D]
        x = self.dropout(x)
        for linear in self.interface:
            x = linear(x).relu()
        return self.output(x), lengths
