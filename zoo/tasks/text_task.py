"""What every task on text shares: calls on one text or many, and the path from ids through the search."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor, nn

from .. import runtime
from ..decoding.search import Hypothesis, Options, Request, search
from ..errors import CheckpointError, TextError, ZooError
from ..models.t5 import T5
from ..tokenizer import Tokenizer
from .batching import GIVES_NAN, encode_in_groups
from .task import check_call, evaluating, is_single, load_model, one_or_all

Searched = Callable[[list[Tensor], list[Request]], list[list[Hypothesis]]]
"""A batch of sources, longest first, and what to search for -> the hypotheses of each."""

MAX_CHARACTERS, MAX_SOURCE_TOKENS = 100_000, 4096  # of one input; attention's memory grows with the square
POOL = 1024  # how far to read ahead for texts of like length
BATCH_SIZE, BATCH_HYPOTHESES, BATCH_TOKENS = 64, 256, 4096
MAX_PADDING = 32  # tokens, which cost about as much as one more pass of the encoder


@dataclass(frozen=True)
class Query[Result]:
    text: str
    source: list[int]
    request: Request
    finish: Callable[[list[Hypothesis]], Result]


class TextTask[Result]:
    """A subclass turns each text into a query for the search."""

    model: nn.Module

    @overload
    def __call__(self, text: str, **options: Any) -> Result: ...

    @overload
    def __call__(self, text: Iterable[Any], **options: Any) -> list[Result]: ...

    def __call__(self, text: Any, **options: Any) -> Result | list[Result]:
        """One result for one text, or a list in the same order for several. The options are those of `each`.

        If a text is bad the others still finish. Then its error is raised, with every outcome in `.results`.
        """
        return one_or_all(self.each([text] if is_single(text) else text, **options), is_single(text))

    def each(self, texts: Iterable[Any]) -> Iterator[Result | TextError]:
        raise NotImplementedError

    def _run(
        self,
        texts: Iterable[Any],
        plan: Callable[[Any], Query[Result] | Result],
        searched: Searched,
        beam: int,
        batch_size: int | None,
    ) -> Iterator[Result | TextError]:
        """`plan` gives a text's query, or its result if that needs no model."""
        check_call(texts, batch_size)
        size = min(batch_size or BATCH_SIZE, max(BATCH_HYPOTHESES // beam, 1))

        def planned(text: Any) -> Query[Result] | Result | TextError:
            try:
                return plan(text)
            except TextError as error:
                return error

        def finish(pool: list[Any]) -> list[Any]:
            for batch in _batches(pool, size):
                queries = [pool[index] for index in batch]
                for index, query, found in zip(batch, queries, self._search(searched, queries), strict=True):
                    pool[index] = query.finish(found) if found else TextError(f"{quoted(query.text)}: {GIVES_NAN}")
            return pool

        # With batches of one there is nothing to sort, so each answer can come before the next text is read.
        pools = batched(map(planned, texts), 1 if size == 1 else POOL)
        return (result for pool in pools for result in finish(list(pool)))

    @torch.inference_mode()
    def _search(self, searched: Searched, queries: Sequence[Query[Result]]) -> list[list[Hypothesis]]:
        device = next(self.model.parameters()).device
        sources = [torch.tensor(query.source, device=device) for query in queries]
        with evaluating(self.model):
            return searched(sources, [query.request for query in queries])


class T5Task[Result](TextTask[Result]):
    model: T5

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, T5):
            raise ZooError(f"{type(self).__name__} needs a T5, not {type(model).__name__}")
        if model.tokenizer is None:
            raise ZooError(f"{type(self).__name__} needs the model's tokenizer, and model.tokenizer is None")
        self.model = model

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.model.tokenizer is not None
        return self.model.tokenizer

    def _source(self, prompt: str, text: str) -> list[int]:
        ids = check_length([*self.tokenizer.encode(prompt), self.model.config.end_id], text)
        if max(ids) >= getattr(self.model.embedding, "num_embeddings", len(self.tokenizer)):
            raise TextError(f"{quoted(text)}: the model has no embedding for {self.tokenizer.decode([max(ids)])!r}")
        return ids

    def _searched(
        self, options: Options, among: np.ndarray | None, sources: list[Tensor], requests: list[Request]
    ) -> list[list[Hypothesis]]:
        model, device = self.model, sources[0].device
        output = model.output if among is None else runtime.some_outputs(model.output, torch.tensor(among).to(device))

        def decode(*inputs: Any) -> Tensor:
            return output(model.decode(*inputs))

        memory, mask = encode_in_groups(model.encode, sources, MAX_PADDING)
        return search(decode, memory, mask, requests, model.config.end_id, options, among)


def load_t5(name: str | os.PathLike[str], purpose: str, device: str | torch.device, precision: str) -> T5:
    model = load_model(name, T5, purpose, device, precision)
    if model.tokenizer is None:
        raise CheckpointError(f"{name}: has no spiece.model or tokenizer.json; save the tokenizer beside the model")
    return model


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise TextError(f"{text!r:.40}: is {type(text).__name__}, not text")
    if len(text) > MAX_CHARACTERS:
        raise TextError(f"{quoted(text)}: is longer than the limit of {MAX_CHARACTERS:,} characters")
    if re.search("[\0\ud800-\udfff]", text):  # what UTF-16 and stray bytes are read as
        raise TextError(f"{quoted(text)}: is not UTF-8 text; save it as UTF-8")
    return text


def check_length(ids: list[int], text: str) -> list[int]:
    if len(ids) > MAX_SOURCE_TOKENS:
        raise TextError(f"{quoted(text)}: has {len(ids):,} tokens, and the limit is {MAX_SOURCE_TOKENS:,}")
    return ids


def quoted(text: str) -> str:
    """Enough of a text to know it by."""
    return repr(text if len(text) <= 50 else f"{text[:47]}...")


def _batches(pool: list[Any], size: int) -> list[list[int]]:
    """The places of the pool's queries, longest first."""
    lengths = {index: len(query.source) for index, query in enumerate(pool) if isinstance(query, Query)}
    batches: list[list[int]] = []
    for index in sorted(lengths, key=lambda index: -lengths[index]):
        if batches and len(batches[-1]) < min(size, BATCH_TOKENS // lengths[batches[-1][0]]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
