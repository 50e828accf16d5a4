"""The helper that records and compares layers, and the examples that use it."""

import runpy
import sys

import pytest
import torch
from conftest import ORACLE, ROOT, A
from safetensors.torch import load_file, save_file
from torch import nn

import zoo
from zoo.testing import assert_same, first_difference, record

WAVEFORM = zoo.audio.read(A)[None]


def test_a_child_called_model_does_not_hide_the_whole():
    wrapper = nn.Sequential()
    wrapper.model = nn.Identity()
    assert list(record(wrapper, WAVEFORM)) == ["model", "(model)"]


def test_the_first_changed_layer_is_named_from_a_stored_reference(model, tmp_path):
    save_file(record(model, WAVEFORM), tmp_path / "reference")
    reference = load_file(tmp_path / "reference")
    assert first_difference(record(zoo.runtime.pack(model), WAVEFORM), reference) is None

    model.encoder.layers[1].feed_forward.up.bias.data[3] += 0.25
    found = record(model, WAVEFORM)
    difference = first_difference(found, reference)
    assert (difference.layer, difference.gap) == ("encoder.layers.1.feed_forward.up", pytest.approx(0.25, abs=1e-4))
    with pytest.raises(AssertionError, match=r"feed_forward\.up is the first .* by up to 0\.25.* 3\]; 76 of"):
        assert_same(found, reference)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_module_with_other_parts_is_judged_by_its_output(model):
    reference, layer = record(model, WAVEFORM), model.encoder.layers[0]
    layer.feed_forward = nn.Sequential(*layer.feed_forward.children())
    assert_same(record(model, WAVEFORM), reference)
    del model.encoder.layers[1]
    assert first_difference(record(model, WAVEFORM), reference).layer == "encoder"


def test_each_call_is_kept_as_it_was():
    shared = nn.Linear(2, 2)
    found = record(nn.Sequential(shared, nn.ReLU(inplace=True), shared), x := torch.randn(50, 2))
    assert list(found) == ["0", "1", "0#2", "(model)"]
    assert torch.equal(found["0"], shared(x))


@pytest.mark.parametrize(
    ("found", "message"),
    [({"x": torch.tensor([torch.nan])}, "nan for 1"), ({"x": torch.ones(1, 1)}, "shape"), ({}, "did not run")],
)
def test_nothing_passes_for_want_of_a_number(found, message):
    with pytest.raises(AssertionError, match=message):
        assert_same(found, {"x": torch.ones(1)})


def test_a_wrong_call_does_not_pass(model):
    with pytest.raises(ValueError, match="no layer 'typo'"):
        record(model, WAVEFORM, layers=["typo"])
    with pytest.raises(ValueError, match="empty"):
        assert_same({}, {})


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("swap_attention {folder} {model}", "encoder.layers.1.attention.attend is the first layer to differ"),
        ("tap_layers {model}", "layer 2: changes its input by 0."),
        ("new_head {model}", "command weather"),
        ("add_converter {folder}", "All 2 layers agree"),
    ],
)
def test_the_examples(command, printed, tmp_path, monkeypatch, capsys):
    name, *words = (word.format(folder=tmp_path, model=ORACLE / "checkpoint") for word in command.split())
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", [name, *words])
    runpy.run_path(f"examples/{name}.py", run_name="__main__")
    assert printed in capsys.readouterr().out
