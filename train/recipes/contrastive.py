"""Pre-training in the manner of wav2vec 2.0 (Baevski et al., 2020), on a Conformer.

    mels [B, F, mels] -> patches hidden -> Conformer -> projection -> context [B, T, P]
          \\-> stacked to the Conformer's frames -> Quantizer -> targets [B, T, P]

At a hidden frame, the context must be nearer to that frame's target than to those of the clip's other hidden frames.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo import audio
from zoo.errors import AudioError, OptionError, ZooError
from zoo.layers import random_spans, stacked
from zoo.models.conformer import Conformer
from zoo.tasks.task import evaluating
from zoo.text.manifest import Record

from ..data.batches import Batch
from ..data.corpus import Corpus, Example
from ..folder import write_tensors
from ..settings import ContrastiveSettings
from ..starting import PRETRAINING_HEAD
from ..wrapping import wrapped
from .base import Sums
from .speech import SpeechRecipe

HOT, COLD = 2.0, 0.5  # the Gumbel softmax's temperature at the start and at the end


class Quantizer(nn.Module):
    """One entry from each of G codebooks of V, chosen by a Gumbel softmax (Jang et al., 2017), then projected."""

    def __init__(self, inputs: int, settings: ContrastiveSettings) -> None:
        super().__init__()
        groups, codes, width = settings.groups, settings.codes, settings.projection
        self.scores = nn.Linear(inputs, groups * codes)
        self.codebooks = nn.Parameter(torch.randn(groups, codes, width))
        self.projection = nn.Linear(groups * width, width)
        nn.init.normal_(self.scores.weight)  # large scores, so that the input and not the noise chooses from the start

    def forward(self, x: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """[N, inputs] -> the targets [N, P], their codes [N, G], and the codes' probabilities [N, G, V]."""
        logits = self.scores(x).float().unflatten(1, self.codebooks.shape[:2])
        if self.training:
            chosen = F.gumbel_softmax(logits, temperature, hard=True)
        else:
            chosen = F.one_hot(logits.argmax(-1), logits.shape[-1]).float()
        entries = torch.einsum("ngv,gvp->ngp", chosen, self.codebooks)
        return self.projection(entries.flatten(1)), chosen.argmax(-1), logits.softmax(-1)


class ContrastiveRecipe(SpeechRecipe):
    settings: ContrastiveSettings
    encoder: Conformer

    def __init__(self, settings: ContrastiveSettings) -> None:
        super().__init__(settings)
        if not isinstance(self.encoder, Conformer):
            raise OptionError(f"{settings.init}: contrastive pre-training needs a Conformer")
        self.segment_seconds = (self.max_seconds, self.max_seconds)
        self.span = max(round(settings.mask_seconds * self.rate / self.encoder.hop), 2)

    def examples(self, record: Record) -> Iterable[Example | ZooError]:
        return self.in_pieces(record, None, self.max_seconds)

    def build(self, corpus: Corpus) -> None:
        self.take_source()
        self.model, config = self.encoder, self.encoder.config
        self.projection = nn.Linear(config.dim, self.settings.projection)
        self.quantizer = Quantizer(config.subsampling * config.mels, self.settings)

    def loss(self, batch: Batch) -> Sums:
        return self._contrasted(batch.inputs, batch.lengths)[0]

    def _contrasted(self, waveform: Tensor, lengths: Tensor) -> tuple[Sums, Tensor]:
        """Also the hidden frames' codes [N, G]."""
        settings, stack = self.settings, self.encoder.config.subsampling
        mels, frames = self.encoder.features(waveform, lengths)  # [B, F, mels]
        stacks = stacked(mels, stack)  # [B, T, 4 mels]
        hidden = random_spans(frames // stack, stacks.shape[1], settings.mask_share, self.span, 1)  # [B, T]
        heard = mels.masked_fill(hidden.repeat_interleave(stack, 1)[:, : mels.shape[1], None], 0)
        with wrapped([self.encoder.features], lambda *_: (heard, frames)):
            context = self.projection(self.encoder(waveform, lengths)[0][:, : hidden.shape[1]][hidden])  # [N, P]
        targets, codes, probabilities = self.quantizer(stacks[hidden], HOT * (COLD / HOT) ** self.progress)

        sums = Counter[str]()
        for clip in zip(*(x.split(hidden.sum(1).tolist()) for x in (context, targets, codes)), strict=True):
            sums.update(self._contrast(*clip))
        count, mean = hidden.sum(), probabilities.sum(0) / max(len(codes), 1)  # [G, V]
        unused = 1 - _perplexity(mean).mean() / settings.codes
        sums.update(loss=settings.diversity * unused * count, perplexity=_perplexity(mean.detach()).mean() * count)  # type: ignore[call-overload]
        return {**sums, "count": count}, codes  # type: ignore[dict-item]

    def _contrast(self, context: Tensor, targets: Tensor, codes: Tensor) -> Sums:
        """Over one clip's M hidden frames. A frame with the same codes has the same target, so it is no negative."""
        scores = F.normalize(context.float(), dim=1) @ F.normalize(targets.float(), dim=1).T / self.settings.temperature
        different = (codes[:, None] != codes[None]).any(-1)  # [M, M]
        place = torch.rand(scores.shape, device=scores.device).masked_fill(~different, 2).argsort(1).argsort(1)
        negative = different & (place < self.settings.negatives)
        right, wrong = scores.diagonal(), scores.masked_fill(~negative, -torch.inf)
        loss = torch.cat([right[:, None], wrong], 1).logsumexp(1) - right
        won = (right[:, None] > wrong).all(1)
        return {"loss": loss.sum(), "accuracy": won.sum(), "chance": (1 / (1 + negative.sum(1))).sum()}

    @torch.no_grad()
    def predict(self, corpus: Corpus) -> list[tuple[dict[str, float], Tensor]]:
        found = []
        for example in corpus:
            torch.manual_seed(round(1000 * example.length))  # the same patches at every evaluation
            with suppress(AudioError), evaluating(self):
                samples = audio.read(example.audio, self.rate)[: round(self.max_seconds * self.rate)].to(self.device)
                sums, codes = self._contrasted(samples[None], torch.tensor([len(samples)], device=self.device))
                found.append(({name: float(sums[name]) for name in ("accuracy", "chance")}, codes.cpu()))
        return found

    def score(self, predictions: list[tuple[dict[str, float], Tensor]]) -> dict[str, float]:
        codes = torch.cat([torch.zeros(0, self.settings.groups).long(), *(codes for _, codes in predictions)])
        count = max(len(codes), 1)
        shares = torch.stack([group.bincount(minlength=self.settings.codes) for group in codes.T]) / count
        means = {name: sum(sums[name] for sums, _ in predictions) / count for name in ("accuracy", "chance")}
        return means | {"perplexity": float(_perplexity(shares).mean())}

    def trouble(self, means: Mapping[str, float]) -> str | None:
        if means["perplexity"] > 1 + min(self.settings.codes / 30, 4):
            return None
        return "the codebooks have collapsed to a few codes; raise --diversity, or lower the learning rate"

    def save(self, folder: Path) -> None:
        super().save(folder)
        head = {name: x for name, x in self.state_dict().items() if name.startswith(("projection", "quantizer"))}
        write_tensors(folder / PRETRAINING_HEAD, head)

    def _spectrograms(self) -> Iterable[nn.Module]:
        return ()  # the patches are part of the objective, and the targets come from the whole spectrogram


def _perplexity(shares: Tensor) -> Tensor:
    """[G, V] -> [G]: how many codes are in use, in effect."""
    return (-(shares * shares.clamp(min=1e-10).log()).sum(1)).exp()
