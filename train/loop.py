"""The one loop: steps, evaluations and saves, from wherever the run stands to its end."""

import copy
import itertools
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from zoo.checkpoint.files import check_tensors, read_safetensors
from zoo.errors import ZooError

from .data.batches import Batch, Loader, Steps
from .data.corpus import Corpus
from .folder import AVERAGED, BEST, RunFolder, write_tensors
from .optimizer import Optimizer, rate_share
from .processes import leave_signals, stop_requests
from .recipes import Recipe
from .report import Report, listed, log_level
from .sharding import like, whole, whole_model
from .state import State

_log = logging.getLogger(__name__)

MAX_FAILURES = 5  # steps in a row with a loss that is not finite
SETTLING = (8, 16)  # batches, and their size


class Loop:
    def __init__(
        self, recipe: Recipe, loader: Loader, dev: Corpus, steps: int, folder: RunFolder, state: State
    ) -> None:
        self.recipe, self.dev, self.steps, self.folder, self.state = recipe, dev, steps, folder, state
        self.loader, self.settings, self.processes = loader, recipe.settings, folder.processes
        self.optimizer = Optimizer(recipe, self.processes)
        self.tensors: dict[str, Tensor] = {**self.optimizer.weights, **dict(recipe.named_buffers())}  # all that changes
        self.failures, self.named = 0, set[str]()

    def run(self, plan: Steps, report: Report) -> dict[str, Any]:
        state, settings, saved = self.state, self.settings, time.monotonic()
        interval = settings.evaluate_every or max(math.ceil(self.steps / 10), 20)
        if state.step:
            self._resume(report)
        self.recipe.prepare()
        with stop_requests() as stopping:
            for batches in self._batches(plan):
                if isinstance(batches, ZooError):
                    raise batches
                state.step += 1
                evaluation_due = state.step % interval == 0 or state.step == self.steps
                self._step(batches, report, evaluation_due)
                stop = self.processes.total(torch.tensor(int(stopping.is_set()), device=self.processes.device)) > 0
                if evaluation_due:
                    self._evaluate(report)
                overdue = time.monotonic() > saved + 60 * settings.save_minutes and not self.failures
                if evaluation_due or overdue or stop:
                    self._save(report)
                    saved = time.monotonic()
                if stop:
                    _log.info("stopped after step %d; the same command goes on from there", state.step)
                    raise KeyboardInterrupt
        return self._finish()

    def _batches(self, plan: Steps) -> DataLoader[list[Batch] | ZooError]:
        def passes(indices: np.ndarray) -> list[np.ndarray]:
            own = indices[self.processes.rank :: self.processes.count]
            return np.array_split(own, min(self.settings.accumulate, len(own) // self.recipe.least_batch))

        jobs = itertools.islice(enumerate(map(passes, plan), start=1), self.state.step, self.steps)
        workers = 4 * (self.processes.device.type != "cpu") if self.settings.workers is None else self.settings.workers
        return DataLoader(
            self.loader, None, sampler=jobs, num_workers=workers, collate_fn=copy.copy, worker_init_fn=leave_signals
        )

    def _step(self, batches: Sequence[Batch], report: Report, evaluation_due: bool) -> None:
        state = self.state
        for problem in sorted({problem for batch in batches for problem in batch.problems} - self.named):
            logging.getLogger("zoo").warning("%s; another example stands in for it", problem)
            self.named.add(problem)
        # With a seed for each step, no generator's state has to be saved.
        torch.manual_seed(np.random.default_rng([self.settings.seed, state.step, self.processes.rank]).integers(2**63))
        self.recipe.step, self.recipe.progress = state.step, state.step / self.steps
        sums, norm = self.optimizer.step(batches, rate_share(state.step, self.steps, self.settings))

        if math.isfinite(norm):
            self.failures = 0
            state.sums = {name: state.sums.get(name, 0) + value for name, value in sums.items()}
            rate = max(group["lr"] for group in self.optimizer.adam.param_groups)
            report.step(state.step, _means(sums) | {"learning_rate": rate, "gradient_norm": norm})
        elif not (math.isfinite(sums["loss"]) and self.optimizer.can_scale_down()):
            self.failures += 1
            message = f"step {state.step}: the loss or its gradient is not finite. {self._likely_cause(batches)}"
            if self.failures >= (2 if evaluation_due else MAX_FAILURES):
                raise ZooError(f"{message}. That is {self.failures} steps in a row, so the run ends here")
            _log.warning("%s. The step is skipped", message)

    def _likely_cause(self, batches: Sequence[Batch]) -> str:
        if self.settings.precision == "float16":
            return "The model likely overflows float16; try --precision bfloat16"
        if self.optimizer.adam.state:
            return "The learning rate is likely too high; try a tenth of it"
        places = ", ".join(example.where for example in batches[0].examples[:3])
        return f"No weight has changed yet, so the cause is in --init or in the batch, which starts with {places}"

    def _evaluate(self, report: Report) -> None:
        state, scores = self.state, self._scores()
        row = {"step": state.step, "train": _means(state.sums), "dev": scores}
        report.evaluation(row)
        if state.sums and (trouble := self.recipe.trouble(_means(state.sums))):
            _log.warning("step %d: %s", state.step, trouble)
        state.history.append(row)
        state.sums = {}
        # With nothing to score on, the last checkpoint is the best guess, and no mean can be checked.
        merit, kept = (self.recipe.merit(scores), self.settings.average) if scores else (0.0, 1)
        state.best = sorted([*state.best, [merit, state.step]], reverse=True)[:kept]

    def _scores(self) -> dict[str, float]:
        torch.manual_seed(self.settings.seed)
        self.recipe.settle(self.loader.sample(*SETTLING))
        if not len(self.dev):
            return {}
        # A model that is still learning sets off the tasks' warnings.
        with log_level("zoo", logging.ERROR), whole_model(self.recipe):
            own = self.recipe.predict(self.dev.subset(slice(self.processes.rank, None, self.processes.count)))
        self.recipe.prepare()
        return self.recipe.score([prediction for part in self.processes.gathered(own) for prediction in part])

    def _save(self, report: Report) -> None:
        """The state is the commit: what it lists is written before it, and what follows from it can be done again."""
        state, tensors = self.state, dict[str, Tensor]()
        for name, tensor in (self.tensors | self.optimizer.moments()).items():
            tensor = whole(tensor)
            if self.processes.is_first:
                tensors[name] = tensor.cpu()
        if self.processes.is_first:
            if any(step == state.step for _, step in state.best) and self._averages():
                write_tensors(self.folder.checkpoint(state.step), {name: tensors[name] for name in self.tensors})
            state.scaler = self.optimizer.scaler.state_dict()
            self.folder.save(state, tensors)
        self._publish(report)

    def _publish(self, report: Report) -> None:
        if self.processes.is_first:
            report.history(self.state.history)
        if self.state.best and self.state.best[0][1] == self.state.step:
            self._export("")

    def _resume(self, report: Report) -> None:
        stored = self.processes.tensors_from_first(lambda: read_safetensors(self.folder.state_file)[0])
        weights = {name: tensor for name, tensor in stored.items() if "/" not in name}
        check_tensors(weights, self.tensors, self.folder.state_file)
        self._assign(weights)
        self.optimizer.restore(stored)
        self.optimizer.scaler.load_state_dict(self.state.scaler)
        self._publish(report)
        _log.info("going on after step %d", self.state.step)

    def _averages(self) -> bool:
        return self.settings.average > 1 and len(self.dev) > 0

    def _finish(self) -> dict[str, Any]:
        state, steps = self.state, [step for _, step in self.state.best]
        result = {"steps": steps[:1], "dev": next(row["dev"] for row in state.history if row["step"] == steps[0])}
        if len(steps) > 1:
            self._become_mean(steps[:1])
            self._export(BEST)
            self._become_mean(steps)
            scores = self._scores()
            self._export(AVERAGED)
            _log.info("the mean of steps %s; dev: %s", ", ".join(map(str, sorted(steps))), listed(scores))
            if self.recipe.merit(scores) >= self.recipe.merit(result["dev"]):
                result = {"steps": sorted(steps), "dev": scores}
                self._export("")
        state.result, state.best = result, []
        self.processes.from_first(lambda: self.folder.save(state, {}))
        return result

    def _become_mean(self, steps: Sequence[float]) -> None:
        def means() -> dict[str, Tensor]:
            stored = [read_safetensors(self.folder.checkpoint(step))[0] for step in steps]
            return {
                name: torch.stack([one[name] for one in stored]).double().mean(0).to(tensor.dtype)
                for name, tensor in self.tensors.items()
            }

        self._assign(self.processes.tensors_from_first(means))

    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            tensor.detach().copy_(like(tensor, values[name]))

    def _export(self, name: str) -> None:
        with whole_model(self.recipe):
            self.processes.from_first(lambda: self.recipe.save(self.folder.path / name))
        self.recipe.prepare()


def _means(sums: Mapping[str, float]) -> dict[str, float]:
    return {name: value / max(sums["count"], 1) for name, value in sums.items() if name != "count"}
