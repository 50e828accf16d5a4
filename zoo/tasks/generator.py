"""Text to text."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from .. import runtime
from ..decoding.constraint import Quoting
from ..decoding.search import Hypothesis, Options, Request
from ..errors import TextError
from .text_task import Query, T5Task, checked_text, load_t5, quoted

DEFAULT_MODEL = "google/flan-t5-base"


@dataclass(frozen=True)
class Generation:
    text: str = ""
    ids: tuple[int, ...] = ()
    """Without the start token, and with the end token if it was reached."""
    score: float = 0.0
    """The log-probability over length ** length_penalty."""
    truncated: bool = False
    """The model had not finished at `max_tokens`."""
    alternatives: tuple["Generation", ...] = ()
    """The others of the `n_best`, best first."""


class Generator(T5Task[Generation]):
    """`Generator.load()("Translate to German: Good morning").text`."""

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> Self:
        """Load the default model, or a catalog name, Hub id or folder, and pack it for inference."""
        return cls(runtime.pack(load_t5(DEFAULT_MODEL if model is None else model, "generation", device, precision)))

    def each(
        self,
        texts: Iterable[str],
        *,
        batch_size: int | None = None,
        beam: int = 1,
        n_best: int = 1,
        length_penalty: float = 1.0,
        temperature: float = 1.0,
        max_tokens: int = 512,
    ) -> Iterator[Generation | TextError]:
        """A result or an error for each text, in order, in bounded memory however many there are."""
        # Quotes are often short, so they get only the few places in a pass that cost next to nothing.
        options = Options(beam=beam, n_best=n_best, length_penalty=length_penalty, temperature=temperature, pass_size=8)
        request = Request((self.model.config.start_id,), max_tokens)

        def plan(text: str) -> Query[Generation] | Generation:
            source = self._source(checked_text(text), text)
            if len(source) == 1:  # the end token alone
                return Generation()
            quoting = replace(request, constraint=Quoting(tuple(source[:-1])))
            return Query(text, source, quoting if beam == 1 else request, partial(self._generation, text))

        return self._run(texts, plan, partial(self._searched, options, None), beam, batch_size)

    def _generation(self, text: str, found: list[Hypothesis]) -> Generation:
        best, *others = (Generation(self.tokenizer.decode(h.ids), h.ids, h.score, h.truncated) for h in found)
        if best.truncated:
            logging.getLogger(__name__).warning(
                "%s: the output is cut off at the limit of %d tokens", quoted(text), len(best.ids)
            )
        return replace(best, alternatives=tuple(others))
