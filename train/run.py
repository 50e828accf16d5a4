"""From settings to a finished run: claim the folder, read the data, build the model, and hand over to the loop."""

import json
import logging
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from zoo.checkpoint.adapter import digest
from zoo.errors import ManifestError, ZooError

from .data.corpus import LEFT_OUT
from .folder import RunFolder, replacing
from .loop import Loop
from .processes import joined
from .recipes import RECIPES, Recipe
from .report import listed, log_level, reporting
from .settings import Settings
from .state import State, identity

_log = logging.getLogger(__name__)


def run(name: str, settings: Settings, output: str | os.PathLike[str]) -> dict[str, Any]:
    with joined(settings.device) as processes:
        folder, device = RunFolder(Path(output).expanduser(), processes), processes.device
        with (
            log_level(str(__package__), logging.NOTSET if processes.is_first else logging.ERROR),
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            torch.enable_grad(),
            folder.claimed() as earlier,
        ):
            state = earlier or State({})
            state.insist_on(identity(name, settings, processes.count), folder.path)
            torch.manual_seed(settings.seed)
            result = _train(RECIPES[name](settings), folder, state)
            steps, dev = ", ".join(map(str, result["steps"])), f"; dev: {listed(result['dev'])}" * bool(result["dev"])
            _log.info("%s holds %s %s%s", folder.path, "the mean of steps" if "," in steps else "step", steps, dev)
            return result


def _train(recipe: Recipe, folder: RunFolder, state: State) -> dict[str, Any]:
    settings, processes = recipe.settings, folder.processes
    train, dev = recipe.read(folder.reader)
    data = {"the training set": train.digest(), "the dev set": dev.digest()}
    state.insist_on(data, folder.path)
    if any(other != data for other in processes.gathered(data)):
        raise ManifestError(f"{', '.join(settings.train)}: the processes do not all find the same examples")
    if state.result is not None:
        _log.info("this run has finished, so nothing is changed")
        return state.result

    recipe.notes = state.notes
    recipe.build(train)
    frozen = {name: weight for name, weight in recipe.named_parameters() if not weight.requires_grad}
    state.insist_on({"the digest of the frozen weights": digest(frozen)}, folder.path)
    plan = recipe.plan(train, processes.count)
    recipe.to(processes.device).prepare()
    loop = Loop(recipe, recipe.loader(train, folder), dev, settings.steps(plan.epoch_steps), folder, state)
    state.insist_on({"the rooms and noises": folder.reader.digests[1 + bool(settings.dev) :]}, folder.path)
    processes.from_first(lambda: _write_records(settings, folder))

    count = sum(weight.numel() for weight in loop.optimizer.weights.values())
    _log.info(f"{len(train):,} examples, {len(dev):,} for dev; {loop.steps:,} steps on {count:,} weights")
    with reporting(folder.own, state.step, loop.steps, processes.is_first) as report:
        try:
            result = loop.run(plan, report)
        except torch.OutOfMemoryError as error:
            advice = "halve --batch-size and any --batch-seconds and double --accumulate, or give --recompute"
            raise ZooError(f"step {state.step} does not fit in the device's memory; {advice}") from error
    shutil.rmtree(folder.cache, ignore_errors=True)
    return result


def _write_records(settings: Settings, folder: RunFolder) -> None:
    """The bad rows, and the settings in the form that --config reads."""
    (folder.path / LEFT_OUT).unlink(missing_ok=True)
    if folder.reader.left_out.exists():
        folder.reader.left_out.replace(folder.path / LEFT_OUT)
    with replacing(folder.own / "settings.yaml") as file:
        file.write_text(yaml.safe_dump(json.loads(json.dumps(asdict(settings))), sort_keys=False))
