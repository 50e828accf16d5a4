"""Augmentation: speed, rooms and noise on the waveform, by torchaudio, and masks on the spectrogram."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo import audio
from zoo.errors import OptionError, reason
from zoo.layers import length_mask, random_spans

from .data.corpus import Corpus
from .settings import AudioSettings


def torchaudio() -> Any:
    """Its functions. Importing it fails in several ways beside a torch that it was not built for."""
    try:
        return import_module("torchaudio.functional")
    except (ImportError, OSError, RuntimeError) as error:
        build = torch.__version__.partition("+")[2] or (f"cu{torch.version.cuda}" if torch.version.cuda else "cpu")
        raise OptionError(
            f"--speeds, --rooms and --noises need torchaudio, which does not import beside torch {torch.__version__} "
            f"({reason(error)}). Install the matching build: pip install --force-reinstall --no-deps torchaudio "
            f"--index-url https://download.pytorch.org/whl/{build.replace('.', '')}; or give --speeds 1 and neither "
            "of the others"
        ) from error


@dataclass(frozen=True)
class Acoustics:
    settings: AudioSettings
    rate: int
    rooms: Corpus | None
    noises: Corpus | None

    def at_any_speed(self, samples: Tensor, rng: np.random.Generator) -> Tensor:
        """Tempo and pitch together (Ko et al., 2015), in whole percent, which keeps the resampler's filter small."""
        percent = round(100 * rng.choice(self.settings.speeds or [1]))
        return samples if percent == 100 else torchaudio().resample(samples, percent, 100)

    def in_any_place(self, samples: Tensor, rng: np.random.Generator) -> Tensor:
        room = self._drawn(self.rooms, self.settings.room_share, rng)
        if room is not None:
            # Starting from the direct sound keeps the speech where it was.
            wet = torchaudio().fftconvolve(samples, room).narrow(0, int(room.abs().argmax()), len(samples))
            samples = wet * samples.norm() / wet.norm().clamp(min=1e-10)
        noise = self._drawn(self.noises, self.settings.noise_share, rng)
        if noise is not None:
            noise = noise[(torch.arange(len(samples)) + int(rng.integers(len(noise)))) % len(noise)]
            decibels = rng.uniform(min(self.settings.noise_decibels), max(self.settings.noise_decibels))
            if noise.norm() > 0:
                samples = torchaudio().add_noise(samples, noise, torch.tensor(decibels))
        return samples

    def _drawn(self, corpus: Corpus | None, share: float, rng: np.random.Generator) -> Tensor | None:
        if corpus is None or rng.random() >= share:
            return None
        (example,) = corpus.read([int(rng.integers(len(corpus)))])
        return sound if (sound := audio.read(example.audio, self.rate)).any() else None


def spec_augment(x: Tensor, lengths: Tensor, frame_seconds: float, settings: AudioSettings) -> Tensor:
    """Zero bands (Park et al., 2019) and patches of [B, F, mels].

    torchaudio's masks would scale with the padded length, and fall on the padding.
    """
    _, frames, mels = x.shape
    span = max(round(settings.mask_seconds / frame_seconds), 1)
    times = random_spans(lengths, frames, settings.mask_share, span, 0)  # [B, F]
    times |= _bands(lengths, frames, settings.time_masks, settings.time_mask_share * lengths)
    bins = torch.full_like(lengths, mels)
    frequencies = _bands(bins, mels, settings.frequency_masks, bins.clamp(max=settings.frequency_mask_bins))
    return x.masked_fill(times[:, :, None] | frequencies[:, None, :], 0)


def _bands(lengths: Tensor, size: int, count: int, widest: Tensor) -> Tensor:
    """[B, size], True in `count` bands within each length."""
    widths = (torch.rand(count, len(lengths), device=lengths.device) * (widest.long() + 1)).long()
    starts = (torch.rand(widths.shape, device=lengths.device) * (lengths - widths + 1)).long()
    inside = length_mask((starts + widths).flatten(), size) & ~length_mask(starts.flatten(), size)
    return inside.view(count, len(lengths), size).any(0)
