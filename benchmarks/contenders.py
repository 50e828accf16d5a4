"""Contenders in processes of their own. The peers have their own environment, with the same release of torch."""

import json
import subprocess
import sys
import time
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
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    pip, same_torch = [python, "-m", "pip"], f"torch=={torch.__version__.partition('+')[0]}"
    subprocess.run([*pip, "install", "--quiet", same_torch, "-r", HERE / requirements], check=True)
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


def serve(build, load):
    """A contender's side: for each workload named on standard input, answer with its time and texts."""
    answers, sys.stdout = sys.stdout, sys.stderr  # libraries print
    engine = build()
    for workload in sys.stdin:
        inputs = load(workload.strip())
        start = time.perf_counter()
        texts = engine(inputs)
        print(json.dumps({"seconds": time.perf_counter() - start, "texts": texts}), file=answers, flush=True)
