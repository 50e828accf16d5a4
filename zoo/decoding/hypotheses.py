"""Unfinished hypotheses, and how a batch of them is fed to a decoder.

All hypotheses of one input share one row of the cache. Each token that is fed takes the next slot, and a mask
shows it only the slots of its own past. So a beam is never reordered, the memory's keys serve all its
hypotheses, and a draft that proves wrong is never looked at again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..key_values import Cache
from .constraint import Constraint

MAX_DRAFT = 47  # tokens. More are seldom all right.

Decode = Callable[[Tensor, Tensor, Tensor, Cache, Tensor], Tensor]
"""Ids [B, N], the memory [B, S, D], its mask [B, S], a cache, and a mask [B, N, slots + N] -> logits [B, N, V]."""


@dataclass
class Path:
    ids: tuple[int, ...]  # from the prompt on
    score: float
    constraint: Constraint | None
    draft: tuple[int, ...] = ()  # guesses at the next ids, which were fed after these
    slots: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of the ids and the draft, as far as fed
    log_probs: np.ndarray | None = None  # [1 + len(draft), V]: after the last id, and after each guess

    def then(self, token: int, score: float) -> "Path":
        """The path one token on. If the draft foresaw that token, what follows it is already scored."""
        ids, constraint = (*self.ids, token), self.constraint and self.constraint.after(token)
        if self.draft[:1] == (token,) and self.log_probs is not None:
            return Path(ids, score, constraint, self.draft[1:], self.slots, self.log_probs[1:])
        return Path(ids, score, constraint, (), self.slots[: len(self.ids)])

    def next_log_probs(self) -> np.ndarray:
        assert self.log_probs is not None
        return self.log_probs[0]

    def guess(self, limit: int) -> tuple[int, ...]:
        draft: list[int] = []
        constraint = self.constraint
        while constraint is not None and len(draft) < limit and (token := constraint.guess()) is not None:
            draft.append(token)
            constraint = constraint.after(token)
        return tuple(draft)


class Scorer:
    """A decoder, with the memory and the cache of the inputs that are still being searched."""

    def __init__(
        self, decode: Decode, memory: Tensor, memory_mask: Tensor, cache: Cache, temperature: float, pass_size: int
    ) -> None:
        self.decode, self.memory, self.memory_mask, self.cache = decode, memory, memory_mask, cache
        self.temperature, self.pass_size = temperature, pass_size

    def keep(self, rows: list[int]) -> None:
        self.memory, self.memory_mask = self.memory[rows], self.memory_mask[rows]
        self.cache.keep_rows(rows)

    def score(self, beams: Sequence[Sequence[Path]]) -> None:
        """Give `log_probs` to each path that has none, in one pass. `beams` has the paths of each row."""
        self._free_slots(beams)
        waiting = [[path for path in beam if path.log_probs is None] for beam in beams]
        draft_limit = min(self.pass_size // (len(beams) * max(map(len, waiting))) - 1, MAX_DRAFT)

        rows: list[list[int]] = [[] for _ in beams]
        spans = []
        for row, paths in enumerate(waiting):
            for path in paths:
                path.draft, start = path.guess(draft_limit), len(rows[row])
                rows[row] += path.ids[len(path.slots) :] + path.draft
                spans.append((path, row, start, len(rows[row])))

        past, width = self.cache.size, max(map(len, rows))
        mask, slots = np.zeros((len(rows), width, past + width), bool), np.arange(past, past + width)
        mask[:, :, past:] = np.eye(width, dtype=bool)  # padding sees only itself
        causal = np.tri(width, dtype=bool)
        for path, row, start, end in spans:
            mask[row, start:end, path.slots] = True
            mask[row, start:end, past + start : past + end] = causal[start:end, start:end]
            path.slots = np.concatenate([path.slots, slots[start:end]])

        device = self.memory.device
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)
        logits = self.decode(ids, self.memory, self.memory_mask, self.cache, torch.from_numpy(mask).to(device)).float()
        log_probs = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1).cpu().numpy()
        for path, row, _, end in spans:
            path.log_probs = log_probs[row, end - len(path.draft) - 1 : end]

    def _free_slots(self, beams: Sequence[Sequence[Path]]) -> None:
        """Once a third of the slots belong to abandoned paths and drafts, close up the others."""
        if self.cache.size < max(64, 1.5 * max(len(beam[0].slots) for beam in beams)):
            return
        used = [np.bincount(np.concatenate([path.slots for path in beam])).nonzero()[0] for beam in beams]
        size = max(map(len, used))
        if 1.5 * size <= self.cache.size:
            self.cache.keep_slots(torch.from_numpy(np.stack([np.resize(slots, size) for slots in used])))
            for beam, slots in zip(beams, used, strict=True):
                for path in beam:
                    path.slots = slots.searchsorted(path.slots)
