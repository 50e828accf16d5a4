"""CUDA graphs: a function's kernels, recorded once and then launched together.

On a small input a GPU waits for Python, which takes longer to launch each kernel than the kernel takes to run.
"""

import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .twin import kind_of, untouched

Function = Callable[..., Sequence[Tensor]]

MAX_GRAPHS = 128  # of one function. Further shapes run as usual, since recording again and again would cost more.
LOCK = threading.RLock()  # graphs share their buffers, so each call's copies and launch must stay together
_OUR_LAYERS = ("torch.nn.", __name__.removesuffix("runtime.graphs"))


def bucket(size: int, step: int) -> int:
    """A size rounded up, by less than `step` or an eighth, so that few shapes come about."""
    return size + -size % max(step, power_of_two(size) // 16)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def gibibytes(device: torch.device) -> float:
    return float(torch.cuda.get_device_properties(device).total_memory / 2**30)


def may_replay(device: torch.device) -> bool:
    """The default stream keeps all threads' replays in order. Whoever records a graph of their own is on another."""
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


class Graphs:
    """One graph for each key and shape that comes a second time."""

    def __init__(self) -> None:
        self.seen: set[Hashable] = set()
        self.recorded: dict[Hashable, Recording] = {}

    def run(self, key: Hashable, function: Function, *inputs: Tensor) -> Sequence[Tensor]:
        """`function(*inputs)`. The key stands for all else that the function's kernels depend on."""
        key = key, *((x.shape, x.dtype) for x in inputs)
        with LOCK:
            if key not in self.recorded and len(self.recorded) < MAX_GRAPHS:
                if key in self.seen:
                    self.recorded[key] = Recording(function, inputs, next(iter(self.recorded.values()), None))
                self.seen.add(key)
            if key in self.recorded:
                return [y.clone() for y in self.recorded[key].replay(inputs)]
        return function(*inputs)


class Recording:
    """A graph, with the tensors that it reads and writes. It takes its working memory from that of `beside`."""

    @torch.inference_mode()
    def __init__(self, function: Function, inputs: Sequence[Tensor], beside: "Recording | None") -> None:
        self.inputs, self.graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        device = inputs[0].device
        usual, aside = torch.cuda.current_stream(device), _stream(device)
        aside.wait_stream(usual)
        with torch.cuda.device(device), torch.cuda.stream(aside):
            function(*self.inputs)  # libraries set themselves up for each thread and stream, which must not be recorded
            # `torch.cuda.graph` would halt the whole GPU and empty the allocator's cache, under other threads' feet.
            self.graph.capture_begin(pool=beside.graph.pool() if beside else None, capture_error_mode="relaxed")
            try:
                self.outputs = function(*self.inputs)
            finally:
                self.graph.capture_end()
                usual.wait_stream(aside)

    @torch.inference_mode()
    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs last until the next replay of any graph that shares this one's memory."""
        for held, x in zip(self.inputs, inputs, strict=True):
            held.copy_(x)
        self.graph.replay()
        return self.outputs


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Snapshot:
    """A module as it was when its graphs were recorded.

    A graph reads the weights where they lie, so it sees a change to their values. It would miss any other change.
    """

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        # A graph runs no Python, so it would skip a hook, and whatever a user's layer does besides launch kernels.
        ours = {kind for kind in map(kind_of, modules) if kind.__module__.startswith(_OUR_LAYERS)}
        hooked = _global_forward_hooks or _global_forward_pre_hooks or not untouched(modules, ours, any_gelu=True)
        self.recordable = not hooked and not any(each.training for each in modules)

        self.views: list[Iterable[Any]] = [_global_forward_hooks.values(), _global_forward_pre_hooks.values()]
        for own in map(vars, modules):
            tables = (own[name] for name in ("_modules", "_parameters", "_buffers", "_forward_hooks"))
            self.views += [table.values() for table in (own, *tables, own["_forward_pre_hooks"])]
        self.values = list(chain.from_iterable(self.views))
        self.tensors = [value for value in self.values if isinstance(value, Tensor) and self.recordable]
        self.addresses = list(map(Tensor.data_ptr, self.tensors))

    def holds(self) -> bool:
        values = list(chain.from_iterable(self.views))
        same = len(values) == len(self.values) and all(map(operator.is_, values, self.values))
        return same and list(map(Tensor.data_ptr, self.tensors)) == self.addresses
