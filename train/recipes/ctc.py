"""Speech to text with CTC (Graves et al., 2006)."""

import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

import torch
import torch.nn.functional as F

import zoo
from zoo.errors import ManifestError, ZooError
from zoo.layers import length_mask
from zoo.models.heads import CTC, CTCConfig
from zoo.text import manifest
from zoo.text.manifest import Record
from zoo.text.metrics import error_rates
from zoo.text.normalize import NORMALIZERS, spacing_only
from zoo.vocabulary import is_marker

from .. import starting
from ..data.batches import Batch
from ..data.corpus import Corpus, Example
from ..settings import CTCSettings
from .base import Sums, padded, paired
from .speech import SpeechRecipe

TEXT_FIELDS = (*manifest.TEXT_FIELDS, "utt")  # MASSIVE's text, but an id in Kaldi's lists
BLANK = "<blank>"
SAMPLE = 1000  # texts, for the frequencies of letters
KNOWN = 0.5  # if a pretrained head spells this share of the text, it keeps even the tokens that the text lacks


class CTCRecipe(SpeechRecipe):
    settings: CTCSettings
    model: CTC

    def __init__(self, settings: CTCSettings) -> None:
        super().__init__(settings)
        self.normalize = NORMALIZERS.get(settings.normalize, spacing_only)
        self.frame_offset, self.hop = starting.frame_offset(self.encoder), self.encoder.hop
        source = vars(self)["source"]
        self.inherited = _classes(source.vocabulary, settings.normalize != "none") if isinstance(source, CTC) else {}
        pieces = sorted((text for text in self.inherited if len(text) > 1), key=len, reverse=True)
        self.token, self.lead = re.compile("|".join([*map(re.escape, pieces), "."])), " " if pieces else ""

    def tokens(self, text: str) -> list[str]:
        """Characters, or the longest of a pretrained head's pieces, whose words start with their space."""
        return self.token.findall(self.lead + text)

    def examples(self, record: Record) -> Iterable[Example | ZooError]:
        written = record.first(TEXT_FIELDS)
        if type(written) not in (str, int):
            raise ManifestError(f"{record.where}: has no text in any of {', '.join(TEXT_FIELDS)}")
        if not (text := self.normalize(str(written))):
            raise ManifestError(f"{record.where}: its text, {written!r:.40}, has no words")
        return self.recordings.examples(record, text, partial(self._fault, text))

    def _fault(self, text: str, seconds: float) -> str | None:
        frames = (round(seconds * self.rate) + self.frame_offset) // self.hop
        if frames < 2 * len(text):
            tokens = self.tokens(text)
            # Only a blank between them keeps two equal tokens from merging.
            if (needed := len(tokens) + sum(map(operator.eq, tokens, tokens[1:]))) > frames:
                return f"its text is too long for CTC: it needs {needed} frames, and {seconds:.2f} s give {frames}"
        return self.too_long(seconds)

    def build(self, corpus: Corpus) -> None:
        source, letters, sample = self.take_source(), {" "}, Counter[str]()
        for number, example in enumerate(corpus):
            letters.update(example.target)
            sample.update(example.target if number < SAMPLE else ())
        familiar = sum(sample[letter] for letter in set("".join(self.inherited))) >= KNOWN * sample.total()
        tokens = (BLANK, *sorted(letters.union(self.inherited if familiar or self.lead else ())))
        self.ids = {token: number for number, token in enumerate(tokens)}

        depth = len(source.interface) if self.inherited else 0
        layers = depth if self.settings.interface_layers is None else self.settings.interface_layers
        rates = (self.settings.final_dropout, self.settings.dropout, CTCConfig.dropout)
        config = CTCConfig(interface_layers=layers, dropout=next(rate for rate in rates if rate is not None))
        self.model = CTC(self.encoder, zoo.Vocabulary(tokens, 0, " "), config)
        if self.inherited and layers == depth and len(self.encoder.layers) == len(source.encoder.layers):
            self._inherit(source)
        else:
            self._start_at_prior(sample, float(corpus.lengths[:SAMPLE].sum()) * self.rate / self.hop)

    @torch.no_grad()
    def _start_at_prior(self, letters: Counter[str], frames: float) -> None:
        """A new head starts at each class's frequency. Or else the encoder would learn that, by losing its input."""
        counts = [max(frames - letters.total(), frames / 4), *(letters[token] + 1 for token in list(self.ids)[1:])]
        self.model.output.bias.copy_(torch.tensor(counts).log().log_softmax(0))
        self.model.output.weight.zero_()

    @torch.no_grad()
    def _inherit(self, source: CTC) -> None:
        """Start as the pretrained head. A new letter starts as an average one, so it is unlikely but not hopeless."""
        rows = {BLANK: source.vocabulary.blank, **self.inherited}
        self.model.interface.load_state_dict(source.interface.state_dict())
        for name, ours in self.model.output.named_parameters():
            theirs = source.output.get_parameter(name)
            usual = theirs[list(self.inherited.values())].mean(0)
            ours.copy_(torch.stack([theirs[rows[token]] if token in rows else usual for token in self.ids]))

    def loss(self, batch: Batch) -> Sums:
        logits, frames = self.model(batch.inputs, batch.lengths)  # [B, T, V]
        ids, counts = padded(
            [[self.ids[token] for token in self.tokens(text)] for text in batch.targets], frames.device
        )
        log_probs = logits.float().log_softmax(-1).transpose(0, 1)  # [T, B, V]
        # Speeding a clip up can leave it too few frames. It then counts for nothing.
        loss = F.ctc_loss(log_probs, ids, frames, counts, reduction="sum", zero_infinity=True)
        written = (logits.argmax(-1) != 0) & length_mask(frames, logits.shape[1])
        return {"loss": loss, "count": counts.sum(), "frames_written": written.sum()}

    def predict(self, corpus: Corpus) -> list[tuple[str, str]]:
        found = zoo.ASR(self.model).each(example.audio for example in corpus)
        return [(example.target, getattr(result, "text", "")) for example, result in paired(corpus, found)]

    def score(self, predictions: list[tuple[str, str]]) -> dict[str, float]:
        rates = error_rates(predictions, self.normalize)
        return {"cer": rates.cer, "wer": rates.wer}

    def merit(self, scores: Mapping[str, float]) -> float:
        return -scores["cer"]

    def trouble(self, means: Mapping[str, float]) -> str | None:
        # Every CTC model passes through writing nothing. Staying there is the fault.
        if self.progress < 0.4 or means["frames_written"] > 0.02:
            return None
        return (
            "the model has collapsed to writing only blanks. If the loss still falls, it needs more steps or a "
            "pretrained --init; if not, the learning rate is likely too high, or the texts are not those of the audio"
        )


def _classes(vocabulary: zoo.Vocabulary, lower: bool) -> dict[str, int]:
    """By the text that each adds. A class that is in lower case already wins over its capital."""
    spelled = {text: number for number, text in enumerate(vocabulary.spellings) if text and not is_marker(text)}
    if vocabulary.is_cased and not lower:
        return spelled
    return {text.lower(): spelled.get(text.lower(), number) for text, number in spelled.items()}
