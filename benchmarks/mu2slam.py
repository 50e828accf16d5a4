"""Score a Mu2SLAM on the manifests of `parallel.py`, beside baselines that learn nothing.

shuffled   the model, with the sources shuffled among the examples of each pair of languages
copy       the source's text, or for speech its true transcript
nearest    the target of the training example whose text is nearest to that, by edit distance
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

from rapidfuzz import fuzz, process

import zoo
from zoo.text.metrics import error_rates
from zoo.text.translation_metrics import translation_scores

SETS = ("recognition", "speech", "text", "massive")


def by_direction(folder, name, split):
    """Each source, its text and its target."""

    def rows(name):
        return [json.loads(line) for line in (folder / f"{name}-{split}.jsonl").read_text().splitlines()]

    transcripts, found = {row["audio_filepath"]: row["text"] for row in rows("recognition")}, defaultdict(list)
    for row in rows(name):
        source = row.get("audio_filepath") or row["text"]
        text = transcripts.get(source, source)
        found[row["lang"], row.get("target_lang", row["lang"])].append((source, text, row.get("translation", text)))
    return found


def scores(task, folder, name, split, beam, limit):
    learnt, outputs = by_direction(folder, name, "train"), defaultdict(list)
    for (language, to), rows in by_direction(folder, name, split).items():
        sources, texts, wanted = zip(*rows[:limit], strict=True)
        found = [result.text for result in task(sources, language=language, to=to, beam=beam)]
        _, known, targets = zip(*learnt[language, to], strict=True)
        systems = {
            "model": found,
            "shuffled": random.Random(0).sample(found, len(found)),  # an output does not depend on its neighbours
            "copy": texts,
            "nearest": [targets[process.extractOne(text, known, scorer=fuzz.ratio)[2]] for text in texts],
        }
        if name == "recognition":
            del systems["copy"]  # which is the answer
        for system, written in systems.items():
            outputs[system] += [(to, *pair) for pair in zip(wanted, written, strict=True)]
    for system, rows in outputs.items():
        if name == "recognition":
            yield f"{system} CER {error_rates(row[1:] for row in rows).cer:.1%}"
        else:
            yield "{} chrF {chrf:.1f} BLEU {bleu:.1f}".format(system, **translation_scores(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--limit", type=int, default=500, help="the most examples for a pair of languages")
    args = parser.parse_args()
    for name in args.sets:
        task = (zoo.SpeechTranslator if name in SETS[:2] else zoo.TextTranslator).load(args.model)
        print(f"{name:12}", " | ".join(scores(task, args.folder, name, args.split, args.beam, args.limit)), flush=True)
