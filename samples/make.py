"""Synthesise the sample clips. Needs `pip install piper-tts huggingface_hub`."""

import wave
from pathlib import Path

from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

CLIPS = {
    "command.wav": "Wake me up at seven in the morning, and turn on the kitchen lights.",
    "weather.wav": "Is it going to rain in Paris tomorrow?",
}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")))
for name, text in CLIPS.items():
    with wave.open(str(Path(__file__).with_name(name)), "wb") as file:
        voice.synthesize_wav(text, file, SynthesisConfig(noise_scale=0, noise_w_scale=0))
