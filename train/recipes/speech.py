"""What the recipes for speech share: the encoder and its frozen parts, recordings, and augmentation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from zoo.errors import OptionError, ZooError
from zoo.models.hubert import Hubert
from zoo.text import manifest
from zoo.text.manifest import Record

from .. import augment, starting
from ..data.batches import Batch, Loader, Plan
from ..data.clips import Clips
from ..data.corpus import Corpus, Example
from ..data.recordings import Recordings, pieces
from ..folder import RunFolder
from ..settings import AudioSettings, SpeechSettings
from ..wrapping import wrapped
from .base import Recipe, Sums

NOISE_SECONDS = 30  # the most of a recording of noise that is decoded for one clip


class AudioRecipe(Recipe):
    """Finds, loads and augments recordings."""

    columns: ClassVar[Sequence[str]] = manifest.AUDIO_FIELDS
    segment_seconds: tuple[float, ...] = ()  # from and to, if any part of a recording will do

    settings: AudioSettings

    def __init__(self, settings: AudioSettings, rate: int, encoder_seconds: float) -> None:
        super().__init__(settings)
        if settings.changes_waveforms:
            augment.torchaudio()  # fail before the data is read
        if not settings.noise_decibels:
            raise OptionError("--noise-decibels needs a number, or two")
        self.rate, self.encoder_seconds = rate, encoder_seconds
        self.max_seconds = min(settings.max_seconds, encoder_seconds)
        self.recordings = Recordings(settings.audio)

    def too_long(self, seconds: float) -> str | None:
        if seconds > self.max_seconds:
            return f"lasts {seconds:.1f} s, and the limit is {self.max_seconds:g} (--max-seconds)"
        return None

    def in_pieces(self, record: Record, target: object, seconds: float) -> Iterator[Example | ZooError]:
        """For recipes that take any part of a recording. Only a measured length is good enough to cut by."""
        for found in self.recordings.examples(record, target, sure_above=seconds):
            yield from [found] if isinstance(found, ZooError) else pieces(found, seconds)

    def loader(self, corpus: Corpus, folder: RunFolder) -> Loader:
        def sounds(paths: tuple[str, ...], parse: Any) -> Corpus | None:
            return folder.reader.read(paths, self.columns, parse)[0] if paths else None

        self.recordings = Recordings((), min_seconds=1e-3)
        rooms = sounds(self.settings.rooms, partial(self.recordings.examples, target=None))
        noises = sounds(self.settings.noises, partial(self.in_pieces, target=None, seconds=NOISE_SECONDS))
        acoustics = (
            augment.Acoustics(self.settings, self.rate, rooms, noises) if self.settings.changes_waveforms else None
        )
        # A length may have been guessed, and a clip may be slowed down.
        limit = min(2 * self.max_seconds, self.encoder_seconds)
        return Clips(corpus, self.settings.seed, self.rate, limit, acoustics, self.segment_seconds)


class SpeechRecipe(AudioRecipe):
    """Trains a head on any speech encoder."""

    settings: SpeechSettings

    def __init__(self, settings: SpeechSettings) -> None:
        encoder, source = starting.speech_encoder(settings)
        super().__init__(settings, encoder.sample_rate, getattr(encoder, "max_samples", math.inf) / encoder.sample_rate)
        self.encoder, self.is_new = encoder, source is None
        vars(self)["source"] = source  # not a part of this module; `build` may take over its head
        self.freeze(settings.freeze or ("none" if self.is_new else "front"))

    def freeze(self, part: str) -> None:
        self.frozen = {"none": [], "front": starting.front_end(self.encoder), "encoder": [self.encoder]}[part]  # type: ignore[assignment]
        for module in self.frozen:
            module.requires_grad_(False)

    def take_source(self) -> Any:
        """The model that the encoder came from, if any. It is given once, which frees its memory."""
        return vars(self).pop("source")

    def plan(self, corpus: Corpus, processes: int) -> Plan:
        budget = self.settings.batch_seconds * self.settings.accumulate * processes
        lengths = corpus.lengths.clip(max=max(self.segment_seconds, default=math.inf))
        return replace(self.plain_plan(corpus, processes), lengths=lengths, budget=budget)

    def learning_rates(self) -> dict[nn.Parameter, float]:
        rate = self.settings.encoder_learning_rate
        rate = self.settings.learning_rate * (1 if self.is_new else 0.1) if rate is None else rate
        return super().learning_rates() | {weight: rate for weight in self.encoder.parameters() if weight.requires_grad}

    def forward(self, batch: Batch) -> Sums:
        with wrapped(self._spectrograms(), partial(self._masked, batch.lengths)):
            return super().forward(batch)

    def _spectrograms(self) -> Iterable[nn.Module]:
        return () if isinstance(self.encoder, Hubert) or not self.training else [self.encoder.features]

    def _masked(self, samples: Tensor, forward: Any, *inputs: Tensor) -> Any:
        found, hop = forward(*inputs), forward.__self__.config.window_hop
        if isinstance(found, Tensor):  # Whisper's comes without lengths
            return augment.spec_augment(found, samples // hop, hop / self.rate, self.settings)
        return augment.spec_augment(found[0], found[1], hop / self.rate, self.settings), found[1]
