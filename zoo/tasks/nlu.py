"""Text to intent and slots."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import nn

from .. import runtime
from ..decoding.search import Hypothesis, Options, Request
from ..decoding.tags import LabelGrammar, OpenGrammar
from ..errors import CheckpointError, TextError, ZooError
from ..tagging import OUTSIDE, Part, fitted, runs
from ..transcript import Transcript, Word
from .text_task import Query, T5Task, checked_text, load_t5, quoted

DEFAULT_MODEL = "nlu-en-fr"
MAX_WORDS = 500
# A model that miscounts shows it only at the end, where forcing the count would cost the intent.
RESCUE_BEAM = 4
PASS_SIZE = 128  # most tags are OUTSIDE, so drafts pay even in a large batch
_ABBREVIATION = re.compile(r"(?<![^\W\d])[^\W\d]\.[^\W\d]$")  # a.m. and U.S. keep their last full stop


@dataclass(frozen=True)
class Slot:
    type: str
    value: str
    """As it stands in the user's text."""


@dataclass(frozen=True)
class TimedSlot(Slot):
    start: float
    """Seconds from the start of the recording."""
    end: float


@dataclass(frozen=True)
class Annotation:
    text: str
    intent: str | None = None
    slots: tuple[Slot, ...] = ()
    tags: tuple[str, ...] = ()
    """One for each of `text.split()`."""
    raw: str = ""
    """The decoder's string: a tag for each word as the model read them, then the intent."""
    truncated: bool = False
    """The model did not end by itself. That takes `unconstrained`, or a model with no label set."""
    words: tuple[Word, ...] = ()
    """With their times, if the text came from speech."""
    language: str | None = None
    """The transcript's."""


class NLU(T5Task[Annotation]):
    """`NLU.load()("wake me at five am").intent`. It also takes a `Transcript`, and then times its slots."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._built: tuple[object, LabelGrammar | OpenGrammar] | None = None
        self._grammar()  # a label that cannot be spelled should fail now

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> Self:
        """Load the default model, or a catalog name, Hub id or folder, and pack it for inference."""
        model = DEFAULT_MODEL if model is None else model
        loaded = load_t5(model, "tagging", device, precision)
        # With a label set, only a few rows of the output layer are read.
        runtime.pack(loaded, leave=[loaded.output] if loaded.tagging.intents else [])
        try:
            return cls(loaded)
        except ZooError as error:
            raise CheckpointError(f"{model}: {error}") from error

    def each(
        self,
        texts: Iterable[str | Transcript],
        *,
        batch_size: int | None = None,
        beam: int = 1,
        unconstrained: bool = False,
    ) -> Iterator[Annotation | TextError]:
        """A result or an error for each text, in order, in bounded memory however many there are.

        `unconstrained` decodes as the original does, so the labels and their number may be anything.
        """
        grammar = None if unconstrained else self._grammar()
        options, among = Options(beam=beam), None
        if isinstance(grammar, LabelGrammar):
            # Valid outputs all have as many labels, so none should gain from being spelled in more pieces.
            options = Options(beam=beam, length_penalty=0.0, rescue_beam=RESCUE_BEAM, pass_size=PASS_SIZE)
            among = grammar.among if beam == 1 else None  # a chosen beam ranks by the whole output layer
        return self._run(texts, partial(self._plan, grammar), partial(self._searched, options, among), beam, batch_size)

    def _grammar(self) -> LabelGrammar | OpenGrammar:
        tagging, tokenizer, end = key = self.model.tagging, self.tokenizer, self.model.config.end_id
        if self._built is None or self._built[0] != key:
            self._built = key, LabelGrammar(tagging, tokenizer, end) if tagging.intents else OpenGrammar(tokenizer, end)
        return self._built[1]

    def _plan(
        self, grammar: LabelGrammar | OpenGrammar | None, given: str | Transcript
    ) -> Query[Annotation] | Annotation:
        heard = given if isinstance(given, Transcript) else Transcript(given, ())
        text, timed = checked_text(heard.text), heard.spaced_words()
        if len(words := text.split()) > MAX_WORDS:
            raise TextError(f"{quoted(text)}: has {len(words):,} words, and the limit is {MAX_WORDS}")
        if timed and [word.word for word in timed] != words:
            raise TextError(f"{quoted(text)}: the transcript's timed words are not those of its text")
        # The model cannot tag what the tokenizer drops, as it does some stray control characters.
        parts = [part for part in self.model.tagging.parts(words) if self.tokenizer.encode(part.text)]
        if len(parts) > 2 * MAX_WORDS:
            raise TextError(f"{quoted(text)}: splits into {len(parts):,} words, and the limit is {2 * MAX_WORDS:,}")
        blank = Annotation(text, tags=(OUTSIDE,) * len(words), words=timed, language=heard.language)
        if not parts:
            return blank

        start = (self.model.config.start_id,)
        if grammar is None:
            request = Request(start, max(512, 16 * len(parts)))
        else:
            request = Request(start, grammar.max_tokens(len(parts)), grammar.start(len(parts)))
        source = self._source(self.model.tagging.prompt(parts), text)
        return Query(text, source, request, partial(self._annotation, blank, parts, grammar))

    def _annotation(
        self, blank: Annotation, parts: list[Part], grammar: LabelGrammar | OpenGrammar | None, found: list[Hypothesis]
    ) -> Annotation:
        raw, truncated = self.tokenizer.decode(found[0].ids), found[0].truncated
        labels = raw.split()
        intent = labels.pop() if labels and not truncated else None
        tags = fitted(labels, len(parts))
        if grammar is not None:
            raw, truncated = " ".join([*tags, str(intent)]), len(labels) >= len(parts) + OpenGrammar.SPARE
        if truncated:
            logging.getLogger(__name__).warning(
                "%s: the model's tags did not end, and were cut off", quoted(blank.text)
            )
        return replace(_with_slots(blank, parts, tags), intent=intent, raw=raw, truncated=truncated)


def _with_slots(blank: Annotation, parts: Sequence[Part], tags: Sequence[str]) -> Annotation:
    """Carry the tags from the model's words back to the user's. A word that has several takes its first slot's."""
    text, word_tags = " ".join(blank.text.split()), list(blank.tags)
    slots: list[Slot] = []
    for tag, start, end in runs(tags):
        first, last = parts[start], parts[end - 1]
        for word in range(first.word, last.word + 1):
            word_tags[word] = tag if word_tags[word] == OUTSIDE else word_tags[word]
        value = text[first.start : last.end]
        value += "." if _ABBREVIATION.search(value) and text.startswith(".", last.end) else ""
        if blank.words:
            slots.append(TimedSlot(tag, value, blank.words[first.word].start, blank.words[last.word].end))
        else:
            slots.append(Slot(tag, value))
    return replace(blank, slots=tuple(slots), tags=tuple(word_tags))
