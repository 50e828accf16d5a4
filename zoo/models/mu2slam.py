"""Mu2SLAM (Cheng et al., 2023): one encoder-decoder for speech and text in many languages.

    mels [B, F, mels] -> Subsampling \\
                                      + position, language, modality -> Conformer layers -> memory [B, S, D]
    text ids [B, S]   -> embedding   /                                                        |
                                                                                              v
    ids [B, T]        -> embedding    + position, language, modality -> Transformer decoder -> logits [B, T, V]

The decoder's language and modality say what it is to write. Its V ids are those of text, and then those of speech.
No code or weights are public; docs/mu2slam.md says which details are the paper's and which are ours.
"""

import re
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import centre, checked_lengths, length_mask, sinusoids, stacked
from ..tokenizer import Tokenizer
from .conformer import Conformer, ConformerConfig
from .transformer import TransformerConfig, TransformerDecoder

UNKNOWN, START, END, BLANK, MASK = SPECIAL = range(5)  # the first of the text ids


class Modality(IntEnum):
    SPEECH = 0
    TEXT = 1
    LABEL = 2  # spelled with text ids, but in no language, so that it means the same whatever the source's


@dataclass(frozen=True, kw_only=True)
class Mu2SLAMConfig(ConformerConfig):
    """The encoder's options, and these. The defaults are the full size, on characters."""

    subsampling_channels: int = 256
    depth: int = 24
    dim: int = 1024
    inner_dim: int = 3072
    kernel: int = 5

    decoder_depth: int = 6
    max_tokens: int = 2048  # how many positions the decoder has
    text_ids: int = 4096
    speech_ids: int = 1024
    languages: tuple[str, ...] = ("en",)
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_ids <= len(SPECIAL) or not self.speech_ids or not self.languages:
            raise ValueError("there must be text ids, speech ids and a language")
        self.for_decoder()

    def for_encoder(self) -> ConformerConfig:
        options = {field.name: getattr(self, field.name) for field in fields(ConformerConfig)}
        return ConformerConfig(**options)

    def for_decoder(self) -> TransformerConfig:
        return TransformerConfig(
            vocabulary_size=self.text_ids + self.speech_ids, start_id=START, end_id=END, max_tokens=self.max_tokens,
            depth=self.decoder_depth, dim=self.dim, heads=self.heads, inner_dim=self.inner_dim,
            pre_norm=True, final_norm=True, dropout=self.dropout,
        )  # fmt: skip


# A batch is of one modality, so batch norm's running statistics would fit neither.
CHARACTERS = Mu2SLAMConfig(conv_norm="layer_norm")
PIECES = replace(CHARACTERS, text_ids=64_000)
SMALL = replace(
    CHARACTERS, subsampling_channels=32, depth=4, dim=144, heads=4, inner_dim=384, decoder_depth=2,
    text_ids=2000, speech_ids=256, attention_dropout=0.0,
)  # fmt: skip


class SpeechTokenizer(nn.Module):
    """[B, F, mels] -> [B, T]: for each of the encoder's frames, the nearest entry of a frozen codebook."""

    def __init__(self, config: Mu2SLAMConfig) -> None:
        super().__init__()
        self.stack = config.subsampling
        self.codebook = nn.Buffer(nn.init.normal_(torch.empty(config.speech_ids, self.stack * config.mels)))

    def forward(self, mels: Tensor) -> Tensor:
        with torch.autocast(mels.device.type, enabled=False):
            # Of entries of length 1, the nearest is the one with the largest product.
            return (stacked(mels.float(), self.stack) @ F.normalize(self.codebook.float(), dim=1).T).argmax(-1)


