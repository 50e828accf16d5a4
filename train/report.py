"""What a run shows: a progress bar, a line for each evaluation, a file of those figures, and TensorBoard's curves."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from .folder import replacing

_log = logging.getLogger(__name__)

QUIET_SECONDS = 60  # with no terminal to show the bar, a line comes this often


class Report:
    def __init__(self, folder: Path, bar: tqdm, curves: Any) -> None:
        self.folder, self.bar, self.curves, self.spoke = folder, bar, curves, time.monotonic()

    def step(self, step: int, figures: Mapping[str, float]) -> None:
        self._draw("train", step, figures)
        self.bar.set_postfix_str(f"loss {figures['loss']:.3f}", refresh=False)
        self.bar.update(step - self.bar.n)
        if self.bar.disable and time.monotonic() > self.spoke + QUIET_SECONDS:
            self._say(f"step {step} of {self.bar.total}: loss {figures['loss']:.3f}")

    def evaluation(self, row: Mapping[str, Any]) -> None:
        self._draw("dev", row["step"], row["dev"])
        dev = f"; dev: {listed(row['dev'])}" if row["dev"] else ""
        self._say(f"step {row['step']} of {self.bar.total}: {listed(row['train'])}{dev}")

    def history(self, rows: list[dict[str, Any]]) -> None:
        with replacing(self.folder / "metrics.jsonl") as file:
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _say(self, line: str) -> None:
        _log.info("%s", line)
        self.spoke = time.monotonic()

    def _draw(self, group: str, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items() if self.curves else ():
            self.curves.add_scalar(f"{group}/{name}", value, step)


@contextmanager
def reporting(folder: Path, step: int, steps: int, shown: bool) -> Iterator[Report]:
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=steps, initial=step, unit="step", disable=None if shown else True))
        if not bar.disable:
            stack.enter_context(logging_redirect_tqdm())
        curves = None
        try:
            if shown:
                from torch.utils.tensorboard import SummaryWriter

                # A killed run may have drawn steps that are about to be made again.
                curves = stack.enter_context(SummaryWriter(str(folder / "curves"), purge_step=step + 1, flush_secs=20))
        except ImportError:
            _log.info("no curves are drawn, as TensorBoard is missing; it comes with speech-zoo's extra `train`")
        yield Report(folder, bar, curves)


@contextmanager
def log_level(name: str, level: int) -> Iterator[None]:
    logger = logging.getLogger(name)
    earlier = logger.level
    logger.setLevel(max(earlier, level))
    try:
        yield
    finally:
        logger.setLevel(earlier)


def listed(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in figures.items())
