"""Synthesise the sample clip. Needs `pip install piper-tts huggingface_hub`."""

import wave
from pathlib import Path

from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

TEXT = "Wake me up at seven in the morning, and turn on the kitchen lights."
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
with wave.open(str(Path(__file__).with_name("command.wav")), "wb") as file:
    PiperVoice.load(model, config).synthesize_wav(TEXT, file, SynthesisConfig(noise_scale=0, noise_w_scale=0))
