"""What the loop asks of a recipe."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import zoo
from zoo import runtime
from zoo.errors import ZooError
from zoo.tasks.task import evaluating
from zoo.text.manifest import Record

from ..data.batches import Batch, Loader, Plan, Steps
from ..data.corpus import Corpus, Example, Reader
from ..folder import RunFolder
from ..low_rank import LowRank
from ..settings import Settings
from ..wrapping import as_inference, recomputed, wrapped

WHOLE_OUTPUT_EVERY = 8  # steps

Sums = dict[str, Tensor]
"""Over a batch: `loss`, the `count` that it is to be divided by, and any other figure to report as such a mean."""


class Recipe(nn.Module):
    """The loop calls `read`, `build` and `loader` once each, then `forward`, and now and then `predict` and `score`."""

    columns: ClassVar[Sequence[str]]
    """A table's header has one of these."""
    least_batch: ClassVar[int] = 1
    skips_weights: ClassVar[bool] = False
    """A pass may leave some of them without a gradient."""

    settings: Settings
    model: nn.Module

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.frozen: list[nn.Module] = []
        self.adapter: LowRank | None = None
        self.step = 0
        self.progress = 0.0  # the share of the run that is done
        self.notes: dict[str, str] = {}  # what `build` made and might not make alike again; a resumed run gets it back

    def examples(self, record: Record) -> Iterable[Example | ZooError]:
        """A row's examples. What is wrong with the row or with one of them is raised, or given in its place."""
        raise NotImplementedError

    def read(self, reader: Reader) -> tuple[Corpus, Corpus]:
        """The examples to learn from, and those to score on, of which there may be none."""
        train, dev = reader.read(self.settings.train, self.columns, self.examples)
        if self.settings.dev:
            dev, _ = reader.read(self.settings.dev, self.columns, self.examples, dev=True)
        return train, dev

    def build(self, corpus: Corpus) -> None:
        """Make `model`, with the vocabulary or the labels that the data needs."""
        raise NotImplementedError

    def loader(self, corpus: Corpus, folder: RunFolder) -> Loader:
        return Loader(corpus, self.settings.seed)

    def plan(self, corpus: Corpus, processes: int) -> Steps:
        return self.plain_plan(corpus, processes)

    def plain_plan(self, corpus: Corpus, processes: int) -> Plan:
        size = self.settings.batch_size * self.settings.accumulate * processes
        return Plan(corpus.lengths, size, math.inf, self.least_batch * processes, self.settings.seed)

    def learning_rates(self) -> dict[nn.Parameter, float]:
        return {weight: self.settings.learning_rate for weight in self.parameters() if weight.requires_grad}

    def prepare(self) -> None:
        """Get ready for steps. Saving or scoring a model unpacks some of it, so this follows both."""
        self.train()
        for module in self.frozen:
            runtime.pack(module)
        runtime.pack_for_training(self)

    def layers(self) -> Iterator[nn.Module]:
        """Those of the model's encoder and decoder."""
        stacks = (module for name, module in self.model.named_modules() if name.rpartition(".")[2] == "layers")
        return (layer for stack in stacks for layer in stack.children())

    def forward(self, batch: Batch) -> Sums:
        layers = (layer for layer in self.layers() if layer.training)
        with wrapped(self.frozen, as_inference), wrapped(layers if self.settings.recompute else (), recomputed):
            return self.loss(batch)

    @torch.no_grad()
    def settle(self, batches: Iterable[Batch]) -> None:
        """Measure batch norm's statistics afresh. The running ones trail the weights, and come from like lengths."""
        if not (
            norms := [module for module in self.modules() if isinstance(module, nn.BatchNorm1d) and module.training]
        ):
            return
        with evaluating(self):
            momenta = [norm.train().momentum for norm in norms]
            for number, batch in enumerate(batches, start=1):
                for norm in norms:
                    norm.momentum = 1 / number  # a plain mean
                self(batch.to(self.device))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum

    def loss(self, batch: Batch) -> Sums:
        raise NotImplementedError

    def loss_among(self, pieces: Tensor, output: nn.Linear, states: Tensor, targets: Tensor) -> Sums:
        """`token_loss(output(states), targets)`, over just the `pieces` of a large vocabulary that targets use.

        Seeing the others now and then keeps them unlikely. An output layer that learns always sees them all.
        """
        pieces, may_cut = pieces.to(states.device), output.bias is None and not output.weight.requires_grad
        if not may_cut or self.step % WHOLE_OUTPUT_EVERY == 0 or not torch.isin(targets, pieces).all():
            return token_loss(output(states), targets)
        return token_loss(F.linear(states, output.weight[pieces]), torch.searchsorted(pieces, targets))

    def predict(self, corpus: Corpus) -> list[Any]:
        """For each example, what `score` needs. It comes from the same task that users call."""
        raise NotImplementedError

    def score(self, predictions: list[Any]) -> dict[str, float]:
        raise NotImplementedError

    def merit(self, scores: Mapping[str, float]) -> float:
        """Higher is better. Of equals, the later checkpoint wins."""
        return 0.0

    def trouble(self, means: Mapping[str, float]) -> str | None:
        """What the figures since the last evaluation show to be wrong, and the likely cause."""
        return None

    def save(self, folder: Path) -> None:
        if self.adapter is None:
            zoo.save(self.model, folder)
        else:
            self.adapter.save(self.model, folder, self.settings)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def paired(corpus: Corpus, results: Iterable[Any]) -> Iterator[tuple[Example, Any]]:
    """Each dev example with a task's result, or with its error, which scores as a wrong answer."""
    for example, result in zip(corpus, results, strict=True):
        if isinstance(result, ZooError):
            logging.getLogger(__name__).warning("%s: %s; it is scored as wrong", example.where, result)
        yield example, result


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids [B, T] and their lengths [B]."""
    ids = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True)
    return ids.to(device), torch.tensor([len(row) for row in rows], device=device)


def token_loss(logits: Tensor, targets: Tensor) -> Sums:
    """Of [N, V] and [N]."""
    loss, right = F.cross_entropy(logits.float(), targets, reduction="sum"), logits.argmax(1) == targets
    return {"loss": loss, "count": torch.tensor(len(targets)), "accuracy": right.sum()}
