import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ORACLE, TEXT_A, TEXT_B, WHISPER, A, B, encode, json_lines, write_lines
from safetensors.torch import load_file

MODEL = f"--model={ORACLE / 'checkpoint'}"


def test_one_input_prints_its_text_and_several_their_names_too(zoo):
    assert zoo("transcribe", "a.wav", MODEL) == (f"{TEXT_A}\n", "")
    assert zoo("transcribe", "b.wav", MODEL, "a.wav").out == f"b.wav\t{TEXT_B}\na.wav\t{TEXT_A}\n"


@pytest.mark.parametrize("model", [ORACLE, WHISPER], ids=["ctc", "whisper"])
def test_each_bad_input_gets_a_line_and_the_others_finish(zoo, model):
    Path("empty.wav").touch()
    Path("notes.wav").write_text("not audio")
    Path("hollow").mkdir()
    encode("nan.wav", np.full(8000, np.nan), codec="pcm_f32le")
    bad = ["missing.wav", "empty.wav", "notes.wav", "nan.wav", "hollow", "missing.jsonl"]
    out, err = zoo(
        "transcribe", "a.wav", *bad, "b.wav", f"--model={model / 'checkpoint'}", "--format", "jsonl", status=1
    )

    first, *failed, last = json_lines(out)
    assert (first["text"], last["text"]) == (TEXT_A, TEXT_B)
    assert list(first["words"][0]) == ["word", "start", "end", "confidence"]
    assert [row["source"] for row in failed] == bad
    assert all(row["error"].startswith(f"{row['source']}: ") for row in failed)
    assert err.splitlines() == [f"zoo: {row['error']}" for row in failed]


def test_folders_and_manifests(zoo):
    Path("deep").mkdir()
    Path("b.wav").rename("deep/B.WAV")
    Path("._a.wav").write_text("macOS metadata")
    Path("deep/loop").symlink_to("..")
    write_lines("deep/m.jsonl", {"audio_filepath": "B.WAV"})
    lines = zoo("transcribe", ".", "deep/m.jsonl", MODEL).out.splitlines()
    assert lines == [f"./a.wav\t{TEXT_A}", f"./deep/B.WAV\t{TEXT_B}", f"deep/B.WAV\t{TEXT_B}"]


def test_subtitles(zoo):
    zoo("transcribe", "b.wav", MODEL, "-o", "b.srt")
    assert Path("b.srt").read_text("utf-8") == f"1\n00:00:00,000 --> 00:00:01,000\n{TEXT_B}\n\n"
    zoo("transcribe", "a.wav", "b.wav", MODEL, "--format=vtt", status=2)
    zoo("transcribe", "a.wav", "b.wav", MODEL, "--format=vtt", "-o", "out")
    assert sorted(os.listdir("out")) == ["a.vtt", "b.vtt"]
    write_lines("one.jsonl", {"path": "a.wav"})
    zoo("transcribe", "one.jsonl", MODEL, "--format=vtt", "-o", "single")
    assert os.listdir("single") == ["a.vtt"]


def test_each_input_gets_a_file_or_an_error(zoo):
    names = ["a.mp3", "a.wav.mp3", "x" * 250 + ".wav"]
    for name in names:
        shutil.copy(A, name)
    assert "too long" in zoo("features", *names, "a.wav", MODEL, "-o", "out", status=1).err
    assert len(os.listdir("out")) == 3


def test_nothing_is_overwritten_unasked(zoo):
    Path("out.txt").write_text("precious")
    assert "--overwrite" in zoo("transcribe", "a.wav", MODEL, "-o", "out.txt", status=2).err
    zoo("transcribe", "a.wav", "--model=./missing", "-o", "out.txt", "--overwrite", status=1)
    zoo("transcribe", "typo.wav", MODEL, "-o", "out.txt", "--overwrite", status=1)
    assert Path("out.txt").read_text() == "precious"
    zoo("transcribe", "b.wav", "a.wav", MODEL, "-o", "a.wav", "--overwrite", status=2)
    zoo("transcribe", "a.wav", MODEL, "-o", "out.txt", "--overwrite")
    assert Path("out.txt").read_text("utf-8") == f"{TEXT_A}\n"


