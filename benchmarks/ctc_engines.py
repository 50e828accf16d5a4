"""One contender of ctc_beam.py, in a process of its own: `ctc_engines.py NAME FOLDER`.

Each goes from log-probabilities in memory to text, with a beam of 32, on one core.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from contenders import serve

BEAM = 32


def zoo_engine(tokens, delimiter, lm, greedy=False):
    import zoo
    from zoo.decoding import ctc

    vocabulary, model = zoo.Vocabulary(tuple(tokens), 0, delimiter), lm and zoo.load_lm(lm)
    if greedy:
        return lambda clips, weights: [ctc.greedy(clip, vocabulary, 0.02).text for clip in clips]

    def decode(clips, weights):
        options = {"lm": model, "lm_weight": weights[0], "word_bonus": weights[1]} if weights else {}
        return [found.text for found in zoo.BeamSearch(vocabulary, 0.02, beam=BEAM, **options).batch(clips)]

    return decode


def pyctcdecode_engine(tokens, delimiter, lm):
    from pyctcdecode import build_ctcdecoder

    labels = ["", *(token.replace("|", " ").lower() for token in tokens[1:])]
    plain, fused = build_ctcdecoder(labels), lm and build_ctcdecoder(labels, lm)

    def decode(clips, weights):
        if weights:
            fused.reset_params(alpha=weights[0], beta=weights[1])
        return [(fused if weights else plain).decode(clip, beam_width=BEAM) for clip in clips]

    return decode


def flashlight_engine(tokens, delimiter, lm, classes=None, margin=50):
    from flashlight.lib.text import decoder as fl

    options = fl.LexiconFreeDecoderOptions(BEAM, classes or len(tokens), margin, 0, 0, True, fl.CriterionType.CTC)
    decoder = fl.LexiconFreeDecoder(options, fl.ZeroLM(), 0, 0, [])
    spellings = np.array(["", *(token.replace(delimiter, " ") for token in tokens[1:])], object)

    def decode(clip):
        decoder.decode_begin()
        decoder.decode_step(clip.ctypes.data, *clip.shape)
        decoder.decode_end()
        path = np.array(decoder.get_best_hypothesis().tokens)
        return "".join(spellings[path[1:][path[1:] != path[:-1]]])

    return lambda clips, weights: list(map(decode, clips))


ENGINES = {
    "speech-zoo": zoo_engine,
    "speech-zoo, greedy": lambda *settings: zoo_engine(*settings, greedy=True),
    "pyctcdecode": pyctcdecode_engine,
    "flashlight, 8 classes, margin 10": lambda *settings: flashlight_engine(*settings, classes=8, margin=10),
    "flashlight, 2 classes, margin 5": lambda *settings: flashlight_engine(*settings, classes=2, margin=5),
}


def build(name, folder):
    torch.set_num_threads(1)
    decode = ENGINES[name](*json.loads((folder / "settings.json").read_bytes()))
    return lambda job: decode(*job)


def load(folder, workload):
    name, *weights = workload.split()
    return list(np.load(folder / f"{name}.npz").values()), list(map(float, weights))


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    serve(lambda: build(name, folder), lambda workload: load(folder, workload))