class Mu2SLAM(nn.Module):
    """`languages` are always [B] or [1], and count in `config.languages`."""

    def __init__(self, config: Mu2SLAMConfig = CHARACTERS, tokenizer: Tokenizer | None = None) -> None:
        super().__init__()
        self.config, self.tokenizer, dim = config, tokenizer, config.dim
        self.speech_tokenizer = SpeechTokenizer(config)
        self.language_embedding = nn.Parameter(torch.empty(len(config.languages), dim))
        self.modality_embedding = nn.Parameter(torch.empty(len(Modality), dim))
        for embedding in (self.language_embedding, self.modality_embedding):
            nn.init.normal_(embedding, std=dim**-0.5 / 2)
        self.encoder = Conformer(config.for_encoder())
        self.decoder = TransformerDecoder(config.for_decoder())  # whose embedding is the encoder's too
        self.output = nn.Linear(dim, config.text_ids + config.speech_ids)
        self.output.weight = self.decoder.embedding.weight
        # Each leads from the encoder to the output layer.
        self.masked_head, self.ctc_head = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.ctc_bias = nn.Parameter(torch.zeros(config.text_ids))
        _initialize(self)

    def forward(
        self, source: Tensor, languages: Tensor, target: Tensor, target_languages: Tensor,
        lengths: Tensor | None = None, modality: Modality = Modality.TEXT,
    ) -> Tensor:  # fmt: skip
        """Samples [B, N] or text ids [B, S], and target ids [B, T] from START on -> logits [B, T, V]."""
        memory, mask = self.encode(source, languages, lengths)
        states = self.decoder(target, memory, mask, condition=self.condition(target_languages, modality))
        return self.logits(states, modality)

    def encode(self, source: Tensor, languages: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Samples [B, N] or text ids [B, S], with their lengths [B] -> the memory [B, S, D] and its mask [B, S]."""
        if source.is_floating_point():
            source, lengths = self.encoder.features(source, checked_lengths(source, lengths))  # [B, F, mels]
        elif lengths is None:
            lengths = torch.full((len(source),), source.shape[1])
        return self.remember(*self.embed(source, languages, lengths.to(source.device)))

    def embed(
        self, source: Tensor, languages: Tensor, lengths: Tensor, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Mels [B, F, mels] or text ids [B, S] -> [B, S, D] and its lengths, with MASK where `hidden` [B, S] is set."""
        table, modality = self.decoder.embedding, Modality.SPEECH if source.ndim == 3 else Modality.TEXT
        if modality == Modality.TEXT:
            x = table(source)
        else:
            if hidden is not None:  # before the convolutions, which would carry a hidden frame to its neighbours
                frames = hidden.repeat_interleave(self.config.subsampling, 1)[:, : source.shape[1]]
                source = source.masked_fill(frames[:, :, None], 0)
            x, lengths = self.encoder.subsampling(source.to(self.modality_embedding.dtype), lengths)
            # Like a text's embeddings: of length 1, and with no part that all positions share.
            x = F.normalize(centre(x, lengths)[0], dim=2, eps=1e-3).to(table.weight.dtype)
        if hidden is not None:
            x = torch.where(hidden[:, :, None], table.weight[MASK], x)
        # The layers know only distances, and the decoder finds its place in the source sooner with positions.
        positions = sinusoids(torch.arange(x.shape[1], device=x.device), x.shape[2]) * x.shape[2] ** -0.5
        return x + positions.to(x.dtype) + self.condition(languages, modality), lengths

    def remember(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The shared encoder, on speech, text, or one after the other: -> the memory [B, S, D] and its mask [B, S]."""
        depth = len(self.encoder.layers)
        return self.encoder.run_layers(x, lengths, [depth])[depth], length_mask(lengths, x.shape[1])

    def condition(self, languages: Tensor, modality: Modality) -> Tensor:
        """[B, 1, D], to be added at every position."""
        language = 0 if modality == Modality.LABEL else self.language_embedding[languages]
        return (self.modality_embedding[modality].expand(len(languages), -1) + language)[:, None]

    def logits(self, states: Tensor, modality: Modality) -> Tensor:
        """[..., D] -> [..., V], where the other modality's ids are impossible, but for the special ones."""
        logits, split = self.output(states), self.config.text_ids
        logits[..., slice(len(SPECIAL), split) if modality == Modality.SPEECH else slice(split, None)] = -torch.inf
        return logits

    def ctc_logits(self, memory: Tensor) -> Tensor:
        """[B, S, D] -> [B, S, text ids], of which BLANK is one."""
        return self.output(self.ctc_head(memory))[..., : self.config.text_ids] + self.ctc_bias

    def speech_ids(self, mels: Tensor) -> Tensor:
        """[B, F, mels] -> [B, S]: what the decoder writes for this speech."""
        return self.config.text_ids + self.speech_tokenizer(mels)


@torch.no_grad()
def _initialize(model: Mu2SLAM) -> None:
    """Each encoder layer starts close to the identity, and the logits close to the output layer's bias."""
    for name, weight in model.named_parameters():
        if re.fullmatch(r"(encoder\.layers\..*\.(down|output)|masked_head|ctc_head)\.\w+", name):
            weight.mul_(0.1)
    model.get_parameter("decoder.norm.weight").fill_(0.3)
