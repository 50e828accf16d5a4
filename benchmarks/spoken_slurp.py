"""Speak SLURP's sentences in synthetic voices, and write `test.jsonl`, `dev.jsonl` and `train.jsonl` beside the clips.

    apt-get install espeak-ng && pip install piper-tts

Each split has a Piper voice to itself. Training also has every sentence in one of espeak-ng's voices.
Run again, it makes only the clips that are missing.
"""

import argparse
import gzip
import json
import random
import subprocess
import wave
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice, SynthesisConfig
from tqdm import tqdm

# The voice, and of how many sentences it speaks one. Cori takes seven times as long as the others.
PIPER = {"test": ("en_US-john-medium", 1), "dev": ("en_GB-cori-high", 7), "train": ("en_US-ljspeech-medium", 2)}
ACCENTS = ("en-us", "en-us", "en-gb", "en-gb-x-rp", "en-gb-scotland", "en-029", "en-us-nyc")
TIMBRES = (*(f"m{n}" for n in range(1, 8)), *(f"f{n}" for n in range(1, 6)), "klatt", "klatt2", "Annie", "steph")
LABELS = ("slurp_id", "sentence", "scenario", "action", "tokens", "entities")


@cache
def piper_voice(name):
    locale, speaker, quality = name.split("-")
    model, config = (
        hf_hub_download("rhasspy/piper-voices", f"en/{locale}/{speaker}/{quality}/{name}.{suffix}")
        for suffix in ("onnx", "onnx.json")
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a second thread gains little on one short sentence
    settings = PiperConfig.from_dict(json.loads(Path(config).read_bytes()))
    return PiperVoice(session=onnxruntime.InferenceSession(model, options), config=settings)


def speak(text, voice, path, rng):
    if voice == "espeak-ng":
        name, pitch, pace = f"{rng.choice(ACCENTS)}+{rng.choice(TIMBRES)}", rng.randint(25, 75), rng.randint(150, 210)
        subprocess.run([voice, f"-v{name}", f"-p{pitch}", f"-s{pace}", "-w", path], input=text.encode(), check=True)
    else:
        with wave.open(str(path), "wb") as file:
            piper_voice(voice).synthesize_wav(text, file, SynthesisConfig(length_scale=rng.uniform(0.85, 1.1)))


def loosen(path, rng):
    """A synthesiser's clips are all loud and cut close. People's are not."""
    with wave.open(str(path)) as file:
        format, samples = file.getparams(), np.frombuffer(file.readframes(file.getnframes()), np.int16)
    pauses = [round(rng.uniform(0, 1.2) * format.framerate) * (rng.random() < 0.3) for _ in range(2)]
    with wave.open(str(path), "wb") as file:
        file.setparams(format)
        file.writeframes(np.pad(samples * 10 ** rng.uniform(-1.4, 0), pauses).astype(np.int16).tobytes())


def spoken(row, voice, folder, split):
    name = f"{voice}/{row['slurp_id']}.wav"
    if not (path := folder / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        speak(row["sentence"], voice, partial := path.with_suffix(".partial"), random.Random(name))
        if split == "train":
            loosen(partial, random.Random(f"loose {name}"))
        partial.rename(path)
    return {"audio_filepath": name, **{field: row[field] for field in LABELS}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for split in PIPER:
        parser.add_argument(f"--{split}", metavar="FILE", help="SLURP's sentences for this split, as .jsonl.gz")
    arguments = vars(parser.parse_args())
    for split, (voice, stride) in PIPER.items():
        if arguments[split]:
            with gzip.open(arguments[split]) as lines:
                rows = list(map(json.loads, lines))
            jobs = [(row, voice) for row in rows[::stride]]
            if split == "train":  # a clip that is listed twice is augmented in two ways
                jobs = 2 * jobs + [(row, "espeak-ng") for row in rows]
            clips = [spoken(*job, arguments["folder"], split) for job in tqdm(jobs, split, disable=None)]
            (arguments["folder"] / f"{split}.jsonl").write_text("".join(json.dumps(clip) + "\n" for clip in clips))
