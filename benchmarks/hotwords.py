"""Make every rare word of a manifest's references a hotword for all its clips, and count what that mends and breaks."""

import argparse
import math
import time
from collections import Counter

from ctc_beam import log_probs

import zoo
from zoo.tasks.evaluation import references
from zoo.text.metrics import error_rates
from zoo.text.normalize import case_only

RARE = math.log(2e-6)


def measure(clips, texts, rare, search):
    start = time.perf_counter()
    found = [case_only(one.text) for one in search.batch(clips)]
    seconds, pairs = time.perf_counter() - start, list(zip(texts, found, strict=True))
    counts = [[Counter(word for word in text.split() if word in rare) for text in pair] for pair in pairs]
    right, invented = sum((a & b).total() for a, b in counts), sum((b - a).total() for a, b in counts)
    others = [pair for pair in pairs if rare.isdisjoint(pair[0].split())]
    return (
        f"{right} of {sum(a.total() for a, _ in counts)} | {invented} | {error_rates(pairs, case_only).wer:.2%} "
        f"| {error_rates(others, case_only).wer:.2%} on {len(others)} | {seconds:.2f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("lm", help="an ARPA file, which also says which words are rare")
    args = parser.parse_args()
    asr, lm = zoo.ASR.load("wav2vec2-base-960h", device="cpu"), zoo.load_lm(args.lm)
    vocabulary = zoo.Vocabulary((asr.vocabulary.tokens[0], *asr.vocabulary.tokens[4:]))
    clips, texts = log_probs(asr, args.manifest), [case_only(row.text) for row in references(args.manifest)]
    rare = {word for text in texts for word in text.split() if lm.score((), word)[0] < RARE}

    print(f"| {len(rare)} hotwords | Rare words right | Invented | WER | WER on clips with none | Time |")
    print("| --- " * 6 + "|")
    for name, model in (("No LM", None), ("LM", lm)):
        for hotwords in ((), rare):
            search = zoo.BeamSearch(vocabulary, 0.02, lm=model, hotwords=hotwords)
            print(f"| {name}{', hotwords' * bool(hotwords)} | {measure(clips, texts, rare, search)} |")
