"""Speech to its language."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from .. import runtime
from ..audio import Audio
from ..audio.windows import Windowing
from ..errors import AudioError, CheckpointError, ZooError
from ..models.heads import Classifier
from ..models.whisper import Whisper
from .languages import Languages, chosen
from .task import SpeechTask, is_audible, load_model
from .whisper_prompts import Prompts, full_scale

DEFAULT_MODEL = "openai/whisper-base"
SURE = 0.8


@dataclass(frozen=True)
class Identification:
    language: str | None = None
    """None for silence."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """Of each candidate, highest first. They sum to 1."""
    embedding: Tensor | None = field(default=None, repr=False, compare=False)
    heard: tuple[str, ...] = ()
    """Each language that the model is sure of in some window, in order. A mixed recording has several."""


@dataclass(frozen=True)
class _Window:
    """One window."""

    seconds: float  # 0 for silence
    speech: float  # the probability that it is not mere noise
    logits: Tensor
    embedding: Tensor


class LangID(SpeechTask[Identification]):
    """`LangID.load()("clip.ogg", languages=["en", "fr"]).language`."""

    model: Classifier | Whisper
    windowing = Windowing(overlap=0.1)

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, Classifier | Whisper):
            raise ZooError(f"LangID needs a Whisper or a model with a Classifier head, not {type(model).__name__}")
        super().__init__(model, model.encoder)
        if isinstance(model, Whisper):
            if not model.config.multilingual:
                raise ZooError("LangID needs a multilingual Whisper, and this one knows only English")
            self.windowing = Windowing(whole=12, size=10, overlap=0)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> Self:
        """Load the default model, or a catalog name, Hub id, folder or .nemo file, and pack it for inference."""
        name = DEFAULT_MODEL if model is None else model
        loaded = runtime.pack(load_model(name, (Classifier, Whisper), "language ID", device, precision))
        try:
            return cls(loaded)
        except ZooError as error:
            raise CheckpointError(f"{name}: {error}") from error

    @property
    def languages(self) -> tuple[str, ...]:
        return Prompts(self.model).languages if isinstance(self.model, Whisper) else self.model.labels

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
        languages: Languages | None = None,
        thorough: bool = False,
    ) -> Iterator[Identification | AudioError]:
        """A result or an error for each input, in order. `languages` are the candidates, by default all.

        `thorough` pads each window to 30 s for Whisper, as in its training. On a short clip that is ten times the work.
        """
        result = partial(self._identification, chosen(languages, self.languages))
        return self._run(inputs, partial(self._hear, thorough), result, sample_rate, batch_size, progress)

    def _hear(self, thorough: bool, waveform: Tensor, lengths: Tensor) -> list[_Window | None]:
        seconds = (lengths * is_audible(waveform, lengths, self.sample_rate) / self.sample_rate).cpu()
        if isinstance(self.model, Whisper):
            prompts, clips = Prompts(self.model), (full_scale(waveform), lengths)
            opening = prompts.opening(*self.model.encode(*clips)) if thorough else prompts.glance(*clips)
            logits, embeddings, speech = opening.languages, opening.state, 1 - opening.no_speech
        else:
            embeddings = self.model.embed(waveform, lengths)
            logits, speech = self.model.classify(embeddings).float().cpu(), torch.ones(len(waveform))
        rows = map(_Window, seconds.tolist(), speech.tolist(), logits, embeddings.float().cpu())
        return [None if row.logits.isnan().any() else row for row in rows]

    def _identification(
        self, candidates: list[str], name: str, windows: Iterator[tuple[int, _Window]]
    ) -> Identification:
        """A long recording gets the mean of its windows' probabilities, so a mixed one shows each language's share."""
        places = list(map(self.languages.index, candidates))
        seconds, probabilities, embedding, heard = 0.0, torch.zeros(()), torch.zeros(()), []
        for _, window in windows:
            weight, own = window.seconds * max(window.speech, 1e-3), window.logits[places].softmax(0)
            seconds += weight
            probabilities = probabilities + weight * own
            embedding = embedding + weight * window.embedding
            if weight and window.speech * own.max() >= SURE:
                heard.append(candidates[int(own.argmax())])
        if not seconds:
            return Identification()
        shares = zip(candidates, (probabilities / seconds).tolist(), strict=True)
        ranked = dict(sorted(shares, key=lambda pair: -pair[1]))
        return Identification(next(iter(ranked)), ranked, embedding / seconds, tuple(dict.fromkeys(heard)))
