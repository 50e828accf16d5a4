"""One contender of multilingual.py, in a process of its own: `whisper_engines.py NAME FOLDER`.

Each goes greedily from samples in memory to texts or language codes, on all the CPU's cores, in float32 unless its
name says int8.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from contenders import serve

RATE = 16_000


def zoo_engine(folder, model, language, candidates, precision="float32"):
    import zoo

    asr = zoo.ASR.load(model, device="cpu", precision=precision)
    langid = zoo.LangID(asr.model)
    return {
        "asr": lambda clips: [found.text for found in asr(clips, sample_rate=RATE, language=language)],
        "langid": lambda clips: [found.language for found in langid(clips, sample_rate=RATE)],
        "candidates": lambda clips: [found.language for found in langid(clips, sample_rate=RATE, languages=candidates)],
    }


def transformers_engine(folder, model, language, candidates, batch_size=1):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(model)
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model, attn_implementation="sdpa").eval()
    codes = {token: text[2:-2] for text, token in network.generation_config.lang_to_id.items()}

    def batched(run):
        def each(clips):
            order, found = sorted(range(len(clips)), key=lambda index: len(clips[index])), {}
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
                found.update(zip(batch, run([clips[index] for index in batch]), strict=True))
            return [found[index] for index in range(len(clips))]

        return torch.inference_mode()(each)

    def transcribe(clips):
        long = max(map(len, clips)) > 30 * RATE
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if long else {}
        inputs = processor(clips, sampling_rate=RATE, return_tensors="pt", **whole)
        ids = network.generate(**inputs, language=language, task="transcribe", return_timestamps=long)
        return processor.batch_decode(ids, skip_special_tokens=True)

    def identify(clips):
        features = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
        return [codes[token] for token in network.detect_language(features).tolist()]

    return {"asr": batched(transcribe), "langid": batched(identify)}


def faster_whisper_engine(folder, model, language, candidates, word_times=False, precision="float32"):
    import ctranslate2
    import faster_whisper

    if not (path := folder / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(model, copy_files=["tokenizer.json"]).convert(str(path))
    network = faster_whisper.WhisperModel(str(path), "cpu", compute_type=precision, cpu_threads=torch.get_num_threads())
    options = {"language": language, "beam_size": 1, "temperature": 0, "word_timestamps": word_times}

    def transcribe(clip):
        segments, _ = network.transcribe(clip, without_timestamps=len(clip) <= 30 * RATE, **options)
        return "".join(segment.text for segment in segments)

    return {
        "asr": lambda clips: list(map(transcribe, clips)),
        "langid": lambda clips: [network.detect_language(clip)[0] for clip in clips],
    }


ENGINES = {
    "speech-zoo": zoo_engine,
    "speech-zoo, int8": lambda *settings: zoo_engine(*settings, precision="int8"),
    "transformers": transformers_engine,
    "transformers, batch 8": lambda *settings: transformers_engine(*settings, batch_size=8),
    "faster-whisper": faster_whisper_engine,
    "faster-whisper, word times": lambda *settings: faster_whisper_engine(*settings, word_times=True),
    "faster-whisper, int8": lambda *settings: faster_whisper_engine(*settings, precision="int8"),
}


def build(name, folder):
    calls = ENGINES[name](folder, *json.loads((folder / "settings.json").read_bytes()))
    return lambda job: calls[job[0]](job[1])


def load(folder, workload):
    call, _, clips = workload.partition(" ")
    return call, list(np.load(folder / f"{clips}.npz").values())


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    serve(lambda: build(name, folder), lambda workload: load(folder, workload))
