"""What a decoder's attention layers remember from one step to the next. It belongs to the call, not to the model."""

from collections import defaultdict

import torch
from torch import Tensor


class KeyValues:
    """One attention layer's keys and values, in S slots that fill in the order in which tokens are fed."""

    def __init__(self) -> None:
        self.size = 0
        self._buffers: list[Tensor] = []  # the keys and the values, each [B, H, room, d]
        self._lent = False  # they are another cache's, so they must not be written
        self.query: Tensor | None = None  # the last that was put to a memory, for those who want its attention weights

    def lend(self, rows: slice) -> "KeyValues":
        """These rows, with no copy until the borrower moves one."""
        other = KeyValues()
        other.size, other._buffers, other._lent = self.size, [buffer[rows] for buffer in self._buffers], True
        return other

    def read(self) -> tuple[Tensor, Tensor]:
        keys, values = self._buffers
        return keys[:, :, : self.size], values[:, :, : self.size]

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add [B, H, N, d] of each, and give all that there are now."""
        start, self.size = self.size, self.size + key.shape[2]
        if not self._buffers:
            self._buffers = [key.contiguous(), value.contiguous()]
            return self.read()
        for index, new in enumerate((key, value)):
            buffer = self._buffers[index]
            if buffer.shape[2] < self.size:  # doubling the room keeps the cost of a step constant
                self._buffers[index] = new.new_empty(*new.shape[:2], max(2 * self.size, 32), new.shape[3])
                self._buffers[index][:, :, :start] = buffer[:, :, :start]
            self._buffers[index][:, :, start : self.size] = new
        return self.read()

    def keep_rows(self, rows: list[int]) -> None:
        """Keep these rows, in this order. Only those that change place are copied."""
        moves = [(place, row) for place, row in enumerate(rows) if place != row]
        if moves and self._lent:
            self._buffers, self._lent = [buffer[rows] for buffer in self._buffers], False
        elif moves and self._buffers:
            places, sources = torch.tensor(moves).T
            for filled in self.read():
                filled[places] = filled[sources]
        self._buffers = [buffer[: len(rows)] for buffer in self._buffers]

    def keep_slots(self, slots: Tensor) -> None:
        """Keep these slots of each row, [B, S']."""
        for filled in self.read():
            for row, kept in zip(filled, slots.to(filled.device), strict=True):
                row[:, : len(kept)] = row.index_select(1, kept)
        self.size = slots.shape[1]


class Cache:
    """The keys and values of a whole decoder, by layer number. For inference only, as it is written in place."""

    def __init__(self) -> None:
        self.own: defaultdict[int, KeyValues] = defaultdict(KeyValues)  # of the tokens fed so far
        self.memory: defaultdict[int, KeyValues] = defaultdict(KeyValues)  # of the encoder's output

    @property
    def size(self) -> int:
        """How many slots are filled."""
        return self.own[0].size

    def afresh(self, rows: slice = slice(None)) -> "Cache":
        """A cache for other tokens over the same memory, or these rows of it."""
        other = Cache()
        other.memory.update({number: layer.lend(rows) for number, layer in self.memory.items()})
        return other

    def keep_rows(self, rows: list[int]) -> None:
        for layer in (*self.own.values(), *self.memory.values()):
            layer.keep_rows(rows)

    def keep_slots(self, slots: Tensor) -> None:
        for layer in self.own.values():
            layer.keep_slots(slots)


def causal_mask(tokens: Tensor, cache: Cache | None) -> Tensor:
    """[B, N] -> [1, N, S + N]: each new token sees the cache's S slots, the new tokens before it, and itself."""
    past, count = 0 if cache is None else cache.size, tokens.shape[1]
    return torch.ones(1, count, past + count, dtype=torch.bool, device=tokens.device).tril(past)
