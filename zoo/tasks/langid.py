"""Speech to its language."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from .. import runtime
from ..audio import Audio
from ..audio.windows import Windowing
from ..errors import AudioError, OptionError, ZooError
from ..models.heads import Classifier
from .task import SpeechTask, is_audible, load_model


@dataclass(frozen=True)
class Identification:
    language: str | None = None
    """None for silence."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """Of each candidate, highest first. They sum to 1."""
    embedding: Tensor | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class _Heard:
    """One window."""

    seconds: float  # 0 for silence
    logits: Tensor
    embedding: Tensor


class LangID(SpeechTask[Identification]):
    """`LangID.load("model.nemo")("clip.ogg", languages=["en", "fr"]).language`."""

    model: Classifier
    windowing = Windowing(overlap=0.1)

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, Classifier):
            raise ZooError(f"LangID needs a model with a Classifier head, not {type(model).__name__}")
        super().__init__(model, model.encoder)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> "LangID":
        """Load a catalog name, Hub id, folder or .nemo file, and pack it for inference."""
        return cls(runtime.pack(load_model(model, Classifier, "language ID", device, precision)))

    @property
    def languages(self) -> tuple[str, ...]:
        return self.model.labels

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
        languages: Iterable[str] | str | None = None,
    ) -> Iterator[Identification | AudioError]:
        """A result or an error for each input, in order. `languages` are the candidates, by default all."""
        result = partial(self._identification, self._candidates(languages))
        return self._run(inputs, self._hear, result, sample_rate, batch_size, progress)

    def _candidates(self, languages: Iterable[str] | str | None) -> list[int]:
        if languages is None:
            return list(range(len(self.languages)))
        known = {code.lower(): index for index, code in enumerate(self.languages)}
        known |= {code: index for index, code in enumerate(self.languages)}
        codes = [str(code).strip() for code in (languages.split(",") if isinstance(languages, str) else languages)]
        if (unknown := [code for code in codes if code not in known and code.lower() not in known]) or not codes:
            problem = f"does not know {', '.join(map(repr, unknown))}" if codes else "was given no candidates"
            raise OptionError(f"the model {problem}; its languages are {', '.join(self.languages)}")
        return sorted({known[code if code in known else code.lower()] for code in codes})

    def _hear(self, waveform: Tensor, lengths: Tensor) -> list[_Heard | None]:
        embeddings = self.model.embed(waveform, lengths)
        logits = self.model.classify(embeddings).float().cpu()
        seconds = (lengths * is_audible(waveform, lengths, self.sample_rate) / self.sample_rate).tolist()
        rows = map(_Heard, seconds, logits, embeddings.float().cpu())
        return [None if row.logits.isnan().any() else row for row in rows]

    def _identification(
        self, candidates: list[int], name: str, windows: Iterator[tuple[int, _Heard]]
    ) -> Identification:
        """A long recording gets the mean of its windows' probabilities, so a mixed one shows each language's share."""
        seconds, probabilities, embedding = 0.0, torch.zeros(()), torch.zeros(())
        for _, window in windows:
            seconds += window.seconds
            probabilities = probabilities + window.seconds * window.logits[candidates].softmax(0)
            embedding = embedding + window.seconds * window.embedding
        if not seconds:
            return Identification()
        shares = zip((self.languages[index] for index in candidates), (probabilities / seconds).tolist(), strict=True)
        ranked = dict(sorted(shares, key=lambda pair: -pair[1]))
        return Identification(next(iter(ranked)), ranked, embedding / seconds)
