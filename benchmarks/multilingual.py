"""Time and score Whisper beside transformers and faster-whisper on the CPU, on a manifest's clips."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from contenders import install_peers, take_turns
from whisper_engines import ENGINES, RATE

import zoo
from zoo.tasks import evaluation
from zoo.tasks.languages import find
from zoo.text.language_metrics import language_scores
from zoo.text.metrics import error_rates

PART, LONG_SECONDS = 32, 180  # clips in one turn, and how much of them is joined into one recording


def measure(args, folder):
    if args.task == "langid":
        rows, truths = zip(*evaluation.language_references(args.manifest), strict=True)
    else:
        rows = evaluation.references(args.manifest)
        truths = [row.text for row in rows]
    known = zoo.LangID.load(args.model).languages
    candidates = sorted({find(code, known) for code in truths} - {None}) if args.task == "langid" else None
    (folder / "settings.json").write_text(json.dumps([args.model, args.language, candidates]))

    clips = [zoo.audio.read(row.audio).numpy() for row in rows]
    parts = {f"part{start}": clips[start : start + PART] for start in range(0, len(clips), PART)}
    count = int(np.searchsorted(np.cumsum([len(clip) for clip in clips]), LONG_SECONDS * RATE)) + 1
    short = min(clips, key=lambda clip: abs(len(clip) - 3 * RATE))
    for name, samples in (parts | {"short": [short], "long": [np.concatenate(clips[:count])]}).items():
        np.savez(folder / f"{name}.npz", *samples)

    # A column of the table: its workloads, and what they should give.
    columns = {f"One clip of {len(short) / RATE:.0f} s": ([f"{args.task} short"], None)}
    columns[f"{len(clips)} clips"] = [f"{args.task} {part}" for part in parts], truths
    if args.task == "asr":
        columns[f"The first {len(clips[:count])}, joined"] = ["asr long"], [" ".join(truths[:count])]
    else:
        columns[f"Among their {len(candidates)} languages"] = [f"candidates {part}" for part in parts], truths
    names = [name for name in args.contenders if args.task == "asr" or "word times" not in name]
    workloads = 6 * [f"{args.task} short"] + [workload for own, _ in columns.values() for workload in own]
    times, answers, _ = take_turns(
        "whisper_engines.py", folder, names, workloads, lambda name, w: "candidates" in w and "speech-zoo" not in name
    )

    def cell(name, workloads, truths):
        if (name, workloads[0]) not in times:
            return ""
        seconds, ours = (sum(times[who, workload] for workload in workloads) for who in (name, "speech-zoo"))
        if truths is None:
            return f"{seconds:.3f} s ({seconds / ours:.2f}x)"
        pairs = list(zip(truths, (found for workload in workloads for found in answers[name, workload]), strict=True))
        score = (
            f"WER {error_rates(pairs).wer:.1%}" if args.task == "asr" else f"{language_scores(pairs)['accuracy']:.1%}"
        )
        return f"{seconds:.1f} s ({seconds / ours:.2f}x), {score}"

    print(f"| {args.model} | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 1) + "|")
    for name in names:
        print(f"| {name} | {' | '.join(cell(name, *column) for column in columns.values())} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["asr", "langid"])
    parser.add_argument("manifest")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--language", help="tell every contender the language")
    parser.add_argument("--contenders", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    arguments = parser.parse_args()
    install_peers()
    with tempfile.TemporaryDirectory() as scratch:
        measure(arguments, Path(scratch))
