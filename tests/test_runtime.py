"""Each twin against the plain formula."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import MT5, MU2SLAM, ORACLE, TEXT_B, WHISPER, A, B, assert_close, nemo_file
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import zoo
from zoo.layers import Conv1d, DotProduct, FeedForward, UtteranceNorm, WeightNormConv1d, length_mask
from zoo.runtime import Packed, onednn, pack, unpack

needs_onednn = pytest.mark.skipif(not onednn.available(), reason="needs oneDNN on an x86 CPU")


@torch.no_grad()
def assert_twin_agrees(layer, *inputs):
    twin = pack(copy.deepcopy(layer))
    assert type(twin) is not type(layer)
    assert_close(twin(*inputs), layer.eval()(*inputs), 1e-5)


@needs_onednn
@given(
    batch=st.integers(1, 3),
    extra=st.integers(0, 40),
    shape=st.sampled_from([(3, 2), (2, 2), (5, 3)]),
    bias=st.booleans(),
)
def test_strided_convolutions(batch, extra, shape, bias):
    assert_twin_agrees(Conv1d(6, 9, *shape, bias=bias), torch.randn(batch, shape[0] + extra, 6))


@needs_onednn
@given(batch=st.integers(1, 3), frames=st.integers(1, 300), kernel=st.sampled_from([1, 7, 16, 128]))
def test_wide_convolution(batch, frames, kernel):
    assert_twin_agrees(WeightNormConv1d(12, kernel, padding=kernel // 2, groups=3), torch.randn(batch, frames, 12))


@needs_onednn
@pytest.mark.parametrize("frames", [1, 40, 400])
@pytest.mark.parametrize("wide", [False, True])
def test_attention(frames, wide, monkeypatch):
    monkeypatch.setattr(onednn, "WIDE", wide)
    assert_twin_agrees(FeedForward(8, 16, 0.5), torch.randn(2, frames, 8))
    mask = length_mask(torch.tensor([frames, frames // 2 + 1]), frames)[:, None, None]
    assert_twin_agrees(DotProduct(0.5), *torch.randn(3, 2, 4, frames, 8), mask)
    assert_twin_agrees(DotProduct(0.5), *torch.randn(3, 2, 4, frames, 8), torch.ones(frames, frames).tril().bool())


@given(samples=st.integers(400, 100_000), offset=st.sampled_from([0.0, 0.5]))
def test_tiles_equal_the_whole(model, samples, offset):
    x = 0.1 * torch.randn(1, samples, 1) + offset
    with torch.no_grad():
        tiled = pack(copy.deepcopy(model.encoder.extractor))
        assert_close(tiled(x, torch.tensor([samples])), model.encoder.extractor(x, torch.tensor([samples])))


@torch.no_grad()
def test_hooks_in_a_packed_model_see_what_they_would_in_a_plain_one(model):
    waveform = torch.randn(1, 48_000)

    def seen(model, name):
        outputs = []
        with model.get_submodule(name).register_forward_hook(lambda _, __, output: outputs.append(output)):
            model(waveform)
        return outputs

    packed = pack(copy.deepcopy(model))
    for name, _ in model.named_modules():
        assert_close(seen(packed, name), seen(model, name))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU("tanh")])
@torch.no_grad()
def test_replaced_layers_take_effect_when_packed(model, activation):
    packed, waveform = pack(copy.deepcopy(model)), torch.randn(1, 48_000)
    for each in (model, packed):
        each.encoder.extractor.blocks[0].activation = each.encoder.layers[0].feed_forward.activation = activation
    assert_close(packed(waveform), model(waveform))


def zero_by_state_dict(model):
    model.load_state_dict({"output.weight": torch.zeros(38, 32)}, strict=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.output.weight.data.zero_(),
        lambda model: model.encoder.position.conv.gain.data.zero_(),
        lambda model: model.encoder.extractor.blocks[1].conv.weight.data.mul_(2),
        lambda model: [p.data.mul_(0.9) for p in model.parameters()],
        lambda model: model.state_dict()["output.weight"].zero_(),
        lambda model: setattr(model.output, "weight", nn.Parameter(torch.zeros(38, 32))),
        lambda model: prune.l1_unstructured(model.output, "weight", 0.5),
        lambda model: setattr(model.interface[1], "weight", model.interface[0].weight),
        lambda model: setattr(model.encoder.extractor.blocks[0], "layer_norm", nn.LayerNorm(16)),
        lambda model: setattr(model.encoder.extractor.blocks[1], "group_norm", UtteranceNorm(16)),
        lambda model: model.encoder.extractor.blocks.pop(6),
        lambda model: model.double(),
        zero_by_state_dict,
    ],
)
@torch.no_grad()
def test_any_change_to_a_packed_model_takes_effect(model, change):
    packed, waveform = pack(copy.deepcopy(model)), torch.randn(1, 48_000)
    change(model), change(packed)
    assert_close(packed(waveform), model(waveform), 2e-4)
    assert_close(pack(packed)(waveform), model(waveform), 2e-4)


@needs_onednn
def test_transcribing_leaves_a_model_packed(asr):
    asr([A, B])
    assert all(module.packed is not None for module in asr.model.modules() if isinstance(module, Packed))


def test_packing_between_training_steps(model):
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.output.weight.clone()
    with torch.inference_mode():
        pack(model)(torch.randn(1, 4000))
        model.state_dict()
    model.train()(torch.randn(1, 4000))[0].mean().backward()
    optimizer.step()
    assert (model.output.weight != before).any()


def test_asr_runs_a_users_model_as_it_is_now(model):
    asr = zoo.ASR(model.train())
    assert asr(B).text == TEXT_B
    assert all(module.training for module in model.modules())
    model.output.weight.data.zero_()
    assert asr(B).text != TEXT_B


@pytest.mark.parametrize("undo", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_exact_model_comes_back(model, undo):
    model.encoder.extractor.requires_grad_(False)
    restored = unpack(undo(pack(pack(copy.deepcopy(model)))))
    assert repr(restored) == repr(model)
    assert_close(list(restored.parameters()), list(model.parameters()), 0)
    assert [p.requires_grad for p in restored.parameters()] == [p.requires_grad for p in model.parameters()]


def test_gradients_flow_through_a_packed_model(model):
    waveform = torch.randn(1, 4000, requires_grad=True)
    plain, packed = (torch.autograd.grad(m(waveform)[0].mean(), waveform) for m in (model, pack(copy.deepcopy(model))))
    assert_close(packed, plain, 1e-6)


def test_without_onednn(monkeypatch, asr):
    expected = asr(B).text
    monkeypatch.setattr(onednn, "available", lambda: False)
    assert zoo.ASR.load(ORACLE / "checkpoint", device="cpu")(B).text == expected


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision(precision):
    asr = zoo.ASR.load(ORACLE / "checkpoint", device="cpu", precision=precision)
    assert asr.model.output.bias.dtype == getattr(torch, precision)
    assert asr(B).text == TEXT_B


@pytest.mark.parametrize("option", [{"precision": "float8"}, {"device": "toaster"}, {"device": "cuda:99"}])
def test_unavailable_options_are_named(option):
    with pytest.raises(zoo.ZooError, match=f"{next(iter(option.values()))}' is not available"):
        zoo.load(ORACLE / "checkpoint", **option)


def test_threads_share_a_model(asr):
    with ThreadPoolExecutor(5) as threads:
        assert [r.text for r in threads.map(asr, [A, B] * 10)] == [asr(A).text, asr(B).text] * 10


@pytest.mark.parametrize("name", ["hubert", "conformer", "slu", "whisper", "t5", "mu2slam"])
@torch.no_grad()
def test_models_compile_with_no_graph_breaks(name):
    waveform, lengths, ids = torch.randn(2, 8000), torch.tensor([8000, 5000]), torch.randint(5, 20, (2, 4))
    source, inputs = {
        "hubert": (ORACLE / "checkpoint", (waveform, lengths)),
        "conformer": (nemo_file("langid"), (waveform, lengths)),
        "slu": (nemo_file("slu"), (waveform, ids, lengths)),
        "whisper": (WHISPER / "checkpoint", (waveform, ids, lengths)),
        "t5": (MT5 / "checkpoint", (ids, ids, torch.tensor([4, 2]))),
        "mu2slam": (MU2SLAM, (waveform, torch.arange(2), ids, torch.arange(2), lengths)),
    }[name]
    model = zoo.load(source)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(*inputs), model(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("groups", "kernel"), [(4, 16), (16, 128), (32, 31)])
def test_narrow_groups_in_half_precision_are_rounded_only_once(dtype, groups, kernel):
    conv = zoo.layers.Conv1d(32, 32, kernel, padding=kernel // 2, groups=groups).to(dtype)
    x = torch.randn(2, 50, 32, dtype=dtype)
    found, wanted = conv(x), conv.float()(x.float()).to(dtype)
    with torch.autocast("cpu", dtype):
        assert torch.equal(found, wanted) and torch.equal(conv(x), wanted)
