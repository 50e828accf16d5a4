"""Speech or text to text in a chosen language, or text to a label, with a Mu2SLAM."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import runtime
from ..audio import Audio
from ..audio.windows import Windowing
from ..decoding.choices import Choices
from ..decoding.search import Hypothesis, Options, Request, search
from ..errors import AudioError, OptionError, TextError, ZooError
from ..models.mu2slam import END, SPECIAL, START, Modality, Mu2SLAM
from ..text.normalize import spacing_only
from ..transcript import joined
from .batching import encode_clips, encode_in_groups
from .languages import chosen
from .task import SpeechTask, is_audible, load_model
from .text_task import MAX_PADDING, Query, TextTask, check_length, checked_text, quoted

LABEL = "label"  # in place of a target language
# A decoder that has lost its way would go on to its last position, so the source sets the limit.
TOKENS_PER_SECOND, TOKENS_PER_CHARACTER, SPARE_TOKENS = 40, 3, 16


@dataclass(frozen=True)
class Translation:
    text: str = ""
    """Or the label."""
    language: str | None = None
    """That of the text."""
    score: float = 0.0
    """The log-probability of each token, on average; of a label, in all."""
    truncated: bool = False


class Direction:
    """One call's languages, and its search."""

    def __init__(self, model: Mu2SLAM, language: str | None, to: str | None, beam: int | None) -> None:
        assert model.tokenizer is not None
        self.model, self.tokenizer, config = model, model.tokenizer, model.config
        if language is None and len(config.languages) > 1:
            raise OptionError(f"give the source's language (--language), one of {', '.join(config.languages)}")
        (self.language,) = chosen(None if language is None else [language], config.languages)
        self.labels: dict[tuple[int, ...], str] = {}
        if to == LABEL:
            if not config.labels:
                raise OptionError("this model has learnt no labels")
            self.labels = {(*self.tokenizer.encode(label), END): label for label in config.labels}
        (self.to,) = [self.language] if to in (None, LABEL) else chosen([str(to)], config.languages)
        self.choices = Choices(self.labels) if self.labels else None
        self.options = Options(beam=1 if beam is None else beam, length_penalty=0 if self.labels else 1)

    def request(self, tokens: float) -> Request:
        limit = max(map(len, self.labels), default=int(tokens) + SPARE_TOKENS)
        return Request((START,), min(limit, self.model.config.max_tokens), self.choices)

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.encode(source, self._number(self.language, source.device), lengths)

    def search(self, memory: Tensor, mask: Tensor, requests: list[Request]) -> list[list[Hypothesis]]:
        model, among = self.model, np.r_[END, len(SPECIAL) : len(self.tokenizer)]
        output = runtime.some_outputs(model.output, torch.from_numpy(among).to(memory.device))
        modality = Modality.LABEL if self.labels else Modality.TEXT
        condition = model.condition(self._number(self.to, memory.device), modality)

        def decode(*inputs: Any) -> Tensor:
            return output(model.decoder(*inputs, condition=condition))

        return search(decode, memory, mask, requests, END, self.options, among)

    def result(self, name: str, parts: list[Hypothesis]) -> Translation:
        """From the best hypothesis of each of an input's windows."""
        if not parts:
            return Translation()
        if self.labels:
            return Translation(self.labels[parts[0].ids], None, parts[0].score)
        if truncated := any(part.truncated for part in parts):
            logging.getLogger(__name__).warning("%s: the output reached the length limit", name)
        score = float(np.average([part.score for part in parts], weights=[len(part.ids) for part in parts]))
        return Translation(joined(self.tokenizer.decode(part.ids) for part in parts), self.to, score, truncated)

    def _number(self, language: str, device: torch.device) -> Tensor:
        return torch.tensor([self.model.config.languages.index(language)], device=device)


class Translator:
    model: Any

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, Mu2SLAM) or model.tokenizer is None:
            raise ZooError(f"translation needs a Mu2SLAM that has its tokenizer, not this {type(model).__name__}")
        self.model = model

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> Self:
        """Load a folder or Hub id, and pack it for inference. No Mu2SLAM is public, so there is no default."""
        return cls(runtime.pack(load_model(model, Mu2SLAM, "translation", device, precision)))


class SpeechTranslator(Translator, SpeechTask[Translation]):
    """`SpeechTranslator.load("my-model")("clip.wav", language="fr", to="en").text`. With no `to`, it transcribes."""

    windowing = Windowing(whole=30, size=20, overlap=0)
    min_fill = 0  # the decoder gains from any batch, and the encoder skips the padding

    def __init__(self, model: nn.Module) -> None:
        Translator.__init__(self, model)
        SpeechTask.__init__(self, model, self.model.encoder)

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
        language: str | None = None,
        to: str | None = None,
        beam: int | None = None,
    ) -> Iterator[Translation | AudioError]:
        """A result or an error for each input, in order. A long recording is cut at its pauses."""
        if to == LABEL:
            raise OptionError("labels are learnt from text; transcribe the speech first")
        direction = Direction(self.model, language, to, beam)
        forward, result = partial(self._search, direction), partial(self._joined, direction)
        return self._run(inputs, forward, result, sample_rate, batch_size, progress)

    @torch.inference_mode()
    def _search(self, direction: Direction, waveform: Tensor, lengths: Tensor) -> list[Any]:
        """Each row's output, which is empty for silence, and None where the model gives NaN."""
        outputs: list[Any] = [()] * len(waveform)
        if rows := is_audible(waveform, lengths, self.sample_rate).nonzero()[:, 0].tolist():
            requests = [direction.request(TOKENS_PER_SECOND * n / self.sample_rate) for n in lengths[rows].tolist()]
            memory, mask = encode_clips(direction.encode, waveform[rows], lengths[rows])
            for place, ranked in enumerate(direction.search(memory, mask, requests)):
                outputs[rows[place]] = self._output(ranked[0], memory[place, mask[place]]) if ranked else None
        return outputs

    def _output(self, best: Hypothesis, memory: Tensor) -> Any:
        return best

    def _joined(self, direction: Direction, name: str, windows: Iterator[tuple[int, Any]]) -> Any:
        return direction.result(name, [best for _, best in windows if best])


class TextTranslator(Translator, TextTask[Translation]):
    """`TextTranslator.load("my-model")("bonjour", language="fr", to="en").text`, or `to="label"`."""

    def each(
        self,
        texts: Iterable[str],
        *,
        batch_size: int | None = None,
        language: str | None = None,
        to: str | None = None,
        beam: int | None = None,
    ) -> Iterator[Translation | TextError]:
        """A result or an error for each text, in order, in bounded memory however many there are."""
        if to is None:
            raise OptionError(f"say what to write (--to): a language, or {LABEL!r}")
        direction = Direction(self.model, language, to, beam)

        def plan(text: str) -> Query[Translation] | Translation:
            if not (source := check_length(direction.tokenizer.encode(spacing_only(checked_text(text))), text)):
                return Translation()
            request = direction.request(TOKENS_PER_CHARACTER * len(text))
            return Query(text, source, request, lambda found: direction.result(quoted(text), found[:1]))

        def searched(sources: list[Tensor], requests: list[Request]) -> list[list[Hypothesis]]:
            return direction.search(*encode_in_groups(direction.encode, sources, MAX_PADDING), requests)

        return self._run(texts, plan, searched, direction.options.beam, batch_size)
