import itertools
import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
import yaml
from conftest import ORACLE, REFERENCES, assert_close
from filelock import FileLock
from training import (
    CONFORMER,
    NO_CHANCE,
    ROWS,
    TINY,
    Killed,
    assert_same_weights,
    command,
    die_at,
    history,
    mixed_rows,
)

import zoo
from zoo_train import train
from zoo_train.cli import main
from zoo_train.loop import Loop
from zoo_train.optimizer import Optimizer, rate_share
from zoo_train.recipes import RECIPES
from zoo_train.settings import Settings, resolve

HUBERT = {"init": str(ORACLE / "checkpoint"), "model_options": {}, "dropout": 0.3}  # with layer drop
LAYER_NORM = {"model_options": CONFORMER | {"conv_norm": "layer_norm"}}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_rows(tmp_path_factory.mktemp("mixed"))


class TestResuming:
    @pytest.mark.parametrize(
        ("recipe", "more"),
        [
            *((recipe, {}) for recipe in TINY),
            ("ctc", HUBERT),
            ("ctc", {"precision": "bfloat16", "accumulate": 2}),
            ("nlu", {"adapter_rank": 2}),
            ("nlu", {"precision": "float16"}),
            ("nlu", {"adapter_rank": 2, "precision": "bfloat16"}),
            ("slu", {"cache": True}),
            ("slu", {"cache": True, "adapter_rank": 2}),
        ],
    )
    def test_after_every_few_steps(self, recipe, more, on_whisper, mixed, tmp_path):
        more = on_whisper | more if recipe == "slu" and "adapter_rank" in more else more
        options = TINY[recipe] | more | {"train": mixed, "batch_size": 4, "max_steps": 7, "evaluate_every": 3}
        options |= {"dev": mixed} if recipe != "slu" else {}
        unbroken = train(recipe, tmp_path / "unbroken", **options)
        for _ in range(3):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
                die_at(patch, Optimizer, "step", 2)
                train(recipe, tmp_path / "broken", **options, save_minutes=0)
        assert train(recipe, tmp_path / "broken", **options) == unbroken
        assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")
        assert history(tmp_path / "broken") == history(tmp_path / "unbroken")

    def test_at_every_change_to_the_folder(self, mixed, tmp_path):
        options = TINY["langid"] | {"train": mixed, "dev_share": 0.2, "max_steps": 2, "evaluate_every": 1, "average": 2}
        train("langid", tmp_path / "unbroken", **options)
        for count in itertools.count():
            try:
                with pytest.MonkeyPatch.context() as patch:
                    die_at(patch, os, "replace", count)
                    train("langid", tmp_path / str(count), **options)
                break
            except Killed:
                train("langid", tmp_path / str(count), **options)
                for part in ("", "best", "averaged"):
                    assert_same_weights(tmp_path / str(count) / part, tmp_path / "unbroken" / part)
        assert count > 15

    @pytest.mark.skipif(os.name != "posix", reason="needs signals")
    def test_after_real_signals(self, mixed, tmp_path):
        options = TINY["ctc"] | {"train": mixed, "batch_size": 2, "max_steps": 60, "evaluate_every": 5}
        train("ctc", tmp_path / "unbroken", **options)
        figures = tmp_path / "out" / "zoo-train" / "metrics.jsonl"
        for number, lines, status in ((signal.SIGKILL, 1, -9), (signal.SIGTERM, 4, 130)):
            words = command("ctc", tmp_path / "out", options | {"save_minutes": 0, "workers": 1})
            with subprocess.Popen(words, start_new_session=True) as process:
                while process.poll() is None and not (figures.exists() and figures.read_text().count("\n") >= lines):
                    time.sleep(0.01)
                os.killpg(process.pid, number)  # as torchrun and a terminal do
            assert process.returncode == status
        train("ctc", tmp_path / "out", **options)
        assert_same_weights(tmp_path / "out", tmp_path / "unbroken")

    def test_training_state_version_1_goes_on(self, tmp_path, monkeypatch):
        shutil.copytree(REFERENCES / "training_1", tmp_path / "run")
        monkeypatch.chdir(REFERENCES)
        train("ctc", tmp_path / "run", config=tmp_path / "run" / "zoo-train" / "settings.yaml")
        expected = json.loads((tmp_path / "run" / "unbroken.json").read_bytes())
        assert_close([row["train"]["loss"] for row in history(tmp_path / "run")], expected, 1e-3)


