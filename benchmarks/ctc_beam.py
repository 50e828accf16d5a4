"""Time and score CTC beam search beside pyctcdecode and flashlight, on wav2vec 2.0's logits for English clips."""

import argparse
import hashlib
import io
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from contenders import HERE, Contender, install_peers
from ctc_engines import ENGINES
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

import zoo
from zoo.decoding import ctc
from zoo.tasks.evaluation import references
from zoo.tasks.tuning import tune
from zoo.text.metrics import error_rates
from zoo.text.normalize import case_only

PEERS = HERE / ".peers-ctc" / "bin" / "python"
ROUNDS, SNR_DB = 5, 5
FUSING = ("speech-zoo", "pyctcdecode")


def noisy(clips, noise):
    sound = zoo.audio.read(noise)
    sounds = [sound.roll(7919 * n)[torch.arange(len(clip)) % len(sound)] for n, clip in enumerate(clips)]
    return [x + y * x.std() / y.std() * 10 ** (-SNR_DB / 20) for x, y in zip(clips, sounds, strict=True)]


def log_probs(asr, manifest, noise=None):
    """Without the special tokens, which the peers treat differently. The model is slow, so they are kept."""
    kept = PEERS.parents[1] / f"{hashlib.sha256(Path(manifest).read_bytes() + repr(noise).encode()).hexdigest()}.npz"
    if not kept.exists():
        clips = [zoo.audio.read(row.audio) for row in references(manifest)]
        clips = noisy(clips, noise) if noise else clips
        np.savez(
            kept, *(x[:, [0, *range(4, 32)]].log_softmax(1).numpy() for x in asr.logits(clips, sample_rate=16_000))
        )
    return list(np.load(kept).values())


def in_pieces(clips, vocabulary):
    """Simulated scores for 1,024 pieces, every 40 ms: the greedy text's pieces lead, and those spelled alike follow."""
    heard, model, rng = [ctc.greedy(clip, vocabulary, 0.5) for clip in clips], io.BytesIO(), np.random.default_rng(0)
    options = {"vocab_size": 1024, "model_type": "bpe", "bos_id": -1, "eos_id": -1, "minloglevel": 2}
    texts = (found.text.lower() for found in heard)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=model, character_coverage=1, **options
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = tokenizer.id_to_piece(list(range(1024)))  # the unknown piece stands for the blank
    distances, simulated = cdist(pieces, pieces, scorer=Levenshtein.distance).astype(np.float32), []
    for clip, found in zip(clips, heard, strict=True):
        logits = np.full((len(clip) // 2 + 1, 1024), -14, np.float32)
        logits[:, 0] = 0
        for word in found.words:
            ids = tokenizer.encode(word.word.lower())
            for frame, piece in zip(np.linspace(word.start, word.end, len(ids), False).astype(int), ids, strict=True):
                logits[frame] = -(4 + 4 * word.confidence) * distances[piece].clip(max=2)
                logits[frame, 0] = -5
        simulated.append(torch.tensor(logits + rng.normal(0, 1.5, logits.shape)).float().log_softmax(1).numpy())
    return pieces, simulated


def wer(manifest, texts):
    return error_rates(zip([row.text for row in references(manifest)], texts, strict=True), case_only).wer


def compare(args, folder, tokens, delimiter, sets):
    """By contender and row, the median time and the WER. A set is its clips, and those to tune on."""
    (folder / "settings.json").write_text(json.dumps([tokens, delimiter, args.lm]))
    contenders, jobs = {name: Contender("ctc_engines.py", name, folder, PEERS) for name in ENGINES}, []
    for label, (clips, dev) in sets.items():
        np.savez(folder / f"{label}.npz", *clips)
        np.savez(folder / "dev.npz", *dev)
        jobs += [(name, label, label) for name in ENGINES]
        for name in FUSING if args.lm else ():
            run = contenders[name].run
            weight, bonus, rate = tune(lambda *point: wer(args.dev, run("dev {} {}".format(*point))["texts"]))  # noqa: B023
            print(f"{name}, {label}: weight {weight}, bonus {bonus}, dev WER {rate:.2%}")
            jobs.append((name, f"{label}, LM", f"{label} {weight} {bonus}"))

    times, rates = defaultdict(list), {}
    for name, label, workload in ROUNDS * jobs:
        answer = contenders[name].run(workload)
        times[name, label].append(answer["seconds"])
        rates[name, label] = wer(args.manifest, answer["texts"])
    for contender in contenders.values():
        contender.process.communicate()
    return {key: (statistics.median(values), rates[key]) for key, values in times.items()}


def measure(args, folder):
    asr = zoo.ASR.load("wav2vec2-base-960h", device="cpu")
    tokens = [asr.vocabulary.tokens[0], *asr.vocabulary.tokens[4:]]
    noises = {"clean": None} | ({"noisy": args.noise} if args.noise else {})
    sets = {
        label: (log_probs(asr, args.manifest, noise), log_probs(asr, args.dev, noise) if args.dev else [])
        for label, noise in noises.items()
    }
    results, (clips, dev) = compare(args, folder, tokens, "|", sets), sets["clean"]
    pieces, simulated = in_pieces(clips + dev, zoo.Vocabulary(tuple(tokens)))
    results |= compare(args, folder, pieces, "▁", {"pieces": (simulated[: len(clips)], simulated[len(clips) :])})

    print(f"| Time (over ours), WER | {' | '.join(ENGINES)} |\n" + "| --- " * (len(ENGINES) + 1) + "|")
    for label in dict.fromkeys(label for _, label in results):
        found, ours = (results.get((name, label)) for name in ENGINES), results["speech-zoo", label][0]
        cells = [f"{1000 * cell[0]:.0f} ms ({cell[0] / ours:.2f}x), {cell[1]:.2%}" if cell else "" for cell in found]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("--noise", help=f"a recording to add, {SNR_DB} dB below the speech")
    parser.add_argument("--lm", help="a plain ARPA file in lower case, as pyctcdecode needs")
    parser.add_argument("--dev", help="a manifest on which each contender's weight and bonus are tuned")
    arguments = parser.parse_args()
    if bool(arguments.lm) != bool(arguments.dev):
        parser.error("--lm and --dev go together")
    install_peers(PEERS, "ctc_peers.txt")
    with tempfile.TemporaryDirectory() as scratch:
        measure(arguments, Path(scratch))
