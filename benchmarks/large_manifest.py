"""Time each recipe from its start to the end of its first step, on a manifest of a million rows, with a tiny model."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
TEXT = "wake me up at {} in the morning and turn on the {} lights"
SPEECH, TAGGER = "new-conformer-tiny", ROOT / "tests/references/mt5/checkpoint"


def write(folder, rows):
    """Many names for one clip. The JSON rows state their duration, and the table's, like Common Voice's, do not."""
    (folder / "clips").mkdir()
    for number in range(1000):
        (folder / "clips" / f"{number}.wav").symlink_to(ROOT / "samples" / "command.wav")
    with (folder / "rows.jsonl").open("w") as lines, (folder / "rows.tsv").open("w") as table:
        print("path", "sentence", "locale", sep="\t", file=table)
        for number in range(rows):
            name, text, language = f"{number % 1000}.wav", TEXT.format(number, "hall"), ("en", "fr")[number % 2]
            labels = {"intent": "alarm_set", "annot_utt": TEXT.format(f"[time : {number}]", "[place : hall]")}
            row = {"audio_filepath": f"clips/{name}", "duration": 3.83, "text": text, "lang": language}
            print(json.dumps(row | labels), file=lines)
            print(name, text, language, sep="\t", file=table)


def measure(recipe, manifest):
    """Seconds, and the peak memory in GiB (on Linux)."""
    output, start = manifest.parent / f"{recipe}{manifest.suffix}", time.perf_counter()
    command = [sys.executable, "-m", "zoo_train", recipe, "--train", manifest, "-o", output, "--save-minutes=0"]
    with subprocess.Popen([*command, "--init", TAGGER if recipe == "nlu" else SPEECH]) as process:
        while not (output / "zoo-train" / "state.safetensors").exists():
            if process.poll() is not None:
                sys.exit(f"{recipe} failed")
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        process.terminate()
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), parser.parse_args().rows)
        print("| Recipe | Manifest | Time | Peak memory |\n" + "| --- " * 4 + "|")
        for recipe, kind in [
            ("ctc", "tsv"),
            *((name, "jsonl") for name in ("ctc", "nlu", "slu", "langid", "contrastive")),
        ]:
            print(
                "| {} | {} | {:.0f} s | {:.2f} GiB |".format(
                    recipe, kind, *measure(recipe, Path(scratch, f"rows.{kind}"))
                )
            )