class TestNoOverwriting:
    @pytest.fixture
    def options(self, mixed):
        return TINY["langid"] | {"train": mixed, "max_steps": 2}

    def test_an_earlier_run(self, options, tmp_path):
        result = train("langid", tmp_path / "out", **options)
        before = {file: file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()}
        assert train("langid", tmp_path / "out", **options) == result
        with pytest.raises(zoo.OptionError, match=r"holds another run \(--max-steps was 2, not 3\)"):
            train("langid", tmp_path / "out", **options | {"max_steps": 3})
        with pytest.raises(zoo.OptionError, match="the training set was 11-"):
            train("langid", tmp_path / "out", **options | {"train": mixed_rows(tmp_path, 4)})
        assert {file: file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()} == before

    def test_a_model(self, options, model, tmp_path):
        zoo.save(model, tmp_path)
        with pytest.raises(zoo.OptionError, match=r"already holds config\.json"):
            train("langid", tmp_path, **options)

    def test_a_run_under_way(self, options, tmp_path):
        (tmp_path / "zoo-train").mkdir()
        with FileLock(tmp_path / "zoo-train" / "lock"), pytest.raises(zoo.OptionError, match="another run is using"):
            train("langid", tmp_path, **options)

    def test_a_start_that_saved_nothing_is_no_run(self, options, tmp_path):
        with pytest.raises(zoo.ManifestError):
            train("langid", tmp_path, **options | {"train": "missing.jsonl", "seed": 1})
        assert train("langid", tmp_path, **options)["steps"] == [2]


@pytest.mark.parametrize("recipe", ["ctc", "nlu"])
def test_two_passes_or_processes_match_the_doubled_batch(recipe, mixed, tmp_path):
    options = TINY[recipe] | NO_CHANCE[recipe] | (LAYER_NORM if recipe != "nlu" else {})
    options |= {"train": mixed, "max_steps": 5, "batch_size": 2, "learning_rate": 1e-3}
    options |= {"dev": mixed}
    whole = train(recipe, tmp_path / "one", **options | {"batch_size": 4})
    train(recipe, tmp_path / "passes", **options, accumulate=2)
    subprocess.run(command(recipe, tmp_path / "processes", options, processes=2), check=True)
    for name in ("passes", "processes"):
        assert_close(history(tmp_path / name)[0]["train"]["loss"], history(tmp_path / "one")[0]["train"]["loss"], 1e-5)
        assert history(tmp_path / name)[0]["dev"] == whole["dev"]
        ours, theirs = (zoo.load(tmp_path / folder).state_dict() for folder in (name, "one"))
        # A key's bias cancels in the softmax. Its gradient is rounding noise, which Adam scales up.
        assert_close(*({k: v for k, v in one.items() if not k.endswith("key.bias")} for one in (ours, theirs)), 2e-5)


def test_two_processes_resume_with_layer_drop_batch_norm_and_averaging(mixed, tmp_path):
    options = TINY["langid"] | HUBERT | {"train": mixed, "dev": mixed, "max_steps": 6, "evaluate_every": 2}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        die_at(patch, Optimizer, "step", 3)
        train("langid", tmp_path / "out", **options, batch_size=8, batch_seconds=40)
    options |= {"batch_size": 2, "batch_seconds": 10, "accumulate": 2}
    subprocess.run(command("langid", tmp_path / "out", options, processes=2), check=True)
    assert [row["step"] for row in history(tmp_path / "out")] == [2, 4, 6]
    assert zoo.load(tmp_path / "out" / "averaged").labels == ("en", "fr")


