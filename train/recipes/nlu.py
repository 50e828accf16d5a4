"""Text to intent and slots, with a T5 that writes a tag for each word and then the intent (FitzGerald et al., 2022)."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import zoo
from zoo.decoding.tags import LabelGrammar
from zoo.errors import CheckpointError, ManifestError, OptionError, ZooError
from zoo.layers import length_mask
from zoo.models.t5 import T5
from zoo.tagging import OUTSIDE, Tagging, runs
from zoo.tasks.nlu import MAX_WORDS
from zoo.text import annotations
from zoo.text.manifest import Record
from zoo.text.meaning_metrics import Meaning

from .. import starting
from ..data.batches import Batch, Plan
from ..data.corpus import Corpus, Example
from ..low_rank import LowRank
from ..settings import NLUSettings
from ..wrapping import unpadded, wrapped
from . import meanings
from .base import Recipe, Sums, padded, paired

RULES: dict[str, Any] = {"lowercase": True, "strip_punctuation": True, "split_after": "'", "split_at": "-"}
TOKENS_PER_EXAMPLE = 160  # with longer texts than this, a pass takes fewer of them
MAX_CHARACTERS = 20 * MAX_WORDS


class NLURecipe(Recipe):
    columns = annotations.COLUMNS
    settings: NLUSettings
    model: T5

    def __init__(self, settings: NLUSettings) -> None:
        super().__init__(settings)
        if not isinstance(source := starting.pretrained(settings.init), T5) or source.tokenizer is None:
            raise CheckpointError(f"{settings.init}: is not a T5 with its tokenizer")
        self.model = starting.rebuilt(source, settings, {})
        self.model.tokenizer = self.tokenizer = source.tokenizer
        rules = RULES if settings.word_rules else {name: getattr(Tagging(), name) for name in RULES}
        prefix = source.tagging.prefix if settings.prefix is None else settings.prefix
        self.model.tagging = replace(source.tagging, prefix=prefix, **rules)
        rank = settings.adapter_rank
        self.adapter = LowRank(self.model, ("encoder", "decoder"), rank) if rank else None

    def examples(self, record: Record) -> Iterable[Example | ZooError]:
        found, intent = meanings.labelled(record)
        if not found.text or found.text.isspace():
            raise ManifestError(f"{record.where}: has no text in any of {', '.join(annotations.TEXT_FIELDS)}")
        if len(words := found.text.split()) > MAX_WORDS or len(found.text) > MAX_CHARACTERS:
            raise ManifestError(f"{record.where}: is over {MAX_WORDS} words or {MAX_CHARACTERS:,} characters long")
        try:
            words, tags = _tagged(words, found.meaning, record.first(annotations.BRACKET_FIELDS))
        except ValueError as error:
            raise ManifestError(f"{record.where}: {error}") from error
        if not words or len(tags) != len(words):
            raise ManifestError(f"{record.where}: has {len(tags)} tags for {len(words)} words")
        yield Example(record.where, len(words), (" ".join(words), " ".join(tags), intent))

    def build(self, corpus: Corpus) -> None:
        targets = ((intent, tags.split()) for _, tags, intent in (example.target for example in corpus))
        self.model.tagging = meanings.with_labels(self.model.tagging, targets)
        try:
            grammar = LabelGrammar(self.model.tagging, self.tokenizer, self.model.config.end_id)
        except ZooError as error:
            raise OptionError(f"{self.settings.init}: {error}; rename it, or start from mt5-base") from error
        self.label_pieces = torch.from_numpy(grammar.among)

    def plan(self, corpus: Corpus, processes: int) -> Plan:
        plan = self.plain_plan(corpus, processes)
        # Sorted by words, two languages would leave a third of each batch to padding.
        count = cache(lambda word: len(self.tokenizer.encode(word)))
        tokens = np.fromiter((sum(map(count, " ".join(example.target).split())) for example in corpus), float)
        return replace(plan, lengths=tokens, budget=TOKENS_PER_EXAMPLE * plan.size)

    def learning_rates(self) -> dict[nn.Parameter, float]:
        usual, chosen = 5e-4 if self.adapter is None else 3e-3, self.settings.learning_rate
        return dict.fromkeys(super().learning_rates(), usual if chosen is None else chosen)

    def loss(self, batch: Batch) -> Sums:
        model, config, device = self.model, self.model.config, batch.lengths.device
        pairs = [model.tagging.example(words.split(), tags.split(), intent) for words, tags, intent in batch.targets]
        source, lengths = padded([[*self.tokenizer.encode(text), config.end_id] for text, _ in pairs], device)
        ids, counts = padded([[config.start_id, *self.tokenizer.encode(y), config.end_id] for _, y in pairs], device)
        read, real = length_mask(lengths, source.shape[1]), length_mask(counts - 1, ids.shape[1] - 1)
        with self._unpadded(model.encoder, read), self._unpadded(model.decoder, real):
            states = model.decode(ids[:, :-1], *model.encode(source, lengths))  # [B, T, D]
        return self.loss_among(self.label_pieces, model.output, states[real], ids[:, 1:][real])

    def _unpadded(self, stack: Any, real: Tensor) -> AbstractContextManager[None]:
        """A recomputed layer runs again unwrapped. Dropout would draw otherwise, so --recompute would change a run."""
        layers = stack.layers if real.is_cpu and not (self.settings.recompute or self.model.config.dropout) else ()
        return wrapped((layer.feed_forward for layer in layers), partial(unpadded, real))

    def predict(self, corpus: Corpus) -> list[tuple[Meaning, Meaning]]:
        found = zoo.NLU(self.model).each(example.target[0] for example in corpus)
        return [(_meaning(*e.target), meanings.predicted(result)) for e, result in paired(corpus, found)]

    def score(self, predictions: Sequence[tuple[Meaning, Meaning]]) -> dict[str, float]:
        return meanings.scores(predictions, by_position=True)

    def merit(self, scores: Mapping[str, float]) -> float:
        return meanings.merit(scores)


def _tagged(words: list[str], meaning: Meaning, annotated: str | None) -> tuple[list[str], Sequence[str]]:
    """The words and their tags. A slot that comes only as a value is the first untagged run that reads the same."""
    if meaning.tags is not None:
        return words, meaning.tags
    if annotated is not None:
        return annotations.brackets(annotated)[:2]
    rules, tags = Tagging(**RULES), [OUTSIDE] * len(words)
    parts = rules.parts(words) if meaning.slots else []
    for kind, value in meaning.slots or ():
        wanted = [part.text for part in rules.parts(value.split())]
        for run in (parts[start : start + len(wanted)] for start in range(len(parts))):
            if wanted and [part.text for part in run] == wanted and all(tags[part.word] == OUTSIDE for part in run):
                tags[run[0].word : run[-1].word + 1] = [kind] * (run[-1].word + 1 - run[0].word)
                break
        else:
            raise ValueError(f"the {kind} {value!r:.40} is not among its words")
    return words, tags


def _meaning(words: str, tags: str, intent: str) -> Meaning:
    slots = [(tag, " ".join(words.split()[start:end])) for tag, start, end in runs(tags.split())]
    return annotations.meaning(intent, slots, tags.split())
