"""The library inside somebody else's program."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import pytest
from conftest import MT5, MU2SLAM, ORACLE, REFERENCES, ROOT, TEXT_A, TEXT_B, WHISPER, A, B, assert_close, nemo_file

import zoo

ONLY = """
import sys
from importlib.metadata import packages_distributions

sys.modules["tqdm"] = None  # which torch would import, but does not need
import torch

wanted = {"torch", "numpy", *sys.argv[1].split()}
sys.modules.update(dict.fromkeys(
    name for name in ["zoo", "zoo_checkpoints", *packages_distributions()]
    if name not in wanted | {"sympy", "mpmath", "networkx"} and name not in sys.modules
))
from app import speech
waveform, ids = torch.randn(1, 4000), torch.tensor([[1, 5]])
"""
BUILD = """
m, sizes = speech.models, {"dim": 16, "heads": 2, "inner_dim": 8}
whisper = m.whisper.Whisper(m.whisper.WhisperConfig(silence=0, **sizes))
hubert = m.hubert.Hubert(m.hubert.HubertConfig(**sizes))
for encoder in (hubert, m.conformer.Conformer(m.conformer.ConformerConfig(**sizes)), whisper.encoder):
    vocabulary = speech.Vocabulary(("-", "|", "a"))
    logits, _ = m.heads.CTC(encoder, vocabulary).eval()(waveform)
    speech.BeamSearch(vocabulary, 0.02)(logits[0].detach())
    assert m.heads.Classifier(encoder, "ab").eval()(waveform).shape == (1, 2)
    assert m.heads.Seq2Seq(encoder, m.transformer.TransformerConfig(**sizes))(waveform, ids).shape == (1, 2, 58)
assert whisper(waveform, ids).shape == (1, 2, 51_865)
assert "(model)" in speech.testing.record(m.t5.T5(m.t5.T5Config(**sizes)), ids, ids)
assert m.mu2slam.Mu2SLAM(m.mu2slam.Mu2SLAMConfig(**sizes)).state_dict()
"""
STATE = """
import gc, logging, os, random, signal, sys, threading, warnings

import av, numpy, safetensors.torch, torch, tqdm, rapidfuzz

def state():
    return {
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads(), threading.active_count()),
        "seeds": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        "kernels": (torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
        "logging": (logging.root.level, logging.root.handlers[:], av.logging.get_level(), warnings.filters[:]),
        "process": (dict(os.environ), sys.path[:], signal.getsignal(signal.SIGINT), gc.isenabled()),
    }

before = state()
import zoo
for name in zoo.__all__:
    getattr(zoo, name)
assert not (changed := [name for name, value in state().items() if value != before[name]]), changed
zoo.ASR.load(sys.argv[1], device="cpu")(sys.argv[2])
assert not (changed := [name for name, value in state().items() if value != before[name]]), changed
"""


def run(script, *words, cwd=None):
    done = subprocess.run([sys.executable, "-c", script, *map(str, words)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "zoo", tmp_path / "app" / "speech")
    return tmp_path


def test_a_copy_builds_every_architecture_with_torch_alone(project):
    run(ONLY + BUILD, "", cwd=project)


@pytest.mark.parametrize(
    ("packages", "folders"),
    [
        ("safetensors", ["format_1", "format_1_whisper", "format_1_nemo/langid"]),
        ("safetensors sentencepiece", ["format_1_t5", "format_1_mu2slam"]),
    ],
)
def test_a_copy_loads_and_saves_our_checkpoints(project, packages, folders):
    script = (
        "for folder in sys.argv[2:]: speech.save(speech.load(folder), 'out'); speech.runtime.pack(speech.load('out'))"
    )
    run(ONLY + script, packages, *(REFERENCES / folder for folder in folders), cwd=project)


def test_loading_leaves_out_torchs_slow_imports():
    folders = ["format_1", "format_1_whisper", "format_1_nemo/langid", "format_1_t5", "format_1_mu2slam"]
    script = "import sys, zoo; [zoo.load(each) for each in sys.argv[1:]]; assert 'sympy' not in sys.modules"
    run(script, *(REFERENCES / folder for folder in folders))


def test_importing_and_transcribing_change_no_global_state():
    run(STATE, REFERENCES / "format_1", A)


def test_types_are_declared():
    assert all((resources.files(package) / "py.typed").is_file() for package in ("zoo", "zoo_train"))


@pytest.mark.parametrize(
    ("task", "source", "inputs", "options"),
    [
        (zoo.ASR, ORACLE / "checkpoint", [A, B], {"beam": 4}),
        (zoo.ASR, WHISPER / "checkpoint", [A, B], {}),
        (zoo.ASR, nemo_file("ctc"), [A, B], {}),
        (zoo.Features, ORACLE / "checkpoint", [A, B], {}),
        (zoo.LangID, nemo_file("langid"), [A, B], {}),
        (zoo.SLU, nemo_file("slu"), [A, B], {"beam": 2}),
        (zoo.NLU, MT5 / "checkpoint", [TEXT_A, TEXT_B], {}),
        (zoo.Generator, MT5 / "checkpoint", [TEXT_A, TEXT_B], {"beam": 2}),
        (zoo.SpeechTranslator, MU2SLAM, [A, B], {"language": "fr", "to": "en"}),
    ],
)
def test_five_threads_get_the_serial_results_from_the_first_call_on(task, source, inputs, options):
    shared = task.load(source, device="cpu")
    with ThreadPoolExecutor(5) as threads:
        found = list(threads.map(lambda one: shared(one, **options), inputs * 5))
    expected = [shared(one, **options) for one in inputs] * 5
    if task is zoo.Features:
        assert_close(found, expected, 0)
    else:
        assert found == expected