class TestChoosing:
    def run(self, mixed, folder, monkeypatch, accuracies):
        weights, scores = [], iter(accuracies)

        def scripted(loop):
            weights.append(loop.recipe.model.output.weight.detach().clone())
            return {"macro_accuracy": next(scores)}

        monkeypatch.setattr(Loop, "_scores", scripted)
        options = {"train": mixed, "dev": mixed, "max_steps": 4, "evaluate_every": 1, "average": 2}
        return train("langid", folder, **TINY["langid"], **options), weights

    @pytest.mark.parametrize(("of_mean", "steps", "winner"), [(0.9, [2, 3], "averaged"), (0.8, [2], "best")])
    def test_the_mean_of_the_best_wins_unless_it_is_worse(self, mixed, tmp_path, monkeypatch, of_mean, steps, winner):
        result, weights = self.run(mixed, tmp_path, monkeypatch, [0.1, 0.9, 0.7, 0.2, of_mean])
        assert result["steps"] == steps
        assert_close(zoo.load(tmp_path / "best").output.weight, weights[1], 0)
        assert_close(zoo.load(tmp_path / "averaged").output.weight, (weights[1] + weights[2]) / 2, 1e-7)
        assert_same_weights(tmp_path, tmp_path / winner)
        assert not list(tmp_path.rglob("step-*"))


class TestNonFinite:
    def test_one_bad_step_leaves_no_trace(self, mixed, tmp_path, monkeypatch, caplog):
        loss, calls = RECIPES["ctc"].loss, itertools.count()

        def spoiled(recipe, batch):
            return loss(recipe, batch._replace(inputs=batch.inputs * torch.nan) if next(calls) == 0 else batch)

        monkeypatch.setattr(RECIPES["ctc"], "loss", spoiled)
        train("ctc", tmp_path, **TINY["ctc"], train=mixed, max_steps=3)
        assert "step 1: the loss or its gradient is not finite. No weight has changed yet" in caplog.text
        assert all(tensor.isfinite().all() for tensor in zoo.load(tmp_path).state_dict().values())

    def test_divergence_ends_the_run(self, mixed, tmp_path):
        with pytest.raises(zoo.ZooError, match=r"learning rate is likely too high.* 5 steps in a row"):
            train("ctc", tmp_path, **TINY["ctc"], train=mixed, max_steps=20, learning_rate=1e15)
        assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("schedule", ["linear", "cosine", "noam"])
@pytest.mark.parametrize(("steps", "warmup", "peak"), [(1, 0.1, 1), (50, 0.1, 5), (40, 2000, 10), (10_000, 2000, 2000)])
def test_schedules_scale_with_the_run(schedule, steps, warmup, peak):
    shares = [rate_share(step, steps, Settings(schedule=schedule, warmup=warmup)) for step in range(1, steps + 1)]
    assert shares[peak - 1] == 1
    assert shares[:peak] == sorted(shares[:peak])
    assert shares[peak:] == sorted(shares[peak:], reverse=True)
    assert min(shares) > 0
    if schedule == "noam":
        assert shares[-1] == pytest.approx((peak / steps) ** 0.5)


@pytest.mark.parametrize(("clip", "expected"), [(0.01, 0.01), (0, None)])
def test_clipping(mixed, tmp_path, monkeypatch, clip, expected):
    seen = []

    def step(adam):
        seen.append(torch.nn.utils.get_total_norm([w.grad for group in adam.param_groups for w in group["params"]]))

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    train("langid", tmp_path, **TINY["langid"], train=mixed, max_steps=1, clip=clip)
    assert seen[0] == pytest.approx(expected, rel=1e-4) if expected else seen[0] > 1


