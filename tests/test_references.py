"""Our numbers against those that transformers stored. See references/README.md."""

import json
import os
from pathlib import Path

import pytest
import torch
from conftest import ORACLE, REFERENCES
from safetensors.torch import load_file

import zoo
from zoo.checkpoint.from_transformers.hubert import their_name
from zoo.testing import assert_same, record

FOLDERS = sorted(Path(os.environ.get("ZOO_TEST_REFERENCES", REFERENCES / "hubert_layers")).iterdir())
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
plain_and_packed = pytest.mark.parametrize("prepare", [lambda model: model, zoo.runtime.pack], ids=["plain", "packed"])


@plain_and_packed
@pytest.mark.parametrize("spelling", ["checkpoint", "checkpoint_bin"])
@pytest.mark.parametrize("clip", ["a", "b"])
@torch.no_grad()
def test_every_tensor_of_the_ctc_oracle(spelling, clip, prepare):
    model, stored = prepare(zoo.load(ORACLE / spelling)), load_file(ORACLE / "expected.safetensors")
    names = {"encoder.extractor": "conv_features", "encoder": "encoder", "(model)": "logits"}
    expected = {layer: stored[f"{clip}.{name}"][None] for layer, name in names.items()}
    found = record(model, zoo.audio.read(ORACLE / f"{clip}.wav")[None], layers=expected)
    assert_same(found, expected)

    facts = json.loads((ORACLE / "expected.json").read_bytes())["inputs"][clip]
    assert found["(model)[1]"].tolist() == [facts["frames"]]
    assert zoo.ASR(model)(ORACLE / f"{clip}.wav").text == facts["text"]


@each_folder
@plain_and_packed
@torch.no_grad()
def test_every_layer(folder, prepare):
    model, waveform = prepare(zoo.load(folder / "checkpoint")), zoo.audio.read(ORACLE / "b.wav")[None]
    states, _ = getattr(model, "encoder", model).hidden_states(waveform)
    found = {f"layer_{number}": x[0] for number, x in states.items()} | {"output": model(waveform)[0][0]}
    expected = load_file(folder / "expected.safetensors")
    assert_same(found, {name: x for name, x in expected.items() if not name.startswith("grad.")})


@each_folder
def test_every_gradient(folder):
    model = zoo.load(folder / "checkpoint")
    output, _ = model(zoo.audio.read(ORACLE / "b.wav")[None])
    (output * torch.arange(output.numel()).view_as(output).cos()).mean().backward()

    expected = {name[5:]: x for name, x in load_file(folder / "expected.safetensors").items() if name[:5] == "grad."}
    prefix = next(name for name in expected if "feature_projection" in name).partition("feature_projection")[0]
    found = {their_name(name, prefix, expected): p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert found.keys() == expected.keys()
    # Some gradients, such as the key bias's, are zero but for rounding. Their scale is taken from the others.
    typical = torch.stack([gradient.abs().max() for gradient in expected.values()]).median()
    for name, gradient in expected.items():
        assert (found[name] - gradient).abs().max() < 1e-4 * max(gradient.abs().max(), typical), name
