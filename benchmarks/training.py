"""Time a CTC and an NLU training step beside transformers, on the same batches and trained parameters."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from contenders import Contender, install_peers
from training_engines import MODELS, started

STEPS, WARM = 10, 2


def measure(task, manifest, folder):
    recipe, corpus, loader = started(task, manifest, folder)
    batches = [loader[1, [indices]][0] for indices in recipe.plan(corpus, 1).epoch(0)[: WARM + STEPS]]
    for number, batch in enumerate(batches):
        if task == "ctc":
            ids = {"labels": [[recipe.ids[token] for token in text] for text in batch.targets]}
        else:
            pairs = [recipe.model.tagging.example(w.split(), t.split(), intent) for w, t, intent in batch.targets]
            sources, targets = (
                [[*recipe.tokenizer.encode(text), 1] for text in side] for side in zip(*pairs, strict=True)
            )
            ids = {"sources": sources, "labels": targets}
        plain = {"examples": [tuple(example) for example in batch.examples], "inputs": batch.inputs}
        torch.save(plain | ids | {"lengths": batch.lengths}, folder / f"{number}.pt")
    classes = len(recipe.ids) if task == "ctc" else None
    torch.save({"task": task, "manifest": manifest, "classes": classes}, folder / "settings.pt")

    contenders = {name: Contender("training_engines.py", name, folder) for name in ("speech-zoo", "transformers")}
    times, weights = {name: [] for name in contenders}, {}
    for number in range(len(batches)):
        for name, contender in contenders.items():
            time.sleep(0.3)  # the last one's threads spin for a while
            answer = contender.run(number)
            times[name] += [answer["seconds"]] * (number >= WARM)
            weights[name] = answer["texts"]
    for contender in contenders.values():
        contender.process.communicate()
    ours, theirs = map(statistics.mean, times.values())
    counts = " and ".join(f"{count:,}" for count in weights.values())
    print(f"| {task}, {MODELS[task]} | {ours:.3f} s | {theirs:.3f} s | {theirs / ours:.2f}x | {counts} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ctc", metavar="MANIFEST")
    parser.add_argument("--nlu", metavar="MANIFEST")
    arguments = parser.parse_args()
    install_peers()
    print("| Mean step | speech-zoo | transformers | Ratio | Trained weights |\n" + "| --- " * 5 + "|")
    for name, path in vars(arguments).items():
        with tempfile.TemporaryDirectory() as scratch:
            if path:
                measure(name, path, Path(scratch))
