"""Heads that turn any speech encoder into a model for a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..byte_pairs import BytePairTokenizer
from ..layers import centre, check_choices, length_mask
from ..tagging import Tagging
from ..tokenizer import Tokenizer
from ..vocabulary import Vocabulary
from .transformer import TransformerConfig, TransformerDecoder


class SpeechEncoder(Protocol):
    """What a head asks of the module beneath it. One that takes only so much audio also has `max_samples`."""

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


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig:
    pooling: Literal["statistics", "mean"] = "statistics"  # the mean and the standard deviation, or the mean alone
    widths: tuple[int, ...] = (256,)  # of the hidden layers; the last gives the embedding
    angular: bool = False  # the output layer has no bias, and its input has length 1

    def __post_init__(self) -> None:
        check_choices(self)
        if not 0 < len(self.widths) <= 16 or min(self.widths) < 1:
            raise ValueError("a classifier has 1 to 16 hidden layers, of positive width")


class Classifier(nn.Module):
    """One label for a whole utterance, from its frames' statistics (Snyder et al., 2018)."""

    def __init__(self, encoder: SpeechEncoder, labels: Sequence[str], config: ClassifierConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ClassifierConfig()
        self.labels = tuple(labels)
        self.encoder = encoder
        sizes = (encoder.dim * (2 if config.pooling == "statistics" else 1), *config.widths)
        self.hidden = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width, affine=False) for width in config.widths)
        self.output = nn.Linear(sizes[-1], len(self.labels), bias=not config.angular)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Samples [B, N] and their lengths [B] -> logits [B, labels]."""
        return self.classify(self.embed(waveform, lengths))

    def embed(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        """-> [B, width]: the last hidden layer, before its ReLU."""
        x = self.pool(*self.encoder(waveform, lengths))
        for number, (linear, norm) in enumerate(zip(self.hidden, self.norms, strict=True)):
            x = norm(linear(x.relu() if number else x))
        return x

    def pool(self, x: Tensor, lengths: Tensor) -> Tensor:
        """[B, T, D] -> [B, 2D] or [B, D]."""
        count = lengths.clamp(min=1)[:, None]
        mean = x.float().masked_fill(~length_mask(lengths, x.shape[1])[:, :, None], 0).sum(1) / count
        if self.config.pooling == "mean":
            return mean.to(x.dtype)
        variance = centre(x, lengths)[1][:, 0] * count / (count - 1).clamp(min=1)
        return torch.cat([mean, variance.clamp(min=1e-10).sqrt()], 1).to(x.dtype)

    def classify(self, embedding: Tensor) -> Tensor:
        x = embedding.relu()
        return self.output(F.normalize(x, dim=1) if self.config.angular else x)


class Seq2Seq(nn.Module):
    """A Transformer decoder that writes what it hears as tokens, such as an intent and its slots."""

    def __init__(
        self, encoder: SpeechEncoder, config: TransformerConfig, tokenizer: Tokenizer | BytePairTokenizer | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.tokenizer, self.tagging = tokenizer, Tagging()  # for the tasks; they are saved with the weights
        self.encoder = encoder
        self.bridge = nn.Identity() if encoder.dim == config.dim else nn.Linear(encoder.dim, config.dim)
        self.decoder = TransformerDecoder(config)
        self.output = nn.Linear(config.dim, config.vocabulary_size, bias=not config.tied)
        if config.tied:
            self.output.weight = self.decoder.embedding.weight

    def forward(self, waveform: Tensor, target: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Samples [B, N] with their lengths [B], and target ids [B, T] from `start_id` on -> logits [B, T, V]."""
        return self.output(self.decoder(target, *self.encode(waveform, lengths)))

    def encode(self, waveform: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """-> the memory [B, S, D] and its mask [B, S]."""
        x, lengths = self.encoder(waveform, lengths)
        return self.bridge(x), length_mask(lengths, x.shape[1])


Head = CTC | Classifier | Seq2Seq
