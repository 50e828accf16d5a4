"""Join a manifest's clips into long files, and compare `zoo transcribe` on each with the clips taken apart."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

from rapidfuzz.distance import Levenshtein

import zoo
from zoo.audio.windows import Windowing
from zoo.tasks.evaluation import references
from zoo.text.metrics import error_rates
from zoo.text.normalize import NORMALIZERS

RATE = 16_000


def transcribe(path, model):
    """The rows, the seconds that they took, and the peak memory in GiB (on Linux)."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "zoo", "transcribe", "--device=cpu", "--format=jsonl", f"--model={model}", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        rows = [json.loads(line) for line in process.stdout]
        usage = os.wait4(process.pid, 0)[2]
    return rows, time.perf_counter() - start, usage.ru_maxrss / 2**20


def join(rows, results, minutes, path):
    """Write the clips end to end, repeating them if need be. Return their references, texts and shifted words."""
    pairs, words = [], []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for row, result in itertools.cycle(zip(rows, results, strict=True)):
            offset = file.tell() / RATE
            if offset >= 60 * minutes:
                return pairs, words
            file.writeframes((zoo.audio.read(row.audio) * 32768).clamp(-32768, 32767).short().numpy().tobytes())
            pairs.append((row.text, result["text"]))
            words += [{**word, "start": word["start"] + offset} for word in result["words"]]


def compare(apart, joined):
    """How far each word that both have has moved, and when a word is gone or new."""
    moves, changes = [], []
    for op in Levenshtein.opcodes([word["word"] for word in apart], [word["word"] for word in joined]):
        before, after = apart[op.src_start : op.src_end], joined[op.dest_start : op.dest_end]
        if op.tag == "equal":
            moves += [b["start"] - a["start"] for a, b in zip(before, after, strict=True)]
        elif op.tag != "replace":
            changes += [word["start"] for word in before + after]
    return moves, changes


def in_overlap(seconds, windowing=Windowing()):  # noqa: B008
    return seconds > windowing.overlap and seconds % (windowing.size - windowing.overlap) < windowing.overlap


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--normalize", choices=list(NORMALIZERS), default="case")
    parser.add_argument("--minutes", type=float, nargs="+", default=[6, 60])
    args = parser.parse_args()
    normalize = NORMALIZERS[args.normalize]
    rows, results = references(args.manifest), transcribe(args.manifest, args.model)[0]

    print(
        "| Minutes | WER apart | WER joined | Time | Peak memory | Mean shift, first and last 100 words "
        "| Words gone or new (in overlaps) |\n" + "| --- " * 7 + "|"
    )
    for minutes in args.minutes:
        with tempfile.TemporaryDirectory() as scratch:
            pairs, words = join(rows, results, minutes, Path(scratch, "long.wav"))
            (result,), seconds, memory = transcribe(Path(scratch, "long.wav"), args.model)
        joined = error_rates([(" ".join(reference for reference, _ in pairs), result["text"])], normalize)
        moves, changes = compare(words, result["words"])
        first, last = (1000 * statistics.mean(part) for part in (moves[:100], moves[-100:]))
        print(
            f"| {minutes:g} | {error_rates(pairs, normalize).wer:.2%} | {joined.wer:.2%} | {seconds:.1f} s "
            f"| {memory:.2f} GiB | {first:+.0f} ms, {last:+.0f} ms "
            f"| {len(changes)} of {len(words)} ({sum(map(in_overlap, changes))}) |"
        )
