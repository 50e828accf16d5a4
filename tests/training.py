"""Tiny models and data sets for the tests of training."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch
from conftest import MT5, TEXT_A, TEXT_B, A, B, assert_close, encode, write_lines

import zoo
from zoo_train.folder import RunFolder
from zoo_train.processes import Processes
from zoo_train.recipes import RECIPES
from zoo_train.settings import resolve

CONFORMER = {"depth": 2, "dim": 32, "heads": 2, "inner_dim": 64, "subsampling_channels": 4, "kernel": 5, "dither": 0}
SPEECH = {"init": "new-conformer-tiny", "model_options": CONFORMER, "device": "cpu"}
TINY = {
    "ctc": SPEECH,
    "nlu": {"init": str(MT5 / "checkpoint"), "device": "cpu"},
    "slu": SPEECH | {"decoder_options": {"depth": 1, "dim": 48, "heads": 2, "inner_dim": 96}},
    "langid": SPEECH | {"bottleneck": 16},
    "contrastive": SPEECH | {"codes": 20, "projection": 16},
}
MU2SLAM = {"model_options": CONFORMER | {"decoder_depth": 1, "text_ids": 340}, "batch_size": 1, "device": "cpu"}
NO_CHANCE = {
    "ctc": {"dropout": 0, "mask_share": 0, "final_dropout": 0},
    "nlu": {"dropout": 0},
    "slu": {"dropout": 0, "mask_share": 0},
    "langid": {"dropout": 0, "mask_share": 0, "frequency_masks": 0},
}
ROWS = [
    {"audio_filepath": A, "text": TEXT_A, "lang": "fr", "intent": "iot_lighton",
     "annot_utt": "allume les lumières dans la [house_place : cuisine]"},
    {"audio_filepath": B, "text": TEXT_B, "lang": "de", "intent": "alarm_set",
     "annot_utt": "mets [thing : l'alarme] à [time : sept heures]"},
]  # fmt: skip


def babble(seconds, seed):
    """A tone that changes its pitch every 80 ms."""
    pitches = np.random.default_rng(seed).uniform(200, 3000, int(seconds / 0.08) + 1).repeat(1280)
    return 0.3 * np.sin(2 * np.pi * pitches.cumsum() / 16_000)[: round(seconds * 16_000)]


def mixed_rows(folder, count=11):
    """Of different lengths, and fit for every recipe."""
    texts = ["mets [time : sept]", "la [place : cuisine] a", "les", "dans [time : la heures] à"]
    rows = [
        {
            "audio_filepath": encode(Path(folder, f"{n}.wav"), babble(1 + 0.07 * n, n)),
            "text": texts[n % 4].translate({ord(c): None for c in "[]"}).replace("time : ", "").replace("place : ", ""),
            "annot_utt": texts[n % 4],
            "intent": ["alarm_set", "play_music"][n % 2],
            "lang": ["en", "fr"][n % 2],
        }
        for n in range(count)
    ]
    write_lines(path := Path(folder, "rows.jsonl"), *rows)
    return str(path)


def parallel_rows(folder):
    """Speech and text alone, and each kind of pair, in three languages."""
    rows = [json.loads(line) for line in Path(mixed_rows(folder, 6)).read_text().splitlines()]
    translations = ["stell sieben", "die küche ist da", "die"]
    paired = [row | {"translation": translations[n % 3], "target_lang": "de"} for n, row in enumerate(rows)]
    alone = [{field: row[field], "lang": row["lang"]} for row in rows for field in ("audio_filepath", "text")]
    write_lines(path := Path(folder, "parallel.jsonl"), *paired, *alone)
    return str(path)


def built(name, tmp_path, **options):
    """A recipe that is ready for steps, its examples, and their loader."""
    settings = resolve(name, None, None, TINY.get(name, {}) | options)
    folder = RunFolder(tmp_path / "built", Processes(torch.device("cpu")))
    folder.scratch.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    recipe = RECIPES[name](settings)
    corpus, _ = recipe.read(folder.reader)
    recipe.build(corpus)
    recipe.prepare()
    return recipe, corpus, recipe.loader(corpus, folder)


def as_config(path, options):
    Path(path).write_text(json.dumps(options))
    return str(path)


def history(folder):
    return [json.loads(line) for line in Path(folder, "zoo-train", "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(first, second, tolerance=0):
    assert_close(zoo.load(first).state_dict(), zoo.load(second).state_dict(), tolerance)


class Killed(BaseException):
    pass


def die_at(patch, owner, name, count):
    """Let so many calls through."""
    calls, original = itertools.count(), getattr(owner, name)

    def dying(*arguments):
        if next(calls) >= count:
            raise Killed
        return original(*arguments)

    patch.setattr(owner, name, dying)


def command(recipe, folder, options, processes=0):
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
        "-m",
    ]
    config = as_config(f"{folder}.json", options)
    return [sys.executable, "-m", *launcher * bool(processes), "zoo_train", recipe, "--config", config, "-o", folder]
