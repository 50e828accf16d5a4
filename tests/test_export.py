"""Graphs at other shapes than the traced one."""

import json
import os
from pathlib import Path

import pytest
import torch
from conftest import ORACLE, REFERENCES, TEXT_A, WHISPER, A, assert_close, nemo_file

import zoo
from zoo import ASR, LangID, audio
from zoo.export import Graph, program, to_onnx
from zoo.layers import length_mask

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

SHAPES = [[16_000], [321], [50_001, 3000, 0, 24_319, 50_000], [96_000, 95_999]]


def run(folder, waveform, lengths):
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    return list(map(torch.from_numpy, session.run(None, {"waveform": waveform.numpy(), "lengths": lengths.numpy()})))


def real(outputs):
    """Without the padding, which may hold anything."""
    *values, frames = outputs
    return [*(x[length_mask(frames, x.shape[1])] for x in values), frames] if values else outputs


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (ORACLE / "checkpoint", {}),
        (REFERENCES / "hubert_layers/pre_norm/checkpoint", {"layers": [0, 2]}),
        (nemo_file("langid"), {}),
        (REFERENCES / "nemo_variants/fast/model.nemo", {}),
        (WHISPER / "checkpoint", {}),
        (WHISPER / "checkpoint", {"task": "features"}),
    ],
    ids=["hubert-ctc", "hubert-layers", "conformer-langid", "conformer-ctc", "whisper-langid", "whisper-features"],
)
def test_any_batch_and_length(source, options, tmp_path, monkeypatch):
    model, traced, export = zoo.runtime.pack(zoo.load(source)), [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda p, **more: traced.append(p.module()) or export(p, **more))
    to_onnx(model, tmp_path, **options)
    assert sorted(os.listdir(tmp_path)) == ["model.json", "model.onnx"]
    for sizes in SHAPES:
        inputs = torch.randn(len(sizes), max(sizes)) / 10, torch.tensor(sizes)
        with torch.no_grad():
            expected = list(Graph(model, **options)(*inputs))
        assert_close(list(traced[0](*inputs)), expected)
        assert_close(real(run(tmp_path, *inputs)), real(expected), 1e-3)


def test_the_command_gives_all_that_a_transcript_needs(zoo):
    assert zoo("export", str(ORACLE / "checkpoint"), "out") == ("", "zoo: wrote out\n")
    description, samples = json.loads(Path("out/model.json").read_bytes()), audio.read(A)
    logits, _ = run("out", samples[None], torch.tensor([len(samples)]))
    vocabulary = description["vocabulary"]
    tokens = [
        vocabulary["tokens"][best] for best in logits[0].argmax(1).unique_consecutive() if best != vocabulary["blank"]
    ]
    assert "".join(tokens).replace("|", " ").strip() == TEXT_A == ASR.load(ORACLE / "checkpoint")(A).text
    assert "already holds" in zoo("export", str(ORACLE / "checkpoint"), "out", status=1).err
    assert "for langid or features" in zoo("export", str(WHISPER / "checkpoint"), "other", "--task=asr", status=2).err
    assert "speech encoder" in zoo("export", str(REFERENCES / "format_1_t5"), "other", status=1).err


def test_whispers_graph_gives_the_tasks_probabilities():
    model, samples = zoo.load(WHISPER / "checkpoint"), audio.read(A)
    (logits,) = program(model).module()(samples[None], torch.tensor([len(samples)]))
    found = dict(zip(Graph(model).description()["labels"], logits[0].softmax(0).tolist(), strict=True))
    assert found == pytest.approx(LangID(model)(A).probabilities, abs=1e-5)


def test_a_graph_that_is_wrong_at_another_shape_is_not_written(model, tmp_path):
    model.output.register_forward_hook(lambda _, __, y: y + torch.compiler.is_exporting())
    with pytest.raises(zoo.CheckpointError, match="ONNX Runtime's logits differ"):
        to_onnx(model, tmp_path)
    assert not os.listdir(tmp_path)
