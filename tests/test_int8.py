"""The twins in 8 bits against the plain formula, and every architecture against its own float32."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import MT5, MU2SLAM, ORACLE, SAMPLE, SAMPLE_TEXT, TEXT_A, TEXT_B, WHISPER, A, B, assert_close, nemo_file
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import zoo
from zoo.checkpoint import int8 as cached
from zoo.layers import Conv1d
from zoo.runtime import int8, onednn
from zoo.runtime.int8 import Int8Twin, Int8Weight

pytestmark = pytest.mark.skipif(not onednn.available(), reason="needs oneDNN on an x86 CPU")

TOLERANCE = 0.05  # of the outputs' norm
MODELS = {
    "hubert": ORACLE / "checkpoint",
    "whisper": WHISPER / "checkpoint",
    "t5": MT5 / "checkpoint",
    "mu2slam": MU2SLAM,
    **{f"conformer-{kind}": nemo_file(kind) for kind in ("ctc", "slu", "langid")},
}


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def in_8_bits(layer):
    matrix, twin = layer.weight.detach().movedim(1, -1).flatten(1), nn.Sequential(copy.deepcopy(layer))
    int8.install(twin, {"0": Int8Weight.rounded(matrix, 0.5 + torch.rand(matrix.shape[1]))})
    return twin[0].eval()


def twins(model):
    return [module for module in model.modules() if isinstance(module, Int8Twin)]


@torch.no_grad()
def output(name, model, waveform, lengths=None):
    ids, first = torch.arange(5, 13).expand(len(waveform), -1), torch.zeros(1).long()
    if name == "t5":  # on ids that are no sentence, its attention is all near ties
        source, target = map(model.tokenizer.encode, (f"Annotate: {TEXT_B}", "Other Other Other time time alarm_set"))
        return model(torch.tensor([[*source, 1]]), torch.tensor([[0, *target]]))
    if name == "mu2slam":
        return model(waveform, first, ids, first, lengths)[..., : model.config.text_ids]
    found = model(waveform, ids, lengths) if name in ("whisper", "conformer-slu") else model(waveform, lengths)
    return found[0] if isinstance(found, tuple) else found


@pytest.mark.parametrize("bits", sorted({7, int8.weight_bits()}))
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(40, 24), (2, 9, 40)),
        (nn.Linear(40, 24, bias=False), (1, 40)),
        (Conv1d(16, 24, 3, 2), (2, 20, 16)),
        (nn.Conv2d(8, 12, 3, stride=2, padding=1), (2, 8, 11, 6)),
    ],
)
@torch.no_grad()
def test_each_twin_and_the_weight_that_it_gives_back(layer, shape, bits, monkeypatch):
    monkeypatch.setattr(int8, "weight_bits", lambda: bits)
    twin, x = in_8_bits(layer), torch.randn(shape)
    assert 0 < error(twin(x), layer(x)) < 0.02
    assert 0 < error(twin.weight, layer.weight) < 0.02 and twin.packed is None
    assert error(twin(x), layer(x)) < 0.02


@given(st.integers(0, 40), st.sampled_from([1e-20, 1.0, 1e20]), st.sampled_from([-50.0, 0.0, 50.0]))
@torch.no_grad()
def test_a_row_is_rounded_on_its_own_at_any_scale(rows, scale, offset):
    layer, x = nn.Linear(64, 16, bias=False), torch.randn(rows + 1, 64)
    twin, x[0] = in_8_bits(layer), scale * (x[0] + offset)
    assert torch.equal(twin(x)[1:], twin(x[1:]))
    assert error(twin(x[0]) / scale, layer(x[0]) / scale) < TOLERANCE


@torch.no_grad()
def test_zeros_stay_exact_and_nan_is_not_hidden():
    twin = in_8_bits(layer := nn.Linear(8, 4))
    zero, broken = twin(torch.tensor([[0.0] * 8, [torch.nan] + [1.0] * 7]))
    assert torch.equal(zero, layer.bias) and broken.isnan().all()


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_is_near_its_float32_alone_and_in_a_batch(name):
    plain, fast = zoo.load(MODELS[name]), zoo.runtime.pack(zoo.load(MODELS[name], precision="int8"))
    waveform = zoo.audio.read(B)[None, :16_000]
    alone = output(name, fast, waveform)
    assert 0 < error(alone, output(name, plain, waveform)) < TOLERANCE
    batch = torch.cat([nn.functional.pad(waveform, (0, 4000)), torch.randn(1, 20_000)])
    together = output(name, fast, batch, torch.tensor([16_000, 20_000]))[:1, : alone.shape[1]]
    assert error(together, alone) < TOLERANCE / 2  # float32's own rounding can tip a value to the next step
    assert twins(fast) and all(twin.packed is not None for twin in twins(fast))


@pytest.mark.parametrize("name", ["hubert", "whisper", "mu2slam"])
def test_threads_share_a_model_that_stays_in_8_bits(name):
    asr = zoo.ASR.load(MODELS[name], precision="int8")
    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(lambda clip: asr(clip, language="fr").text, [A, B] * 5)) == [TEXT_A, TEXT_B] * 5
    assert all(twin.packed is not None for twin in twins(asr.model))


def test_the_command(zoo):
    assert zoo("transcribe", "a.wav", "--model", str(MODELS["hubert"]), "--precision", "int8").out == f"{TEXT_A}\n"


def test_rounding_is_cached_until_the_source_changes_or_the_entry_is_damaged(model, tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "cache"))
    calls, original, waveform = [], cached.rounded, torch.randn(1, 8000)
    monkeypatch.setattr(cached, "rounded", lambda model: calls.append(1) or original(model))

    def loaded():
        return output("hubert", zoo.load(tmp_path / "model", precision="int8"), waveform)

    zoo.save(model, tmp_path / "model")
    state, first = torch.get_rng_state(), loaded()
    assert torch.equal(loaded(), first) and len(calls) == 1 and torch.equal(torch.get_rng_state(), state)
    next((tmp_path / "cache").rglob("model.safetensors")).write_bytes(b"")
    assert torch.equal(loaded(), first) and len(calls) == 2
    model.encoder.layers[0].feed_forward.up.weight.data.zero_()
    zoo.save(model, tmp_path / "model")
    assert error(loaded(), output("hubert", model, waveform)) < TOLERANCE < error(loaded(), first)


def test_a_changed_weight_takes_effect_and_is_saved(tmp_path):
    fast, waveform = zoo.runtime.pack(zoo.load(MODELS["hubert"], precision="int8")), zoo.audio.read(A)[None]
    before = output("hubert", fast, waveform)
    fast.encoder.layers[0].attention.value.weight.data.neg_()
    after = output("hubert", fast, waveform)
    zoo.save(fast, tmp_path)
    assert error(output("hubert", zoo.load(tmp_path), waveform), after) < TOLERANCE < error(before, after)


@torch.no_grad()
def test_an_output_layer_follows_the_embedding_that_it_shares(monkeypatch):
    monkeypatch.setattr(zoo.runtime.rounding, "LARGE_OUTPUT", 1)
    model = zoo.runtime.place(zoo.load(MODELS["whisper"]), "cpu", "int8")
    x = torch.randn(3, model.config.dim)
    assert model.output.current() is not None
    model.decoder.embedding.weight.mul_(2)
    assert_close(model.output(x), x @ model.decoder.embedding.weight.T)


def test_loading_in_inference_mode(monkeypatch, tmp_path):
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path))
    monkeypatch.setattr(zoo.runtime.rounding, "LARGE_OUTPUT", 1)
    with torch.inference_mode():
        assert zoo.ASR.load(MODELS["whisper"], precision="int8")(A).text == TEXT_A


def test_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr(onednn, "available", lambda: False)
    with pytest.raises(zoo.OptionError, match="int8 needs an x86 CPU"):
        zoo.load(MODELS["hubert"], precision="int8")


def test_real_weights(real_ctc):
    assert zoo.ASR.load("wav2vec2-base-960h", precision="int8")(SAMPLE).text == real_ctc(SAMPLE).text == SAMPLE_TEXT
