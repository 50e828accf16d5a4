"""A search's passes through a decoder, as CUDA graphs.

A graph needs its tensors at fixed addresses and in fixed shapes. So the keys and values live on a stage that outlasts
the search, each pass is padded to a power of two in every direction, and the mask hides what is not real.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..key_values import Cache, KeyValues
from . import graphs
from .graphs import Graphs, bucket, power_of_two

Forward = Callable[..., Tensor]
"""The memory, its mask, a cache, a mask [B, N, slots + N], and inputs [B, N, ...] -> [B, N, D]."""

MIN_SLOTS, MIN_WIDTH, MEMORY_STEP = 64, 4, 32
SHARE_OF_GPU = 1 / 16  # a decoder gets no new stage once those that it has hold this much


class Stage:
    """Room for one search at a time, of so many rows over a memory of so many frames."""

    def __init__(self, rows: int, frames: int, memory: Tensor) -> None:
        self.memory = memory.new_zeros(rows, frames, memory.shape[2])
        self.memory_mask = memory.new_zeros(rows, frames, dtype=torch.bool)
        self.own: defaultdict[int, list[Tensor]] = defaultdict(list)  # by layer, the keys and the values
        self.of_memory: defaultdict[int, list[Tensor]] = defaultdict(list)
        self.room, self.graphs = 0, Graphs()
        self.user: Callable[[], Cache | None] = lambda: None

    def own_buffers(self) -> list[Tensor]:
        return [buffer for pair in list(self.own.values()) for buffer in pair]

    def bytes(self) -> int:
        return sum(x.nbytes for pair in (*self.own.values(), *self.of_memory.values()) for x in pair)

    def begin(self, memory: Tensor, memory_mask: Tensor) -> None:
        # A hidden slot has weight 0, and 0 times an earlier input's NaN is NaN.
        for buffer in (self.memory, self.memory_mask, *self.own_buffers()):
            buffer.zero_()
        rows, frames = memory_mask.shape
        self.memory[:rows, :frames], self.memory_mask[:rows, :frames] = memory, memory_mask

    def run(self, forward: Forward, depth: int, past: int, mask: Tensor, *inputs: Tensor) -> Tensor:
        if mask.shape[2] > self.room:
            self.room, self.graphs = mask.shape[2], Graphs()  # as the buffers move
        places = torch.arange(past, past + mask.shape[1], device=mask.device)
        return self.graphs.run(not past, partial(self._pass, forward, depth, not past), places, mask, *inputs)[0]

    def _pass(
        self, forward: Forward, depth: int, first: bool, places: Tensor, mask: Tensor, *inputs: Tensor
    ) -> list[Tensor]:
        cache, frames = Cache(), self.memory.shape[1]
        every_frame = torch.arange(frames, device=places.device) if first else None
        for number in range(depth):
            cache.own[number] = _InPlace(self.own[number], places, mask.shape[2])
            cache.memory[number] = _InPlace(self.of_memory[number], every_frame, frames)
        mask = mask.clone()
        mask[:, :, 0] |= ~mask.any(2)  # padding must see something, to have a position
        return [forward(self.memory, self.memory_mask, cache, mask, *inputs)]


class _InPlace(KeyValues):
    """Writes to the given places of a stage's buffers, if any are still to be written, and shows `slots` slots."""

    def __init__(self, buffers: list[Tensor], places: Tensor | None, slots: int) -> None:
        super().__init__()
        self._buffers, self.places, self.slots, self.size = buffers, places, slots, slots if places is None else 0

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        assert self.places is not None
        buffers, self.size = self._buffers, self.slots
        if not buffers or buffers[0].shape[2] < self.size:
            old = buffers or [key[:, :, :0], value[:, :, :0]]
            buffers[:] = [F.pad(buffer, (0, 0, 0, self.size - buffer.shape[2])) for buffer in old]
        for buffer, new in zip(buffers, (key, value), strict=True):
            buffer.index_copy_(2, self.places, new)
        return self.read()


class StagedCache(Cache):
    """What a search's cache turns into. A finished row stays where it is, as more rows cost a GPU next to nothing."""

    stage: Stage
    rows: slice | Tensor  # where the search's rows are on the stage
    filled = 0

    @property
    def size(self) -> int:
        return self.filled

    def keep_rows(self, rows: list[int]) -> None:
        self.rows = torch.arange(len(self.stage.memory), device=self.stage.memory.device)[self.rows][rows]

    @torch.inference_mode()
    def keep_slots(self, slots: Tensor) -> None:
        kept, self.filled = self._spread(slots.to(self.stage.memory.device), slots.shape[1]), slots.shape[1]
        for buffer in self.stage.own_buffers():
            index = kept[:, None, :, None].expand(-1, buffer.shape[1], -1, buffer.shape[3])
            buffer[:, :, : self.filled] = buffer.gather(2, index)

    @torch.inference_mode()
    def step(self, forward: Forward, depth: int, mask: Tensor, *inputs: Tensor) -> Tensor:
        past, count = self.filled, mask.shape[1]
        width = max(power_of_two(count), MIN_WIDTH)
        mask = self._spread(mask, width, max(power_of_two(past + width), MIN_SLOTS))
        states = self.stage.run(forward, depth, past, mask, *(self._spread(x, width, *x.shape[2:]) for x in inputs))
        self.filled += count
        return states[self.rows, :count]

    def _spread(self, x: Tensor, *shape: int) -> Tensor:
        """The search's rows in their places on the stage, padded with zeros to a shape."""
        spread = x.new_zeros(len(self.stage.memory), *shape)
        spread[(self.rows, *map(slice, x.shape[1:]))] = x
        return spread


@torch.inference_mode()
def put_on_stage(cache: Cache, stages: list[Stage], memory: Tensor, memory_mask: Tensor) -> None:
    """Turn a new search's cache into a `StagedCache`, if one of a decoder's stages is free or there is room for one."""
    shape = power_of_two(len(memory)), bucket(memory.shape[1], MEMORY_STEP)
    with graphs.LOCK:
        stage = next((stage for stage in stages if stage.memory_mask.shape == shape and stage.user() is None), None)
        if stage is None:
            if sum(stage.bytes() for stage in stages) > SHARE_OF_GPU * graphs.gibibytes(memory.device) * 2**30:
                return
            stages.append(stage := Stage(*shape, memory))
        stage.user = weakref.ref(cache)
    stage.begin(memory, memory_mask)
    cache.__class__ = StagedCache
    vars(cache).update(stage=stage, rows=slice(len(memory)))
