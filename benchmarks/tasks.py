"""Time each task's default-sized model through the API and the command line, on one input and on many."""

import argparse
import json
import statistics
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from bulk import measured
from limit import Limit

import zoo
from zoo.tasks.languages import primary
from zoo.text import manifest
from zoo.text.metrics import error_rates

ROOT = Path(__file__).parent.parent
CLIP, SENTENCE = str(ROOT / "samples" / "weather.wav"), "Is it going to rain in Paris tomorrow?"
CLIPS, SENTENCES, PROMPTS = 48, 256, 32


def word_errors(rows, results):
    return f"WER {error_rates([(row['text'], x.text) for row, x in zip(rows, results, strict=True)]).wer:.1%}"


def languages(rows, results):
    return f"{sum(primary(row['lang']) == x.language for row, x in zip(rows, results, strict=True))} of {len(rows)}"


def intents(rows, results):
    right = [row["intent"] == x.intent for row, x in zip(rows, results, strict=True) if row.get("intent")]
    return f"{sum(right)} of {len(right)}"


# The command, the class, the model, the data and the score.
TASKS = [
    ("transcribe", "ASR", "wav2vec2-base-960h", "speech", word_errors),
    ("transcribe", "ASR", "whisper-base", "speech", word_errors),
    ("features", "Features", "wav2vec2-base-960h", "speech", None),
    ("identify", "LangID", "whisper-base", "languages", languages),
    ("annotate", "NLU", "nlu-en-fr", "massive", intents),
    ("understand", "Cascade", None, "commands", intents),
    ("understand", "SLU", "slu-en", "commands", intents),
    ("generate", "Generator", "flan-t5-base", "prompts", None),
]


def spread(rows, count):
    return rows[:: max(len(rows) // count, 1)][:count]


def read_data(args):
    """By name: one input, and rows that each have an `input`."""
    data = {}
    for name in ("speech", "languages", "commands"):
        rows = [row.fields | {"input": row.audio} for row in manifest.read(getattr(args, name))]
        data[name] = CLIP, spread([row for row in rows if name != "commands" or row["lang"] == "en"], CLIPS)
    tested = [r.fields for r in manifest.records(args.massive, ()) if r.fields["partition"] == "test"]
    data["massive"] = SENTENCE, [row | {"input": row["utt"]} for row in spread(tested, SENTENCES)]
    lines = (ROOT / "tests" / "references" / "t5_generations.jsonl").read_text("utf-8").splitlines()
    prompts = [{"input": json.loads(line)["prompt"]} for line in spread(lines, PROMPTS)]
    return data | {"prompts": (f"Translate to German: {SENTENCE}", prompts)}


def through_api(kind, model, precision, one, rows, score):
    task = getattr(zoo, kind).load(*filter(None, [model]), device="cpu", precision=precision)
    many = [row["input"] for row in rows]
    with Limit() as limit:  # which also warms the model up
        results = task(many)
    small = statistics.median(timeit.repeat(lambda: task(one), number=1, repeat=7))
    large = timeit.timeit(lambda: task(many), number=1)
    return small, large, score(rows, results) if score else "", limit.seconds / large


def through_command(words):
    with tempfile.TemporaryDirectory() as scratch:
        return measured(*words, "-o", f"{scratch}/out")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("speech", "languages", "commands", "massive"):
        parser.add_argument(argument, help="as for run.py")
    data = read_data(parser.parse_args())
    columns = ["Task", "Precision", "API, one", "API, many", "Command, one", "Command, many", "Peak memory", "Accuracy"]
    print(f"| {' | '.join(columns)} | Share of the limit |\n" + "| --- " * 9 + "|")
    for command, kind, model, name, score in TASKS:
        one, rows = data[name]
        for precision in ("float32", "int8"):
            with ProcessPoolExecutor(1, get_context("spawn")) as apart:  # a child would count our memory as its own
                job = apart.submit(through_api, kind, model, precision, one, rows, score)
                small, large, accuracy, share = job.result()
            words = [command, "--device=cpu", f"--precision={precision}", *[f"--model={model}"] * bool(model)]
            first, _ = through_command([*words, one])
            whole, memory = through_command([*words, *(row["input"] for row in rows)])
            times = f"{1000 * small:.0f} ms | {large:.1f} s | {first:.1f} s | {whole:.1f} s"
            label = f"`{command}`, {model or 'the cascade'}, {len(rows)}"
            print(f"| {label} | {precision} | {times} | {memory:.1f} GiB | {accuracy} | {share:.0%} |", flush=True)
