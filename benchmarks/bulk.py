"""Time bulk commands and measure their peak memory, at two sizes. The model is tiny, so that all else shows."""

import json
import os
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

ORACLE = Path(__file__).parent.parent / "tests" / "references" / "hubert_ctc"


def measured(*words):
    """A command's seconds from start to exit, and its peak GiB. Its models must be on disk."""
    start, offline = time.perf_counter(), os.environ | {"HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen([sys.executable, "-m", "zoo", *words], stdout=subprocess.DEVNULL, env=offline)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"zoo {words[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


if __name__ == "__main__":
    print("| Command | Inputs | Time | Peak memory |\n" + "| --- " * 4 + "|")
    for command in ("transcribe", "features"):
        for count in (10_000, 100_000):
            with tempfile.TemporaryDirectory() as scratch:
                with wave.open(str(ORACLE / "a.wav")) as whole, wave.open(f"{scratch}/a.wav", "w") as start:
                    start.setparams(whole.getparams())
                    start.writeframes(whole.readframes(whole.getframerate() // 4))
                with open(manifest := f"{scratch}/clips.jsonl", "w") as file:
                    for number in range(count):
                        print(json.dumps({"path": "a.wav", "offset": number / 1e6, "duration": 0.1}), file=file)
                options = f"--model={ORACLE / 'checkpoint'}", "--format=jsonl", "-o", f"{scratch}/out"
                seconds, memory = measured(command, manifest, *options)
            print(f"| `{command}` | {count:,} | {seconds:.0f} s | {1024 * memory:.0f} MiB |", flush=True)
