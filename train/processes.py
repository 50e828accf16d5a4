"""One process, or the several that `torchrun` starts, behind the few operations that training needs of them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zoo import runtime
from zoo.errors import ZooError
from zoo.models.hubert import Hubert

PATIENCE = timedelta(hours=2)  # one process may read its data, or score its share, far more slowly than another


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def synchronised(self, module: nn.Module, skips: bool) -> nn.Module:
        """The module, with its gradients averaged over the processes. HuBERT leaves some weights out of a step."""
        if self.count == 1:
            return module
        skips = skips or any(isinstance(part, Hubert) for part in module.modules())
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=skips)

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def gathered[Value](self, value: Value) -> list[Value]:
        """Each process's value, in order of rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first[Value](self, action: Callable[[], Value]) -> Value:
        """The first process acts, and all get its result or its error. So only it needs to see the output folder."""
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = action() if self.is_first else None
        except (ZooError, OSError) as error:
            outcome[1] = error
        if self.count > 1:
            dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def tensors_from_first(self, read: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """One at a time, as a message passes whole through each GPU's memory."""
        own = cache(read)
        names = self.from_first(lambda: list(own()))
        return {name: self.from_first(lambda: own()[name].clone()) for name in names}  # noqa: B023


@contextmanager
def joined(device: str) -> Iterator[Processes]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(runtime.checked_device(device))
        return
    on_gpu = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    chosen = runtime.checked_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else device)
    if on_gpu:
        torch.cuda.set_device(chosen)
    if ours := not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(chosen), timeout=PATIENCE)
    try:
        yield Processes(chosen, dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C, or a scheduler's SIGTERM, only sets an event, so a step can finish. A second Ctrl-C does not wait."""
    asked = threading.Event()

    def request(number: int, frame: object) -> None:
        if number == signal.SIGINT and asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, request) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def leave_signals(worker: int) -> None:
    """Signals go to a whole process group. A data worker must outlive them, until its parent has saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
