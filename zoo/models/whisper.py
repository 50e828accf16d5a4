"""Whisper (Radford et al., 2022): a Transformer encoder under our Transformer decoder.

    waveform [B, N], and silence up to 30 s
      -> LogMel               a frame every 10 ms                        [B, 2T, mels]
      -> two convolutions     to a frame every 20 ms, plus positions     [B, T, D]
      -> EncoderLayer ...     pre-norm
      -> TransformerDecoder   start, language, task, then the text       [B, tokens, D]

An utterance gives the same output alone as in any batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..byte_pairs import BytePairTokenizer
from ..layers import Attention, Conv1d, FeedForward, checked_layers, checked_lengths, length_mask, mel_filters
from .transformer import TransformerConfig, TransformerDecoder


@dataclass(frozen=True, kw_only=True)
class WhisperConfig:
    """The defaults are the multilingual Base."""

    sample_rate: int = 16_000
    window: int = 400  # in samples, as is the next
    window_hop: int = 160
    mels: int = 80
    max_frames: int = 1500  # 30 s
    # Frames of silence after a clip, as far as they fit. Whisper was trained with all; a new head needs none.
    silence: int = 1500
    tail: int = 0  # frames of silence before those, which count as part of the clip

    encoder_depth: int = 6
    decoder_depth: int = 6
    dim: int = 512
    heads: int = 8
    inner_dim: int = 2048
    dropout: float = 0.0

    vocabulary_size: int = 51_865
    tied: bool = True  # the output layer is the embedding
    start_id: int = 50_258
    end_id: int = 50_257
    max_tokens: int = 448
    multilingual: bool = True  # or else English only, with no language or task in the prompt
    suppressed: tuple[int, ...] = ()  # ids that a transcript never has, such as brackets and musical notes
    suppressed_first: tuple[int, ...] = ()  # and those that it never starts with
    alignment_heads: tuple[tuple[int, ...], ...] = ()  # (layer, head) of the cross-attention that follows the speech

    def __post_init__(self) -> None:
        sizes = (self.sample_rate, self.window_hop, self.mels, self.max_frames, self.encoder_depth, self.dim - 2)
        if min(sizes) < 1 or not 0 < self.window <= 4 * self.window_hop or self.window % 2:
            raise ValueError("sizes must be positive, and the window even and no longer than four hops")
        if any(len(pair) != 2 for pair in self.alignment_heads):
            raise ValueError("each alignment head is a layer and a head")
        self.decoder()  # which checks the rest

    def decoder(self) -> TransformerConfig:
        return TransformerConfig(
            vocabulary_size=self.vocabulary_size, start_id=self.start_id, end_id=self.end_id,
            max_tokens=self.max_tokens, learned_positions=True, embedding_norm=False,
            depth=self.decoder_depth, dim=self.dim, heads=self.heads, inner_dim=self.inner_dim,
            activation="gelu", key_bias=False, pre_norm=True, final_norm=True, dropout=self.dropout,
        )  # fmt: skip


BASE = WhisperConfig()
TINY = replace(BASE, encoder_depth=4, decoder_depth=4, dim=384, heads=6, inner_dim=1536)
SMALL = replace(BASE, encoder_depth=12, decoder_depth=12, dim=768, heads=12, inner_dim=3072)


class LogMel(nn.Module):
    """[B, N] -> [B, N / hop, mels], about -1 to 1. It works in float32, as power spectra overflow float16."""

    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, waveform: Tensor) -> Tensor:
        config, device = self.config, waveform.device
        window = torch.hann_window(config.window, device=device)
        filters = mel_filters(config.mels, config.window, config.sample_rate).to(device)
        with torch.autocast(device.type, enabled=False):
            spectra = torch.stft(waveform.float(), config.window, config.window_hop, window=window, return_complex=True)
            spectra = spectra.mT[:, :-1]  # [B, F, bins]
            x = ((spectra.real.square() + spectra.imag.square()) @ filters.T).clamp(min=1e-10).log10()
        return (x.maximum(x.amax((1, 2), keepdim=True) - 8) + 4) / 4  # nothing is more than 80 dB below the peak


class EncoderLayer(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.attention = Attention(config.dim, config.heads, 0.0, key_bias=False)
        self.attention_norm = nn.LayerNorm(config.dim)
        self.feed_forward = FeedForward(config.dim, config.inner_dim, 0.0)
        self.feed_forward_norm = nn.LayerNorm(config.dim)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), mask))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class WhisperEncoder(nn.Module):
    def __init__(self, config: WhisperConfig = BASE) -> None:
        super().__init__()
        self.config = config
        self.features = LogMel(config)
        self.convs = nn.ModuleList([Conv1d(config.mels, config.dim, 3), Conv1d(config.dim, config.dim, 3, stride=2)])
        self.positions = nn.Buffer(torch.empty(config.max_frames, config.dim))
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_depth))
        self.norm = nn.LayerNorm(config.dim)

        self.dim, self.sample_rate, self.hop = config.dim, config.sample_rate, 2 * config.window_hop
        self.max_samples = config.max_frames * self.hop
        if not self.positions.is_meta:  # a model on the meta device is about to get a checkpoint's weights
            angles = torch.arange(config.max_frames)[:, None] * torch.logspace(0, -4, config.dim // 2)
            self.positions.copy_(torch.cat([angles.sin(), angles.cos()], 1))

    def forward(
        self, waveform: Tensor, lengths: Tensor | None = None, silence: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Samples [B, N] and their lengths [B] -> features [B, T, D], and how many come before the silence [B]."""
        last = len(self.layers)
        states, frames = self.hidden_states(waveform, lengths, silence, layers=[last])
        return self.norm(states[last]), frames

    def hidden_states(
        self, waveform: Tensor, lengths: Tensor | None = None, silence: int | None = None, *,
        layers: Iterable[int] | None = None,
    ) -> tuple[dict[int, Tensor], Tensor]:  # fmt: skip
        """The chosen layers' outputs [B, T, D], by default all, and their lengths. Layer 0 is their input."""
        chosen, lengths = checked_layers(layers, len(self.layers)), checked_lengths(waveform, lengths)
        if (samples := waveform.shape[1]) > self.max_samples:
            raise ValueError(f"this encoder takes up to {self.max_samples} samples, not {samples}")
        frames = ((lengths + self.hop - 1) // self.hop + self.config.tail).clamp(max=self.config.max_frames)
        heard, size = self.with_silence(frames, silence), self.size_for(samples, silence)

        # One frame to spare, where it fits, keeps the spectrogram's mirrored edge from a clip that ends near it.
        waveform = waveform.masked_fill(~length_mask(lengths, samples), 0)
        x = self.features(F.pad(waveform, (0, min((size + 1) * self.hop, self.max_samples) - samples)))
        x = x.narrow_copy(1, 0, 2 * size).to(self.positions.dtype)  # a view would tie an exported graph to short clips
        padding = ~length_mask(2 * heard, 2 * size)[:, :, None]
        for conv in self.convs:  # past its end a row must meet zeros, as it would alone
            x = F.gelu(conv(F.pad(x.masked_fill(padding, 0), (0, 0, 1, 1))))  # [B, 2T, D], then [B, T, D]
        x, mask = self.dropout(x + self.positions[:size]), length_mask(heard, size)

        states = {0: x} if 0 in chosen else {}
        for number, layer in enumerate(self.layers[: max(chosen)], start=1):
            x = layer(x, mask)
            if number in chosen:
                states[number] = x
        return states, frames

    def with_silence(self, frames: Tensor, silence: int | None = None) -> Tensor:
        """How many frames the layers attend to."""
        return (frames + self._silence(silence)).clamp(1, self.config.max_frames)

    def size_for(self, samples: int, silence: int | None = None) -> int:
        """T, for a batch of this many samples."""
        size = (samples + self.hop - 1) // self.hop + self.config.tail + self._silence(silence)
        return max(min(size, self.config.max_frames), 1)

    def _silence(self, frames: int | None) -> int:
        return self.config.silence if frames is None else frames


class Whisper(nn.Module):
    def __init__(self, config: WhisperConfig = BASE, tokenizer: BytePairTokenizer | None = None) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer  # for the tasks; it is saved with the weights
        self.encoder = WhisperEncoder(config)
        self.decoder = TransformerDecoder(config.decoder())
        self.output = nn.Linear(config.dim, config.vocabulary_size, bias=False)
        if config.tied:
            self.output.weight = self.decoder.embedding.weight

    def forward(self, waveform: Tensor, target: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Samples [B, N] with their lengths [B], and target ids [B, T] from `start_id` on -> logits [B, T, V]."""
        return self.output(self.decoder(target, *self.encode(waveform, lengths)))

    def encode(
        self, waveform: Tensor, lengths: Tensor | None = None, silence: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """-> the memory [B, S, D] and its mask [B, S]. The decoder attends to the silence too."""
        memory, frames = self.encoder(waveform, lengths, silence)
        return memory, length_mask(self.encoder.with_silence(frames, silence), memory.shape[1])
