"""Speech to intent and slots, with a Transformer decoder that writes them as one string, as NeMo's does."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import zoo
from zoo import semantics
from zoo.byte_pairs import BytePairTokenizer
from zoo.errors import ManifestError, OptionError, ZooError
from zoo.layers import length_mask
from zoo.models.heads import Seq2Seq
from zoo.models.transformer import TransformerConfig
from zoo.models.whisper import Whisper
from zoo.tagging import Tagging
from zoo.tasks.slu import MAX_SECONDS
from zoo.text import annotations
from zoo.text.manifest import Record
from zoo.text.meaning_metrics import Meaning

from .. import pieces, starting
from ..data.batches import Batch, Loader, Plan
from ..data.clips import Cached
from ..data.corpus import Corpus, Example
from ..folder import RunFolder
from ..low_rank import LowRank
from ..settings import SLUSettings
from . import meanings
from .base import Sums, padded, paired, token_loss
from .speech import SpeechRecipe

_log = logging.getLogger(__name__)

DECODER = TransformerConfig(dim=256, heads=4, inner_dim=1024, dropout=0.1)
MAX_CHARACTERS = 2000  # of a target
TOKENIZER_SAMPLE = 5000  # targets
_ESCAPED = re.compile(r"\\(xad|u(?!d[89a-f])\w{4})")


class SLURecipe(SpeechRecipe):
    columns = annotations.COLUMNS + tuple(SpeechRecipe.columns)
    settings: SLUSettings
    model: Seq2Seq
    tokenizer: zoo.Tokenizer | BytePairTokenizer

    def __init__(self, settings: SLUSettings) -> None:
        if settings.adapter_rank and (settings.decoder_options or settings.freeze not in (None, "encoder")):
            raise OptionError("--adapter-rank leaves the model as it is, so it takes no --decoder-options or --freeze")
        super().__init__(replace(settings, freeze="encoder") if settings.cache or settings.adapter_rank else settings)
        self.max_seconds = min(self.max_seconds, MAX_SECONDS)
        inherited = getattr(vars(self)["source"], "tagging", Tagging()).transcribes
        self.transcribes = inherited if settings.transcribe is None else settings.transcribe

    def examples(self, record: Record) -> Iterable[Example | ZooError]:
        found, intent = meanings.labelled(record)
        slots = found.meaning.slots or ()
        if "entities" in record.fields:  # which are read as they are scored, in their own case
            slots = annotations.meaning(intent, slots).slots or ()
        words = " ".join((found.text or "").lower().split()) if self.transcribes else None
        if words is not None and (not words or "{" in words):
            raise ManifestError(f"{record.where}: has no text to write, or a {{ in it; --no-transcribe needs none")
        # The decoder's grammar has no escapes, reads | as a comma, and ends a label at a quote.
        text, labels = _flat(intent, slots, words), "".join([intent, *(kind for kind, _ in slots)])
        if "\\" in text or "|" in text or "'" in labels or intent.endswith("_") or not all(value for _, value in slots):
            raise ManifestError(f"{record.where}: has an empty slot, a \\ or |, or quotes that cannot be written")
        if len(text) > MAX_CHARACTERS:
            raise ManifestError(f"{record.where}: its intent and slots take over {MAX_CHARACTERS:,} characters")
        return self.recordings.examples(record, (intent, slots, text), self.too_long)

    def build(self, corpus: Corpus) -> None:
        self.letters, labels, self.longest = set(_flat("a_a", [("a", "'")])), set(), 0
        for intent, slots, text in (example.target for example in corpus):
            self.letters.update(text)
            labels.add((intent, *dict(slots)))
            self.longest = max(self.longest, len(text) + 2)  # in tokens, at worst

        if rank := self.settings.adapter_rank:
            self.model = self._adapted(self.take_source(), corpus)
            self.adapter = LowRank(self.model, ("decoder",), rank)
        elif isinstance(source := self.take_source(), Seq2Seq) and self._can_go_on(source, corpus):
            self.model = starting.on_encoder(source, self.encoder)
        else:
            self.model = self._new(corpus)
        assert self.model.tokenizer is not None
        self.tokenizer, tagging = self.model.tokenizer, replace(self.model.tagging, transcribes=self.transcribes)
        self.model.tagging = meanings.with_labels(tagging, ((intent, kinds) for intent, *kinds in labels))

    def _new(self, corpus: Corpus) -> Seq2Seq:
        tokenizer = pieces.noted(self.notes, lambda: self._pieces(corpus))
        size = max(DECODER.max_tokens, self.longest)
        fixed = {"vocabulary_size": len(tokenizer), "max_tokens": size, "search_limit": size}
        config = starting.changed(DECODER, self._dropout() | self.settings.decoder_options | fixed, "--decoder-options")
        return Seq2Seq(self.encoder, config, tokenizer)

    def _adapted(self, source: Any, corpus: Corpus) -> Seq2Seq:
        """The source's decoder on this run's encoder. It can spell words that the data never has."""
        if not isinstance(source, Seq2Seq | Whisper) or source.tokenizer is None:
            raise OptionError(f"--adapter-rank needs a decoder with its tokenizer, and {self.settings.init} has none")
        if problem := self._unwritable(source, corpus):
            raise OptionError(f"{self.settings.init}: {problem}, so it needs a new decoder; leave out --adapter-rank")
        config = replace(source.decoder.config, tied=source.config.tied, **self._dropout())
        model = Seq2Seq(self.encoder, config, source.tokenizer)
        model.tagging = getattr(source, "tagging", model.tagging)
        weights = source.state_dict()
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        return model

    def _dropout(self) -> dict[str, Any]:
        return {} if self.settings.dropout is None else {"dropout": self.settings.dropout}

    def _can_go_on(self, source: Seq2Seq, corpus: Corpus) -> bool:
        if self.settings.decoder_options or source.tokenizer is None or "tokenizer" in self.notes:
            return False
        if problem := self._unwritable(source, corpus):
            _log.warning("%s: %s, so its decoder is replaced by a new one", self.settings.init, problem)
        return not problem

    def _unwritable(self, source: Any, corpus: Corpus) -> str | None:
        """Why a pretrained decoder cannot write every target, if so."""
        tokenizer, limit = source.tokenizer, source.config.max_tokens
        unknown = sorted(x for x in self.letters if tokenizer.decode(tokenizer.encode(x)).strip() != x.strip())
        if unknown:
            return f"has no piece for {' '.join(unknown[:20])}"
        texts = (example.target[2] for example in corpus) if self.longest > limit else ()
        if any(len(text) + 2 > limit and len(tokenizer.encode(text)) + 2 > limit for text in texts):
            return "has too few positions"
        return None

    def _pieces(self, corpus: Corpus) -> bytes:
        sample = corpus.read(range(0, len(corpus), len(corpus) // TOKENIZER_SAMPLE + 1))
        texts = [*(example.target[2] for example in sample), *sorted(self.letters)]
        return pieces.learnt(texts, max(self.settings.pieces, len(self.letters) + 4))

    def plan(self, corpus: Corpus, processes: int) -> Plan:
        plan = super().plan(corpus, processes)
        if self.adapter is None:
            return plan
        ids = {text: self.tokenizer.encode(text) for text in {example.target[2] for example in corpus}}
        self.used_pieces = torch.tensor(sorted({self.model.config.end_id}.union(*ids.values())))
        if not self.settings.cache:
            return plan
        # The decoder is then all the work, so it is the targets that should be of like length.
        tokens = np.array([len(ids[example.target[2]]) for example in corpus], float)
        return replace(plan, lengths=tokens, budget=math.inf)

    def loader(self, corpus: Corpus, folder: RunFolder) -> Loader:
        clips = super().loader(corpus, folder)
        if not self.settings.cache:
            return clips
        cached, kind = Cached(corpus, self.settings.seed, folder.cache), getattr(torch, self.settings.precision)

        @torch.no_grad()
        def encode(example: Example, index: int) -> Tensor:
            """One clip alone, so that its output does not depend on its neighbours."""
            features, (frames,) = self.encoder(clips.load(example, index, 0)[None].to(self.device))
            return features[0, :frames].to(kind)

        cached.fill(encode, folder.processes.rank / folder.processes.count)
        return cached

    def loss(self, batch: Batch) -> Sums:
        model, config = self.model, self.model.config
        if self.settings.cache:
            memory, mask = model.bridge(batch.inputs), length_mask(batch.lengths, batch.inputs.shape[1])
        else:
            memory, mask = model.encode(batch.inputs, batch.lengths)  # [B, S, D]
        rows = [[config.start_id, *self.tokenizer.encode(text), config.end_id] for _, _, text in batch.targets]
        ids, counts = padded(rows, mask.device)
        real = length_mask(counts - 1, ids.shape[1] - 1)
        states, targets = model.decoder(ids[:, :-1], memory, mask)[real], ids[:, 1:][real]
        if self.adapter is None:
            return token_loss(model.output(states), targets)
        return self.loss_among(self.used_pieces, model.output, states, targets)

    def predict(self, corpus: Corpus) -> list[tuple[Meaning, Meaning]]:
        limit = min(self.longest, self.model.config.max_tokens)  # a model that has learnt little runs on and on
        found = zoo.SLU(self.model).each((example.audio for example in corpus), max_tokens=limit)
        pairs = paired(corpus, found)
        return [(annotations.meaning(*example.target[:2]), meanings.predicted(result)) for example, result in pairs]

    def score(self, predictions: Sequence[tuple[Meaning, Meaning]]) -> dict[str, float]:
        return meanings.scores(predictions, by_position=False)

    def merit(self, scores: Mapping[str, float]) -> float:
        return meanings.merit(scores)


def _flat(intent: str, slots: Iterable[tuple[str, str]], words: str | None = None) -> str:
    scenario, _, action = intent.partition("_")
    text = semantics.flatten(scenario, action, slots, words)
    # Python escapes invisible characters, such as the non-joiner inside many Persian words.
    return _ESCAPED.sub(lambda found: chr(int(found[1][1:], 16)), text) if "\\" in text and "\\\\" not in text else text
