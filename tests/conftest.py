import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import zoo
from zoo.cli import main

ROOT = Path(__file__).parent.parent
REFERENCES = ROOT / "tests" / "references"
ORACLE = REFERENCES / "hubert_ctc"
A, B = str(ORACLE / "a.wav"), str(ORACLE / "b.wav")
TEXT_A, TEXT_B = "allume les lumières dans la cuisine", "mets l'alarme à sept heures"
MT5, WHISPER = REFERENCES / "mt5", REFERENCES / "whisper"
MU2SLAM = REFERENCES / "format_1_mu2slam"
TAGGING = zoo.Tagging(
    slots=("date", "house_place", "music_genre", "place_name", "time", "timeofday"),
    intents=("alarm_set", "iot_hue_lighton", "play_music", "weather_query"),
)
SAMPLE = str(ROOT / "samples" / "command.wav")
SAMPLE_TEXT = "WAKE ME UP AT SEVEN IN THE MORNING AND TURN ON THE KITCHEN LIGHTS"

SLOW = "ZOO_TEST_SLOW" in os.environ
slow = pytest.mark.skipif(not SLOW, reason="takes long; set ZOO_TEST_SLOW")

# Threads spin while they wait, so more of them than cores are many times slower.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def model():
    return zoo.load(ORACLE / "checkpoint")


@pytest.fixture
def asr():
    return zoo.ASR.load(ORACLE / "checkpoint", device="cpu")


@pytest.fixture(params=["ctc", "whisper", "routed"])
def any_asr(request, asr):
    """Each way to a transcript. All the tiny models know the two clips."""
    asr.min_fill = 0  # so that clips of any length share a batch
    if request.param == "ctc":
        return asr
    whisper = zoo.ASR.load(WHISPER / "checkpoint", device="cpu")
    return whisper if request.param == "whisper" else zoo.Router({"fr": asr, "*": whisper}, zoo.LangID(whisper.model))


@pytest.fixture
def source(tmp_path):
    """A transformers checkpoint that a test may change."""
    return Path(shutil.copytree(ORACLE / "checkpoint", tmp_path / "source"))


@pytest.fixture
def t5():
    return zoo.load(MT5 / "checkpoint")


@pytest.fixture
def t5_source(tmp_path):
    """A transformers checkpoint of a tagger that a test may change."""
    return Path(shutil.copytree(MT5 / "checkpoint", tmp_path / "t5"))


@pytest.fixture(scope="session")
def on_whisper(tmp_path_factory):
    """The options for an SLU adapter on a tiny Whisper that has positions enough for a meaning."""
    short, folder = zoo.load(WHISPER / "checkpoint"), tmp_path_factory.mktemp("whisper")
    zoo.save(type(short)(replace(short.config, max_tokens=200), short.tokenizer), folder)
    return {"init": str(folder), "model_options": {}, "decoder_options": {}, "adapter_rank": 4, "transcribe": True}


@pytest.fixture(name="zoo")
def command_line(capsys, tmp_path, monkeypatch):
    """Run the command in a folder that holds a.wav and b.wav."""
    monkeypatch.chdir(tmp_path)
    for clip in (A, B):
        shutil.copy(clip, tmp_path)

    def run(*words, status=0):
        try:
            assert main(words) == status
        except SystemExit as stop:
            assert stop.code == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def real_asr():
    return downloaded(zoo.ASR)


@pytest.fixture(scope="session")
def real_ctc():
    return downloaded(zoo.ASR, "wav2vec2-base-960h")


@pytest.fixture(scope="session")
def real_whisper():
    return downloaded(zoo.ASR, "whisper-base")


def downloaded(task, *model):
    try:
        return task.load(*model, device="cpu")
    except zoo.CheckpointError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip("the model cannot be downloaded")


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("ZOO_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the evaluation data; set ZOO_TEST_DATA")
    return folder


def nemo_file(name):
    return REFERENCES / f"nemo_{name}" / "model.nemo"


def nemo_clip(name, clip):
    return str(REFERENCES / f"nemo_{name}" / f"{clip}.wav")


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def write_lines(path, *rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def encode(path, samples, rate=16_000, codec="pcm_s16le", container=None):
    """Write [N] or [channels, N] floats."""
    samples = np.atleast_2d(np.asarray(samples, np.float32))
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with open(path, "wb") as file, av.open(file, "w", format=container) as output:
        track = output.add_stream(codec, rate=rate, layout=layout)
        if codec == "mp3":
            track.codec_context.bit_rate = 64_000  # at higher rates, av 19.2's encoder fails on some signals
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*track.encode(frame), *track.encode(None)])
    return str(path)
