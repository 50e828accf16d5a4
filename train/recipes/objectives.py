"""Mu2SLAM's losses. Each is a weighted mean over a batch of each example's mean over the positions that count.

unpaired x      masked      the encoder reads x with spans hidden, and names each hidden id
                denoising   the decoder writes the hidden spans, with MASK before each, as T5's does
pair x, y       forward     the decoder writes y from x
                backward    the decoder writes x from y
                alignment   both of the first two, on x followed by y, so that each may give away the other
                ctc         the encoder spells y, if it is the transcript of x
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.layers import length_mask
from zoo.models.mu2slam import BLANK, END, MASK, SPECIAL, START, Modality, Mu2SLAM

from .base import padded

NEIGHBOURS = 5  # of an id, among which noise chooses

Memory = tuple[Tensor, Tensor]


class Side(NamedTuple):
    """A batch of speech or of text, as the encoder reads it and as the decoder writes it."""

    modality: Modality
    languages: Tensor
    inputs: Tensor
    """Mels [B, F, mels], or the ids."""
    input_lengths: Tensor
    ids: Tensor
    """[B, T], one for each of the encoder's positions."""
    lengths: Tensor
    weights: Tensor
    """[B]: each row's length over the usual one. So a position counts alike in any batch, pass or process."""


def hidden_spans(side: Side, share: float, span: int) -> Tensor:
    """[B, T], True at just that share of each row, and one place at least: in blocks of `span`, which may adjoin."""
    (batch, size), device = side.ids.shape, side.ids.device
    blocks = (torch.arange(size, device=device) + torch.randint(span, (batch, 1), device=device)) // span
    scores = torch.rand(batch, size + 1, device=device).gather(1, blocks)
    rank = scores.masked_fill(~length_mask(side.lengths, size), 2).argsort(dim=1, stable=True).argsort(1)
    return rank < (share * side.lengths).round().clamp(min=1)[:, None]


def encoded(model: Mu2SLAM, *sides: Side, hidden: list[Tensor] | None = None) -> Memory:
    """One side, or in each row the second right after the end of the first."""
    (x, lengths), *others = (
        model.embed(side.inputs, side.languages, side.input_lengths, hidden[number] if hidden else None)
        for number, side in enumerate(sides)
    )
    for y, more in others:
        real = torch.cat([length_mask(lengths, x.shape[1]), length_mask(more, y.shape[1])], 1)
        lengths = lengths + more
        places = (~real).argsort(dim=1, stable=True)[:, : int(lengths.max())]
        x = torch.cat([x, y], 1).take_along_dim(places[:, :, None], 1)
    return model.remember(x, lengths)


def written(model: Mu2SLAM, memory: Memory, target: Side, noise: float = 0.0) -> Tensor:
    """The decoder's loss on a target and its END. `noise` is the share of its inputs that become near neighbours."""
    inputs = with_neighbours(model, target.ids, noise) if noise else target.ids
    wanted = F.pad(target.ids, (0, 1)).scatter(1, target.lengths[:, None], END)  # [B, T + 1]
    condition = model.condition(target.languages, target.modality)
    states = model.decoder(F.pad(inputs, (1, 0), value=START), *memory, condition=condition)
    counts = length_mask(target.lengths + 1, wanted.shape[1])
    return _mean(model.logits(states[counts], target.modality), wanted, counts, target.weights)


def recalled(model: Mu2SLAM, sides: list[Side], hidden: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The encoder's and the decoder's losses on the hidden places, each a mean over the sides."""
    memory, masked, denoised = encoded(model, *sides, hidden=hidden), [], []
    start = torch.zeros_like(sides[0].lengths)
    for side, places in zip(sides, hidden, strict=True):
        rows, columns = places.nonzero(as_tuple=True)
        states = memory[0][rows, start[rows] + columns]  # [N, D]
        masked.append(_mean(model.logits(model.masked_head(states), side.modality), side.ids, places, side.weights))
        denoised.append(written(model, memory, spans_of(side, places)))
        start = start + side.lengths
    return torch.stack(masked).mean(), torch.stack(denoised).mean()


def spans_of(side: Side, hidden: Tensor) -> Side:
    """Of a b c d e with b, c and e hidden: MASK b c MASK e."""
    opens = hidden & ~F.pad(hidden, (1, 0))[:, :-1]
    both, kept = torch.stack([torch.full_like(side.ids, MASK), side.ids], 2), torch.stack([opens, hidden], 2)
    ids, lengths = padded([row.tolist() for row in both[kept].cpu().split(kept.sum((1, 2)).tolist())], hidden.device)
    return side._replace(ids=ids, lengths=lengths)


def spelled(model: Mu2SLAM, memory: Memory, transcript: Side) -> Tensor:
    """CTC, over the text ids. A clip with too few frames for its transcript counts for nothing."""
    log_probs, counts = model.ctc_logits(memory[0]).float().log_softmax(-1).transpose(0, 1), transcript.lengths
    losses = F.ctc_loss(log_probs, transcript.ids, memory[1].sum(1), counts, BLANK, "none", zero_infinity=True)
    return (losses * transcript.weights / counts).mean()


@torch.no_grad()
def with_neighbours(model: Mu2SLAM, ids: Tensor, share: float) -> Tensor:
    """A share of the text ids, each replaced by one of those whose embeddings are nearest to its own."""
    chosen = (torch.rand(ids.shape, device=ids.device) < share) & (ids >= len(SPECIAL))
    table = F.normalize(model.decoder.embedding.weight[: model.config.text_ids], dim=1)
    likeness = (table[ids[chosen]] @ table.T).scatter(1, ids[chosen][:, None], -torch.inf)  # [N, text ids]
    likeness[:, : len(SPECIAL)] = -torch.inf
    nearest = likeness.topk(NEIGHBOURS).indices
    picks = torch.randint(NEIGHBOURS, (len(nearest), 1), device=ids.device)
    return ids.masked_scatter(chosen, nearest.gather(1, picks))


def _mean(logits: Tensor, ids: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
    """Of the logits [N, V] at the N places of [B, T] that count."""
    weights = (weights / counts.sum(1))[:, None].expand_as(counts)[counts]
    return (F.cross_entropy(logits.float(), ids[counts], reduction="none") * weights).sum() / len(counts)
