"""Speech to its language, with a classifier on an encoder's lower layers (Bartley et al., 2023)."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import torch

import zoo
from zoo.errors import ManifestError, OptionError, ZooError
from zoo.models.heads import Classifier, ClassifierConfig
from zoo.tasks.evaluation import LANGUAGE_FIELDS
from zoo.text.language_metrics import folded, language_scores
from zoo.text.manifest import Record

from .. import starting
from ..data.batches import Batch
from ..data.corpus import Corpus, Example, Reader
from ..settings import LangIDSettings
from .base import Sums, paired, token_loss
from .speech import SpeechRecipe

MAX_DEV_FILES = 200  # of a language


class LangIDRecipe(SpeechRecipe):
    least_batch = 2  # for the bottleneck's batch norm
    settings: LangIDSettings
    model: Classifier

    def __init__(self, settings: LangIDSettings) -> None:
        if not settings.segment_seconds:
            raise OptionError("--segment-seconds needs a number, or two")
        super().__init__(settings)
        self.segment_seconds = (min(settings.segment_seconds), max(settings.segment_seconds))
        self.spellings: dict[str, str] = {}  # en_US and en-us are one language, written as it first came

    def examples(self, record: Record) -> Iterable[Example | ZooError]:
        written = record.first(LANGUAGE_FIELDS)
        if type(written) not in (str, int) or not (label := str(written).strip()):
            raise ManifestError(f"{record.where}: has no language in any of {', '.join(LANGUAGE_FIELDS)}, or a folder")
        label = self.spellings.setdefault(folded(label), label)
        return self.in_pieces(record, label, self.max_seconds)

    def read(self, reader: Reader) -> tuple[Corpus, Corpus]:
        """With no dev set, a share of each language's files is one. All the parts of a file stay together."""
        train, dev = super().read(reader)
        if len(dev) or not self.settings.dev_share:
            return train, dev
        numbers = {label: number for number, label in enumerate(self.spellings.values())}
        first: dict[int, int] = {}  # by a file's hash, its first example
        rows = ((numbers[e.target], first.setdefault(hash(e.source), number)) for number, e in enumerate(train))
        labels, files = np.fromiter(rows, (np.int64, 2)).T
        rng, held = np.random.default_rng(self.settings.seed), []
        for label in np.unique(labels):
            own = rng.permutation(np.unique(files[labels == label]))
            held.append(own[: min(int(self.settings.dev_share * len(own)), MAX_DEV_FILES)])
        is_held = np.isin(files, np.concatenate(held))
        return train.subset(~is_held), train.subset(is_held)

    def build(self, corpus: Corpus) -> None:
        source, counts = self.take_source(), Counter(example.target for example in corpus)
        logging.getLogger(__name__).info("languages: %s", ", ".join(f"{k} ({n:,})" for k, n in counts.most_common()))
        if len(labels := sorted(counts)) < 2:
            raise ManifestError(
                f"{', '.join(self.settings.train)}: has only {labels[0]!r}; two languages are the least"
            )
        if isinstance(source, Classifier) and sorted(source.labels) == labels and self.settings.layers is None:
            self.model = starting.on_encoder(source, self.encoder)
        else:
            self.model = Classifier(self.encoder, labels, ClassifierConfig(widths=(self.settings.bottleneck,)))
        self.ids = {label: number for number, label in enumerate(self.model.labels)}

    def loss(self, batch: Batch) -> Sums:
        logits = self.model(batch.inputs, batch.lengths)  # [B, labels]
        return token_loss(logits, torch.tensor([self.ids[label] for label in batch.targets], device=logits.device))

    def predict(self, corpus: Corpus) -> list[tuple[str, str | None]]:
        found = zoo.LangID(self.model).each(example.audio for example in corpus)
        return [(e.target, getattr(result, "language", None)) for e, result in paired(corpus, found)]

    def score(self, predictions: list[tuple[str, str | None]]) -> dict[str, float]:
        found = language_scores(predictions)
        return {name: found[name] for name in ("accuracy", "macro_accuracy")}

    def merit(self, scores: Mapping[str, float]) -> float:
        return scores["macro_accuracy"]
