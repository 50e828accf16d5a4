"""Contenders in processes of their own. The peers have their own environment, with our torch if they run on it."""

import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

HERE = Path(__file__).parent
PEERS = HERE / ".peers" / "bin" / "python"
SHOWN = (
    "torch",
    "transformers",
    "onnxruntime",
    "ctranslate2",
    "faster-whisper",
    "nemo-toolkit",
    "pyctcdecode",
    "kenlm",
    "flashlight-text",
)


def install_peers(python=PEERS, requirements="peers.txt"):
    base = sys.executable if python == PEERS else "python3.12"  # NeMo and pyctcdecode do not install on ours
    subprocess.run([base, "-m", "venv", python.parents[1]], check=True)
    pip, pinned = [python, "-m", "pip"], "torch==" in (HERE / requirements).read_text()
    same_torch = [] if pinned else [f"torch=={torch.__version__.partition('+')[0]}"]
    subprocess.run([*pip, "install", "--quiet", *same_torch, "-r", HERE / requirements], check=True)
    frozen = subprocess.run([*pip, "freeze"], check=True, capture_output=True, text=True).stdout.split()
    print(*(line for line in frozen if line.partition("==")[0].replace("_", "-") in SHOWN), sep=", ")


class Contender:
    def __init__(self, script, name, folder, peers=PEERS):
        self.log = folder / f"{name}.log"
        command = [sys.executable if name.startswith("speech-zoo") else peers, HERE / script, name, folder]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )

    def run(self, workload):
        print(workload, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit(self.log.read_text()))


def take_turns(script, folder, names, workloads, skip=lambda name, workload: False):
    """By contender and workload, the median time and the answers; and each contender's peak memory.

    Short turns treat all alike if the machine's speed drifts.
    """
    contenders, times, answers, memory = {}, defaultdict(list), {}, {}
    for name in names:
        contenders[name] = Contender(script, name, folder)
        contenders[name].run(workloads[0])
    for workload in workloads:
        for name, contender in contenders.items():
            if not skip(name, workload):
                time.sleep(0.2)  # the last one's threads spin for a while
                answer = contender.run(workload)
                times[name, workload].append(answer["seconds"])
                answers[name, workload], memory[name] = answer["texts"], answer["gibibytes"]
    for contender in contenders.values():
        contender.process.communicate()
    return {key: statistics.median(values) for key, values in times.items()}, answers, memory


def peak_gibibytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def serve(build, load):
    """A contender's side: for each workload named on standard input, answer with its time and texts."""
    answers, sys.stdout = sys.stdout, sys.stderr  # libraries print
    engine = build()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh, after any conversion
    for workload in sys.stdin:
        inputs = load(workload.strip())
        start = time.perf_counter()
        texts = engine(inputs)
        answer = {"seconds": time.perf_counter() - start, "texts": texts, "gibibytes": peak_gibibytes()}
        print(json.dumps(answer), file=answers, flush=True)
