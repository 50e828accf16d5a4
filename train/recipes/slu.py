"""Speech to intent and slots, with a Transformer decoder that writes them as one string, as NeMo's does."""

import base64
import io
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import sentencepiece
import torch
from torch import Tensor

import zoo
from zoo import semantics
from zoo.errors import ManifestError, OptionError, ZooError
from zoo.layers import length_mask
from zoo.models.heads import Seq2Seq
from zoo.models.transformer import TransformerConfig
from zoo.tasks.slu import MAX_SECONDS
from zoo.text import annotations
from zoo.text.manifest import Record
from zoo.text.meaning_metrics import Meaning

from .. import starting
from ..data.batches import Batch, Loader
from ..data.clips import Cached
from ..data.corpus import Corpus, Example
from ..folder import RunFolder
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
    tokenizer: zoo.Tokenizer

    def __init__(self, settings: SLUSettings) -> None:
        if settings.cache and settings.changes_waveforms:
            raise OptionError("--cache encodes each clip once, so it takes no --speeds, --rooms or --noises")
        super().__init__(replace(settings, freeze="encoder") if settings.cache else settings)
        self.max_seconds = min(self.max_seconds, MAX_SECONDS)

    def examples(self, record: Record) -> Iterable[Example | ZooError]:
        found, intent = meanings.labelled(record)
        slots = found.meaning.slots or ()
        if "entities" in record.fields:  # which are read as they are scored, in their own case
            slots = annotations.meaning(intent, slots).slots or ()
        # The decoder's grammar has no escapes, reads | as a comma, and ends a label at a quote.
        text, labels = _flat(intent, slots), "".join([intent, *(kind for kind, _ in slots)])
        if "\\" in text or "|" in text or "'" in labels or intent.endswith("_") or not all(value for _, value in slots):
            raise ManifestError(f"{record.where}: has an empty slot, a \\ or |, or quotes that cannot be written")
        if len(text) > MAX_CHARACTERS:
            raise ManifestError(f"{record.where}: its intent and slots take over {MAX_CHARACTERS:,} characters")
        return self.recordings.examples(record, (intent, slots, text), self.too_long)

    def build(self, corpus: Corpus) -> None:
        source, letters, self.longest = self.take_source(), set(_flat("a_a", [("a", "'")])), 0
        labels = set()
        for intent, slots, text in (example.target for example in corpus):
            letters.update(*(value for _, value in slots))
            labels.add((intent, *dict(slots)))
            self.longest = max(self.longest, len(text) + 2)  # in tokens, at worst
        letters.update(*(label for row in labels for label in row))

        if isinstance(source, Seq2Seq) and source.tokenizer and self._can_go_on(source, source.tokenizer, letters):
            self.model, self.tokenizer = starting.on_encoder(source, self.encoder), source.tokenizer
        else:
            self.notes["tokenizer"] = (
                self.notes.get("tokenizer") or base64.b64encode(self._pieces(corpus, letters)).decode()
            )
            self.tokenizer = zoo.Tokenizer(base64.b64decode(self.notes["tokenizer"]))
            size = max(DECODER.max_tokens, self.longest)
            fixed = {"vocabulary_size": len(self.tokenizer), "max_tokens": size, "search_limit": size}
            dropout = {} if self.settings.dropout is None else {"dropout": self.settings.dropout}
            config = starting.changed(DECODER, dropout | self.settings.decoder_options | fixed, "--decoder-options")
            self.model = Seq2Seq(self.encoder, config, self.tokenizer)
        self.model.tagging = meanings.with_labels(self.model.tagging, ((intent, kinds) for intent, *kinds in labels))

    def _can_go_on(self, source: Seq2Seq, tokenizer: zoo.Tokenizer, letters: set[str]) -> bool:
        """Whether a pretrained decoder can write every target."""
        if self.settings.decoder_options:
            return False
        unknown = sorted(letter for letter in letters if tokenizer.decode(tokenizer.encode(letter)) != letter.strip())
        if unknown or self.longest > source.config.max_tokens:
            cause = f"has no piece for {' '.join(unknown[:20])}" if unknown else "has too few positions"
            _log.warning("%s: %s, so its decoder is replaced by a new one", self.settings.init, cause)
            return False
        return True

    def _pieces(self, corpus: Corpus, letters: set[str]) -> bytes:
        """A unigram SentencePiece model, with NeMo's special ids."""
        sample = corpus.read(range(0, len(corpus), len(corpus) // TOKENIZER_SAMPLE + 1))
        texts, model = [*(example.target[2] for example in sample), *sorted(letters)], io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, vocab_size=max(self.settings.pieces, len(letters) + 4),
            hard_vocab_limit=False, character_coverage=1.0, normalization_rule_name="identity", pad_id=3,
            max_sentence_length=4 * MAX_CHARACTERS, num_threads=1, minloglevel=2,
        )  # fmt: skip
        return model.getvalue()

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
        return token_loss(model.output(model.decoder(ids[:, :-1], memory, mask)[real]), ids[:, 1:][real])

    def predict(self, corpus: Corpus) -> list[tuple[Meaning, Meaning]]:
        limit = min(self.longest, self.model.config.max_tokens)  # a model that has learnt little runs on and on
        found = zoo.SLU(self.model).each((example.audio for example in corpus), max_tokens=limit)
        pairs = paired(corpus, found)
        return [(annotations.meaning(*example.target[:2]), meanings.predicted(result)) for example, result in pairs]

    def score(self, predictions: Sequence[tuple[Meaning, Meaning]]) -> dict[str, float]:
        return meanings.scores(predictions, by_position=False)

    def merit(self, scores: Mapping[str, float]) -> float:
        return meanings.merit(scores)


def _flat(intent: str, slots: Iterable[tuple[str, str]]) -> str:
    scenario, _, action = intent.partition("_")
    text = semantics.flatten(scenario, action, slots)
    # Python escapes invisible characters, such as the non-joiner inside many Persian words.
    return _ESCAPED.sub(lambda found: chr(int(found[1][1:], 16)), text) if "\\" in text and "\\\\" not in text else text