def test_features_of_like_named_files_stay_apart(zoo):
    Path("more").mkdir()
    shutil.copy("b.wav", "more/a.wav")
    shutil.copy("b.wav", "a.mp3")
    paths = zoo("features", "a.wav", "a.mp3", "more", MODEL, "--layers", "0,2", "-o", "out").out.split()
    assert paths == ["out/a.wav.safetensors", "out/a.mp3.safetensors", "out/more/a.safetensors"]
    assert {name: x.shape for name, x in load_file(paths[0]).items()} == {"layer_0": (76, 32), "layer_2": (76, 32)}
    assert "layers 0 to 2" in zoo("features", "a.wav", MODEL, "--layers", "3", "-o", "other", status=2).err


def test_evaluate_a_model_or_its_stored_predictions(zoo):
    Path("set").mkdir()
    write_lines("set/m.jsonl", {"path": "../a.wav", "text": f"{TEXT_A.upper()} verte."}, {"path": B, "text": TEXT_B})
    direct = zoo("evaluate", "asr", "set/m.jsonl", MODEL).out
    assert direct.startswith("WER 7.69%  CER 8.82%")
    zoo("transcribe", B, "a.wav", MODEL, "-o", "p.jsonl")
    assert zoo("evaluate", "asr", "set/m.jsonl", "--predictions", "p.jsonl").out == direct


def test_predictions_match_from_any_folder_but_never_another_file(zoo, monkeypatch):
    Path("set").mkdir()
    shutil.copy("b.wav", "set/a.wav")
    write_lines("set/m.jsonl", {"path": "a.wav", "text": TEXT_B})
    zoo("transcribe", "a.wav", MODEL, "-o", "other.jsonl")
    assert "no prediction" in zoo("evaluate", "asr", "set/m.jsonl", "--predictions=other.jsonl", status=1).err

    Path("out").mkdir()
    zoo("transcribe", "set/m.jsonl", MODEL, "-o", "out/p.jsonl")
    monkeypatch.chdir("set")
    assert "WER 0.00%" in zoo("evaluate", "asr", "m.jsonl", "--predictions=../out/p.jsonl").out
    os.remove("a.wav")
    assert "WER 0.00%" in zoo("evaluate", "asr", "m.jsonl", "--predictions=../out/p.jsonl").out


def test_a_failure_counts_against_the_score(zoo):
    write_lines("m.jsonl", {"path": "a.wav", "text": TEXT_A}, {"path": "gone.wav", "text": "one two"})
    write_lines("p.jsonl", {"source": "a.wav", "text": TEXT_A})
    for option in (MODEL, "--predictions=p.jsonl"):
        out, err = zoo("evaluate", "asr", "m.jsonl", option, "--format=jsonl", status=1)
        assert (json.loads(out)["wer"], json.loads(out)["failed"]) == (0.25, 1)
        assert "gone.wav" in err


def test_convert(zoo):
    zoo("convert", str(ORACLE / "checkpoint_bin"), "ours")
    assert zoo("transcribe", "a.wav", "--model=ours").out == f"{TEXT_A}\n"
    assert "already holds" in zoo("convert", str(ORACLE / "checkpoint"), "ours", status=1).err


def test_list(zoo):
    assert "Apache-2.0" in zoo("list").out
    assert all(row["licence"] and row["verified"] for row in json_lines(zoo("list", "--format=jsonl").out))


@pytest.mark.parametrize(
    "words", ["", "transcribe", "transcribe a --batch-size 0", "transcribe a --oops", "features a"]
)
def test_wrong_calls(zoo, words):
    assert "usage" in zoo(*words.split(), status=2).err


def run(*words, **options):
    return subprocess.run([sys.executable, *words], capture_output=True, **options)


def test_standard_input():
    done = run("-m", "zoo", "transcribe", "-", MODEL, input=Path(A).read_bytes())
    assert (done.stdout.decode().strip(), done.stderr) == (TEXT_A, b"")


def test_no_network_and_an_empty_cache(tmp_path):
    offline = os.environ | {"HF_HOME": str(tmp_path), "ZOO_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = run("-m", "zoo", "transcribe", A, env=offline, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "facebook/wav2vec2-base-960h" in line and "network" in line
