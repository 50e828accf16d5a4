"""A run's output folder. Every file in it is replaced whole, so a run may be killed at any moment.

config.json, model.safetensors, ...   the best model so far
best/, averaged/                      the two candidates, at the end of a run that averages
zoo-train/                            the state, kept checkpoints, settings, figures and scratch files
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from zoo.checkpoint import files, format
from zoo.checkpoint.files import read_safetensors
from zoo.errors import CheckpointError, OptionError, reason

from .data.corpus import Reader
from .processes import Processes
from .state import State

BEST, AVERAGED = "best", "averaged"
TAKEN = (format.CONFIG, format.WEIGHTS, *format.TOKEN_FILES, BEST, AVERAGED)


class RunFolder:
    def __init__(self, path: Path, processes: Processes) -> None:
        self.path, self.own, self.processes = path, path / "zoo-train", processes
        self.state_file, self.cache = self.own / "state.safetensors", self.own / "cache"
        self.scratch = self.own / "scratch" / str(processes.rank)
        self.reader = Reader(self.scratch)

    @contextmanager
    def claimed(self) -> Iterator[State | None]:
        """Hold the folder for this run alone, and give the state that an earlier start left."""
        with ExitStack() as stack:
            state = self.processes.from_first(lambda: self._claim(stack))
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            self.scratch.mkdir(parents=True, exist_ok=True)
            if state is None and not self.processes.is_first:  # it may be on another disk
                shutil.rmtree(self.cache, ignore_errors=True)
            self.processes.gathered(None)  # all wait, so that nobody clears what another has begun to write
            yield state

    def _claim(self, stack: ExitStack) -> State | None:
        if not self.state_file.exists() and (taken := [name for name in TAKEN if (self.path / name).exists()]):
            raise OptionError(f"{self.path}: already holds {taken[0]}; choose another folder")
        self.own.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.own / "lock", blocking=False))
        except Timeout:
            raise OptionError(f"{self.path}: another run is using this folder") from None
        folders = (self.path, self.own, self.path / BEST, self.path / AVERAGED)
        for leftover in (self.scratch.parent, *(found for one in folders for found in one.glob(f"{files.STAGING}*"))):
            shutil.rmtree(leftover, ignore_errors=True)
        if self.state_file.exists():
            return State.parse(read_safetensors(self.state_file)[1], self.state_file)
        shutil.rmtree(self.cache, ignore_errors=True)
        return None

    def checkpoint(self, step: float) -> Path:
        return self.own / f"step-{step:.0f}.safetensors"

    def save(self, state: State, tensors: Mapping[str, Tensor]) -> None:
        """Only then may the checkpoints go that the state no longer lists."""
        write_tensors(self.state_file, tensors, state.metadata())
        for file in set(self.own.glob("step-*.safetensors")) - {self.checkpoint(step) for _, step in state.best}:
            file.unlink()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as partial:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial, metadata)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the path's place."""
    try:
        with files.replacing(path) as partial:
            yield partial
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path}: cannot be written: {reason(error)}") from error
