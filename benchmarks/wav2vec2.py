"""Time speech-zoo beside transformers and ONNX Runtime on the CPU, and print the tables.

The peers go into an environment of their own, benchmarks/.peers, with the same release of torch.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from contenders import HERE, PEERS, Contender, install_peers
from wav2vec2_engines import ENGINES, MODEL

import zoo
from zoo.tasks.evaluation import references
from zoo.text.metrics import error_rates
from zoo.text.normalize import case_only

SAMPLE = HERE.parent / "samples" / "command.wav"
PART = 24  # clips of the whole set in one turn
PIPELINE = f"""
import sys, soundfile, transformers
samples, _ = soundfile.read(sys.argv[1], dtype="float32")
print(transformers.pipeline("automatic-speech-recognition", "{MODEL}", device="cpu")(samples)["text"], flush=True)
"""


def throughput(folder, rows, rounds, names):
    clips = [zoo.audio.read(row.audio).numpy() for row in rows] or [zoo.audio.read(SAMPLE).numpy()]
    speech = np.resize(np.concatenate(clips), 15 * 16_000)
    parts = {f"part {start}": clips[start : start + PART] for start in range(0, len(rows), PART)}
    for workload, samples in ({"3 s": [speech[: 3 * 16_000]], "15 s": [speech]} | parts).items():
        np.savez(folder / f"{workload}.npz", *samples)
    workloads = ["3 s", "15 s", *(["whole set"] if rows else [])]

    contenders = {}
    for name in names:
        contenders[name] = Contender("wav2vec2_engines.py", name, folder)
        contenders[name].run("3 s")
    times, texts, memory = defaultdict(list), {}, {}
    # Contenders take short turns, so that a machine whose speed drifts treats them alike.
    for workload, runs in rounds * (5 * [("3 s", 5)] + 3 * [("15 s", 2)] + [(part, 1) for part in parts]):
        for name, contender in contenders.items():
            time.sleep(0.3)  # the last one's threads spin for a while
            contender.run("3 s" if workload in parts else workload)
            for _ in range(runs):
                answer = contender.run(workload)
                times[name, workload].append(answer["seconds"])
                texts[name, workload], memory[name] = answer["texts"], answer["gibibytes"]
    for contender in contenders.values():
        contender.process.communicate()

    median = {key: statistics.median(values) for key, values in times.items()}
    columns = [
        "Median time (and over ours)",
        *workloads,
        "Peak memory",
        *(["WER", "Same text as transformers"] if rows else []),
    ]
    print("\n| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|")
    median |= {(name, "whole set"): sum(median[name, part] for part in parts) for name in names}
    texts = {name: [text for part in parts for text in texts[name, part]] for name in names}
    for name in names:
        cells = [f"{median[name, w]:.3f} s ({median[name, w] / median['speech-zoo', w]:.2f}x)" for w in workloads]
        cells.append(f"{memory[name]:.2f} GiB")
        if rows:
            scores = error_rates(zip((row.text for row in rows), texts[name], strict=True), case_only)
            same = sum(ours == theirs for ours, theirs in zip(texts[name], texts["transformers"], strict=True))
            cells += [f"{scores.wer:.2%}", f"{same} of {len(rows)}"]
        print(f"| {name} | {' | '.join(cells)} |")


def start_up(folder, rounds):
    """Both find the model on disk and use no network. The pipeline is spared resampling."""
    clip = folder / "clip.wav"
    with wave.open(str(clip), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((zoo.audio.read(SAMPLE).clamp(-1, 1) * 32767).short().numpy().tobytes())
    ours = [sys.executable, "-m", "zoo", "transcribe", "--device=cpu", f"--model={MODEL}", clip]
    commands = {
        "zoo transcribe": ours,
        "zoo transcribe --precision int8": [*ours, "--precision=int8"],
        "transformers pipeline": [PEERS, "-c", PIPELINE, clip],
    }
    times, offline = defaultdict(list), os.environ | {"HF_HUB_OFFLINE": "1"}
    for _ in range(3 * rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=offline) as process:
                if b"KITCHEN" not in process.stdout.readline():
                    sys.exit(f"{name} gave no transcript")
                times[name].append(time.perf_counter() - start)
    print("\n| Process start to first transcript | Median time (and over ours) |\n| --- | --- |")
    median = {name: statistics.median(values) for name, values in times.items()}
    for name, seconds in median.items():
        print(f"| {name} | {seconds:.2f} s ({seconds / median['zoo transcribe']:.2f}x) |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", nargs="?", help="English clips with transcripts; without it, only the sample")
    parser.add_argument("--rounds", type=int, default=1, help="more rounds give steadier medians")
    usual = [name for name in ENGINES if not name.endswith(("not packed", "batch 8"))]  # all together need over 24 GiB
    parser.add_argument("--contenders", nargs="+", choices=list(ENGINES), default=usual)
    args = parser.parse_args()
    install_peers()
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    with tempfile.TemporaryDirectory() as scratch:
        throughput(Path(scratch), references(args.manifest) if args.manifest else [], args.rounds, args.contenders)
        start_up(Path(scratch), args.rounds)
