"""wav2vec 2.0's WER in int8 beside float32, on a manifest's clips as they are and with noise added."""

import argparse

from ctc_beam import noisy

import zoo
from zoo.tasks.evaluation import references
from zoo.text.metrics import error_rates
from zoo.text.normalize import case_only

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("noise")
    args = parser.parse_args()
    rows = references(args.manifest)
    clean = [zoo.audio.read(row.audio) for row in rows]
    for precision in ("int8", "float32"):
        asr = zoo.ASR.load("wav2vec2-base-960h", device="cpu", precision=precision)
        for name, clips in (("clean", clean), ("noisy", noisy(clean, args.noise))):
            pairs = [(row.text, found.text) for row, found in zip(rows, asr(clips, sample_rate=16_000), strict=True)]
            print(f"{precision}, {name}: WER {error_rates(pairs, case_only).wer:.2%}", flush=True)
