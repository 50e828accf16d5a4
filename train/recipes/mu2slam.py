"""Mu2SLAM's pre-training and fine-tuning: which data gets which of the `objectives`, and with what weight."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

import zoo
from zoo.errors import ManifestError, OptionError, ZooError
from zoo.models.mu2slam import Modality, Mu2SLAM
from zoo.tasks.languages import find
from zoo.tasks.translation import LABEL
from zoo.text import pairs
from zoo.text.manifest import Record
from zoo.text.metrics import error_rates
from zoo.text.translation_metrics import sacrebleu, translation_scores

from .. import augment, new_mu2slam
from ..data.batches import Batch, Loader
from ..data.corpus import Corpus, Example, Reader
from ..data.mixture import MixedLoader, Mixture
from ..folder import RunFolder
from ..settings import MIX, Mu2SLAMSettings
from . import objectives
from .base import Sums, padded, paired
from .objectives import Side
from .speech import AudioRecipe

KINDS = SPEECH, TEXT, RECOGNITION, SPEECH_TRANSLATION, TEXT_TRANSLATION, LABELS = tuple(MIX)
SPOKEN = (SPEECH, RECOGNITION, SPEECH_TRANSLATION)

PRETRAINING = {
    SPEECH: {"masked": 1.0, "denoising": 1.0},
    TEXT: {"masked": 1.0, "denoising": 1.0},
    RECOGNITION: {"forward": 0.3, "ctc": 0.3, "backward": 0.1, "masked": 0.1, "denoising": 0.1},
    SPEECH_TRANSLATION: {"forward": 0.3, "backward": 0.1, "masked": 0.1, "denoising": 0.1},
    TEXT_TRANSLATION: {"forward": 1.0, "backward": 1.0, "masked": 0.1, "denoising": 0.1},
}
"""The weights. On a pair, `masked` and `denoising` are the alignment loss."""
FINE_TUNING = {
    RECOGNITION: {"forward": 1.0, "ctc": 0.3},
    SPEECH_TRANSLATION: {"forward": 1.0},
    TEXT_TRANSLATION: {"forward": 1.0},
    LABELS: {"forward": 1.0},
}
NOISE = 0.06
MAX_BYTES = 1000  # of a text
SAMPLE = 20_000  # examples of each kind


class Mu2SLAMRecipe(AudioRecipe):
    """An example's target is its kind, its language and text, and the language and the text to write for it."""

    columns = pairs.COLUMNS
    skips_weights = True
    settings: Mu2SLAMSettings
    model: Mu2SLAM

    def __init__(self, settings: Mu2SLAMSettings) -> None:
        self.stage = settings.stage or ("pretrain" if settings.init in new_mu2slam.SHAPES else "direct")
        self.weights = PRETRAINING if self.stage == "pretrain" else FINE_TUNING
        if self.stage == "pretrain" and settings.task:
            raise OptionError("pre-training has no --task; give --stage direct, gradual or noisy")
        if self.stage == "gradual" and not settings.task:
            raise OptionError("--stage gradual needs the --task to end with")
        self.mix = MIX | settings.mix
        if self.mix.keys() != MIX.keys() or not all(type(count) is int and count >= 0 for count in self.mix.values()):
            raise OptionError(f"--mix takes a whole number for any of {', '.join(MIX)}")
        self.noise = NOISE * (self.stage == "noisy") if settings.noise is None else settings.noise

        start = new_mu2slam.Start(settings)
        frame_seconds = start.config.window_hop * start.config.subsampling / start.config.sample_rate
        # Denoising writes at most two ids for a frame.
        super().__init__(settings, start.config.sample_rate, (start.config.max_tokens // 2 - 1) * frame_seconds)
        self.start, self.speech_span = start, max(round(settings.speech_span / frame_seconds), 1)

    def examples(self, record: Record) -> Iterator[Example | ZooError]:
        """Every pair that a row has. With none, pre-training takes its speech or its text alone."""
        row, spoken = pairs.read(record, self.settings.language, self.settings.to), pairs.has_audio(record)
        limit = min(MAX_BYTES, self.start.config.max_tokens // 2 - 2)
        if max(len(text.encode(errors="replace")) for text in row) > limit:
            raise ManifestError(f"{record.where}: has a text of over {limit:,} bytes; give a sentence in each row")
        found = {
            RECOGNITION: spoken and row.text and ("", row.language, row.text),
            SPEECH_TRANSLATION: spoken and row.translation and ("", row.target_language, row.translation),
            TEXT_TRANSLATION: row.text and row.translation and (row.text, row.target_language, row.translation),
            LABELS: row.text and row.label and (row.text, LABEL, row.label),
        }
        targets = [(kind, row.language, *rest) for kind, rest in found.items() if rest and kind in self.weights]
        if not targets and (self.stage != "pretrain" or not (spoken or row.text)):
            raise ManifestError(f"{record.where}: needs a recording and a text, or a text and its translation or label")
        if spoken and not targets:
            for piece in self.in_pieces(record, (SPEECH, row.language, "", "", ""), self.max_seconds):
                problem = isinstance(piece, Example) and self.too_long(piece.length)
                yield ManifestError(f"{record.where}: {problem}") if problem else piece
            return
        for target in targets or [(TEXT, row.language, row.text, "", "")]:
            if target[0] in SPOKEN:
                yield from self.recordings.examples(record, target, self.too_long)
            else:
                yield Example(record.where, len(target[2]), target)

    def read(self, reader: Reader) -> tuple[Corpus, Corpus]:
        """Only gradual fine-tuning learns from other tasks than its own. Only pairs can be scored."""
        train, dev = super().read(reader)
        task, wanted = self.settings.task, [kind for kind in self.weights if self.mix[kind]]
        own = [kind for kind in wanted if kind == (task or kind)]
        kinds = np.array([example.target[0] for example in train])
        if not np.isin(kinds, own).any():
            raise ManifestError(f"{', '.join(self.settings.train)}: has no examples of {task or 'a kind in --mix'}")
        dev = dev.subset(np.array([e.target[0] in own and e.target[0] in FINE_TUNING for e in dev], bool))
        scored = {(example.target[0], *example.target[1::2]) for example in dev}  # each kind, with its languages
        if any(kind in (SPEECH_TRANSLATION, TEXT_TRANSLATION) for kind, *_ in scored):
            sacrebleu()  # fail now, not at the first evaluation
        self.dev_languages = {code for _, *codes in scored for code in codes}
        return train.subset(np.isin(kinds, wanted if self.stage == "gradual" else own)), dev

    def build(self, corpus: Corpus) -> None:
        kinds, directions, labels = [], dict[tuple[str, str], int](), set()
        for kind, language, _, target_language, target in (example.target for example in corpus):
            kinds.append((KINDS.index(kind), directions.setdefault((language, target_language), len(directions))))
            labels.update([target] * (kind == LABELS))
        self.kinds, languages = np.array(kinds).T
        self.present = [KINDS[kind] for kind in np.unique(self.kinds)]
        self.mixture = Mixture(
            corpus.lengths, self.kinds, languages, self.settings.temperature, {}, self.settings.accumulate,
            self.settings.seed,
        )  # fmt: skip
        if self.stage == "pretrain" and set(self.present) & set(SPOKEN):
            self.start.insist_on_codebook()
        codes = {code for direction in directions for code in direction} - {"", LABEL}
        sample = list(self._sample(corpus))
        texts = [text for example in sample for text in example.target[2::2] if text]
        clips = [example for example in sample if example.source is not None]
        self.model = self.start.model(codes, labels, texts, clips, self.notes)
        assert self.model.tokenizer is not None
        self.usual_tokens = fmean([len(self.model.tokenizer.encode(text)) for text in texts[::10]] or [1])
        self.usual_frames = fmean([clip.length for clip in clips] or [1]) * self.rate / self.model.encoder.hop
        known = self.model.config.languages
        self.language_ids = {code: known.index(find(code, known) or "") for code in codes} | {LABEL: 0}
        if unknown := sorted(code for code in self.dev_languages - {LABEL} if find(code, known) is None):
            raise ManifestError(f"the dev set has {', '.join(unknown)}, and the training set only {', '.join(known)}")

    def _sample(self, corpus: Corpus) -> Iterator[Example]:
        """Drawn as in training, so that a small language gets pieces in a new tokenizer too."""
        rng = np.random.default_rng(self.settings.seed)
        for kind in np.unique(self.kinds):
            yield from corpus.read(self.mixture.drawn(kind, min(SAMPLE, len(corpus)), rng))

    def plan(self, corpus: Corpus, processes: int) -> Mixture:
        settings = self.settings
        every = {KINDS.index(kind): self.mix[kind] * settings.batch_size * processes for kind in self.present}
        own = {kind: size for kind, size in every.items() if settings.task in (None, KINDS[kind])}
        plan = replace(self.mixture, sizes=own)
        share = settings.gradual_share * (self.stage == "gradual")
        return replace(plan, first_steps=round(share * settings.steps(plan.epoch_steps)), first_sizes=every)

    def loader(self, corpus: Corpus, folder: RunFolder) -> Loader:
        return MixedLoader(corpus, self.settings.seed, super().loader(corpus, folder), self.kinds)

    def loss(self, batch: Batch) -> Sums:
        zero = torch.zeros((), device=batch.lengths.device)
        sums = {"loss": zero, "count": zero + 1} | dict.fromkeys(self.present, zero)
        for kind, source, target in self.sides(batch):
            losses = self.losses(kind, source, target)
            sums["loss"] = sums["loss"] + sum(weight * losses[name] for name, weight in self.weights[kind].items())
            sums[kind] = losses.get("forward", losses.get("masked", zero))
        # Every pass has the same mix, so a step's loss is the same however it is divided.
        return {name: value * len(batch.examples) for name, value in sums.items()}

    def losses(self, kind: str, source: Side, target: Side | None) -> dict[str, Tensor]:
        model, wanted, losses = self.model, self.weights[kind], {}
        if "masked" in wanted:
            sides = [source] if target is None else [source, target]
            hidden = [self._hidden(kind, side) for side in sides]
            losses["masked"], losses["denoising"] = objectives.recalled(model, sides, hidden)
        if target is not None:
            memory = objectives.encoded(model, self._augmented(source))
            losses["forward"] = objectives.written(model, memory, target, self.noise)
            if "ctc" in wanted:
                losses["ctc"] = objectives.spelled(model, memory, target)
            if "backward" in wanted:
                losses["backward"] = objectives.written(model, objectives.encoded(model, target), source)
        return losses

    def _hidden(self, kind: str, side: Side) -> Tensor:
        settings, spoken = self.settings, side.modality == Modality.SPEECH
        share = settings.speech_mask if spoken else settings.text_mask
        share = settings.translation_mask if kind in (SPEECH_TRANSLATION, TEXT_TRANSLATION) else share
        return objectives.hidden_spans(side, share, self.speech_span if spoken else settings.text_span)

    def _augmented(self, side: Side) -> Side:
        if side.modality != Modality.SPEECH:
            return side
        frame_seconds = self.model.config.window_hop / self.rate
        return side._replace(inputs=augment.spec_augment(side.inputs, side.input_lengths, frame_seconds, self.settings))

    def sides(self, batch: Batch) -> Iterator[tuple[str, Side, Side | None]]:
        """Each kind in a batch, with its source and any target."""
        spoken = [target[0] for target in batch.targets if target[0] in SPOKEN]  # just these have inputs
        for kind in dict.fromkeys(target[0] for target in batch.targets):
            _, languages, texts, *target = zip(*(row for row in batch.targets if row[0] == kind), strict=True)
            if kind in SPOKEN:
                rows = [row for row, other in enumerate(spoken) if other == kind]
                source = self._speech(languages, batch.inputs[rows], batch.lengths[rows])
            else:
                source = self._text(languages, texts)
            yield kind, source, self._text(*target) if kind in FINE_TUNING else None

    def _speech(self, languages: Sequence[str], waveform: Tensor, lengths: Tensor) -> Side:
        mels, frames = self.model.encoder.features(waveform[:, : int(lengths.max())], lengths)
        counts = -(-frames // self.model.config.subsampling)
        ids, weights = self.model.speech_ids(mels), (counts + 1) / (self.usual_frames + 1)
        return Side(Modality.SPEECH, self._languages(languages), mels, frames, ids, counts, weights)

    def _text(self, languages: Sequence[str], texts: Sequence[str]) -> Side:
        assert self.model.tokenizer is not None
        ids, lengths = padded([self.model.tokenizer.encode(text) for text in texts], self.device)
        modality = Modality.LABEL if languages[0] == LABEL else Modality.TEXT
        weights = (lengths + 1) / (self.usual_tokens + 1)
        return Side(modality, self._languages(languages), ids, lengths, ids, lengths, weights)

    def _languages(self, codes: Sequence[str]) -> Tensor:
        return torch.tensor([self.language_ids[code] for code in codes], device=self.device)

    def predict(self, corpus: Corpus) -> list[tuple[str, str, str, str]]:
        """The kind, the target's language, the reference and the output."""
        groups, found = defaultdict(list), []
        for index, example in enumerate(corpus):
            groups[(example.target[0], *example.target[1::2])].append(index)
        for (kind, language, to), indices in groups.items():
            own, task = corpus.subset(indices), (zoo.SpeechTranslator if kind in SPOKEN else zoo.TextTranslator)
            inputs = (example.audio if kind in SPOKEN else example.target[2] for example in own)
            for example, result in paired(own, task(self.model).each(inputs, language=language, to=to)):
                found.append((kind, to, example.target[4], getattr(result, "text", "")))
        return found

    def score(self, predictions: list[Any]) -> dict[str, float]:
        scores = {}
        for kind in FINE_TUNING:
            if not (rows := [row[1:] for row in predictions if row[0] == kind]):
                continue
            if kind == RECOGNITION:
                scores["cer"] = error_rates(row[1:] for row in rows).cer
            elif kind == LABELS:
                scores["accuracy"] = sum(reference == output for _, reference, output in rows) / len(rows)
            else:
                measured = translation_scores(rows)
                scores |= {f"{kind.partition('-')[0]}_{name}": measured[name] for name in ("chrf", "bleu")}
        return scores

    def merit(self, scores: Mapping[str, float]) -> float:
        scales = {"cer": -1, "speech_chrf": 0.01, "text_chrf": 0.01, "accuracy": 1}
        return sum(scale * scores.get(name, 0) for name, scale in scales.items())