def test_seeds_decide_and_nothing_global_changes(mixed, tmp_path):
    before = torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    for name, more in {"first": {}, "workers": {"workers": 2}, "other": {"seed": 1}}.items():
        train("langid", tmp_path / name, **TINY["langid"], train=mixed, max_steps=3, segment_seconds=0.5, **more)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert signal.getsignal(signal.SIGINT) is before[1]
    assert_same_weights(tmp_path / "first", tmp_path / "workers")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "first", tmp_path / "other", 0.01)


def test_curves(mixed, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = train("ctc", tmp_path, **TINY["ctc"], train=mixed, dev=mixed, max_steps=3)
    curves = events.EventAccumulator(str(tmp_path / "zoo-train" / "curves")).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == [1, 2, 3]
    assert curves.Scalars("dev/cer")[0].value == pytest.approx(result["dev"]["cer"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("recipe", TINY)
def test_cuda(recipe, precision, mixed, tmp_path):
    options = TINY[recipe] | {"device": "cuda", "precision": precision, "max_steps": 40}
    train(recipe, tmp_path, **options, train=mixed, dev=mixed)
    first, last = (row["train"]["loss"] for row in history(tmp_path))
    assert last < first


class TestSettings:
    def test_options_beat_the_file_which_beats_the_preset(self, tmp_path):
        (tmp_path / "c.yaml").write_text("\ufefflearning-rate: 3e-5\npieces: 99\ntrain: a.csv\n", encoding="utf-8")
        settings = resolve("slu", "slurp", tmp_path / "c.yaml", {"pieces": "70"})
        assert (settings.learning_rate, settings.pieces, settings.warmup) == (3e-5, 70, 2000)
        assert settings.train == ("a.csv",)
        assert (
            resolve("slu", "slurp", None, {"train": "a", "decoder_options": "{depth: 2}"}).decoder_options["dim"] == 512
        )

    def test_a_run_repeats_from_its_settings(self, mixed, tmp_path):
        train("nlu", tmp_path / "first", **TINY["nlu"], train=mixed, epochs=2, batch_size=4)
        config = tmp_path / "first" / "zoo-train" / "settings.yaml"
        assert yaml.safe_load(config.read_text())["batch_size"] == 4
        assert train("nlu", tmp_path / "second", config=config)["steps"] == [6]
        assert_same_weights(tmp_path / "first", tmp_path / "second")

    @pytest.mark.parametrize(
        ("words", "status", "message"),
        [
            (["ctc", "--max-steps=0"], 2, "--max-steps is '0', but must be a whole number of at least 1"),
            (["ctc", "--learning-rate=nan"], 2, "--learning-rate is 'nan'"),
            (["ctc", "--config=typo.yaml"], 2, "typo.yaml: this recipe has no option 'bach_size'; is it --batch-size?"),
            (["ctc", "--config=none.yaml"], 2, "none.yaml: No such file"),
            (["ctc", "--init=new-conformer-tiny", "--model-options={deep: 1}"], 2, "unknown option 'deep'"),
            (["langid", "--init=new-conformer-tiny", "--layers=9"], 2, "--layers is 9, and new-conformer-tiny has 4"),
            (["nlu", "--init", HUBERT["init"]], 1, "is not a T5"),
            (["ctc", "--init", TINY["nlu"]["init"]], 1, "has no speech encoder"),
            (["contrastive", "--init", HUBERT["init"]], 2, "needs a Conformer"),
            (["slu", "--adapter-rank=2", "--freeze=none"], 2, "takes no --decoder-options or --freeze"),
            (["slu", "--adapter-rank=2", "--init", HUBERT["init"]], 2, "needs a decoder with its tokenizer"),
            (["langid", "--init=new-conformer-tiny"], 1, "has only 'fr'"),
        ],
    )
    def test_wrong_calls(self, words, status, message, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "typo.yaml").write_text("bach_size: 3")
        (tmp_path / "m.jsonl").write_text(json.dumps(ROWS[0]))
        assert main([*words, "--train=m.jsonl", "-o", "out"]) == status
        assert message in capsys.readouterr().err
