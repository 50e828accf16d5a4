import copy
import io
from dataclasses import replace

import pytest
import torch
from conftest import ORACLE, REFERENCES, assert_close
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import zoo
from zoo.layers import attention_weights, length_mask, random_spans
from zoo.models.heads import CTC
from zoo.models.hubert import BASE, LARGE, Hubert

LAYERS = REFERENCES / "hubert_layers"
CHECKPOINTS = [ORACLE, LAYERS / "pre_norm", LAYERS / "bare"]
TINY = replace(BASE, conv_channels=(16,) * 7, dim=32, depth=3, heads=4, inner_dim=64, position_kernel=16)
CALM = replace(TINY, dropout=0, attention_dropout=0, activation_dropout=0, layer_drop=0, time_mask_share=0)


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("packed", [False, True])
@given(
    sizes=st.lists(st.integers(0, 1000) | st.integers(0, 30_000), min_size=1, max_size=5),
    extra=st.integers(0, 700),
    filler=st.sampled_from([0.0, 7.0, float("nan")]),
)
def test_batched_equals_alone(folder, packed, sizes, extra, filler):
    model = zoo.load(folder / "checkpoint")
    model = zoo.runtime.pack(model) if packed else model
    clips = [0.1 * torch.randn(size) + 0.02 for size in sizes]
    batch = torch.nn.functional.pad(pad_sequence(clips, True, filler), (0, extra), value=filler)
    with torch.no_grad():
        outputs, lengths = model(batch, torch.tensor(sizes))
        assert outputs.isfinite().all()
        for clip, output, length in zip(clips, outputs, lengths, strict=True):
            assert length == max((len(clip) - 400) // 320 + 1, 0)
            assert_close(output[:length], model(clip[None])[0][0, :length])


def test_padding_changes_no_gradient():
    model, clip = Hubert(CALM).train(), torch.randn(1, 5000)

    def gradients(waveform):
        model.zero_grad()
        model(waveform, torch.tensor([5000]))[0][:, :15, :5].mean().backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    assert_close(gradients(torch.cat([clip, torch.randn(1, 3000)], 1)), gradients(clip), 1e-5)


def test_presets_have_the_papers_sizes():
    with torch.device("meta"):  # the counts are those of transformers' HubertModel
        assert sum(p.numel() for p in Hubert(BASE).parameters()) == 94_371_712
        assert sum(p.numel() for p in Hubert(LARGE).parameters()) == 315_438_720


@pytest.mark.parametrize("pre_norm", [False, True])
def test_early_exit_gives_the_same_layers_and_runs_no_more(pre_norm):
    model, waveform = Hubert(replace(TINY, pre_norm=pre_norm)).eval(), torch.randn(2, 4000)
    every, _ = model.hidden_states(waveform)
    model.layers[2].register_forward_pre_hook(lambda *_: pytest.fail("a higher layer ran"))
    assert_close(model.hidden_states(waveform, layers=[2, 0])[0], {0: every[0], 2: every[2]}, 0)


@pytest.mark.parametrize("layers", [[], [-1], [1, 4]])
def test_unknown_layers_are_refused(layers):
    with pytest.raises(ValueError, match="layers 0 to 3"):
        Hubert(TINY).hidden_states(torch.zeros(1, 400), layers=layers)


def test_dropped_layers_keep_their_numbers():
    states, _ = Hubert(replace(CALM, layer_drop=1)).train().hidden_states(torch.randn(1, 4000))
    assert_close(states, dict.fromkeys(range(4), states[0]), 0)


@pytest.mark.parametrize(
    "option",
    [
        "dropout",
        "projection_dropout",
        "attention_dropout",
        "activation_dropout",
        "time_mask_share",
        "channel_mask_share",
    ],
)
def test_each_regulariser_acts_in_training_only(option):
    calm, noisy, waveform = Hubert(CALM).train(), Hubert(replace(CALM, **{option: 0.5})), torch.randn(2, 16_000)
    noisy.load_state_dict(calm.state_dict())
    assert_close(noisy.eval()(waveform), calm(waveform), 1e-6)
    assert (noisy.train()(waveform)[0] - calm(waveform)[0]).abs().max() > 1e-3


@given(lengths=st.lists(st.integers(0, 60), min_size=1, max_size=4), span=st.integers(1, 12))
def test_spans_are_whole_and_inside_the_utterance(lengths, span):
    lengths = torch.tensor(lengths)
    hidden = random_spans(lengths, 60, 0.3, span, 1)
    assert not (hidden & ~length_mask(lengths, 60)).any()
    for row, length in zip(hidden, lengths, strict=True):
        values, runs = row.unique_consecutive(return_counts=True)
        assert (runs[values] >= span).all()
        assert row.any() == (length >= span)


def test_spans_cover_their_share():
    hidden = random_spans(torch.full((2000,), 100), 100, 0.05, 10, 0)
    assert hidden.float().mean() == pytest.approx(0.05, abs=0.004)


def test_a_new_model_learns():
    model = CTC(Hubert(TINY), zoo.Vocabulary(("-", "|", "a", "b"))).train()
    waveform, targets = torch.randn(2, 8000), torch.tensor([[2, 1, 3], [3, 2, 3]])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)  # or the result hangs on rounding
    for _ in range(600):
        logits, lengths = model(waveform)
        loss = torch.nn.functional.ctc_loss(
            logits.log_softmax(-1).transpose(0, 1), targets, lengths, torch.tensor([3, 3])
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    assert [result.text for result in zoo.ASR(model)(list(waveform), sample_rate=16_000)] == ["a b", "bab"]


def test_every_module_can_be_hooked(model):
    calls = []
    names = [name for name, module in model.named_modules() if not isinstance(module, torch.nn.ModuleList)]
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    model(torch.randn(1, 48_000))
    assert set(calls) == set(names)
    assert calls.count("encoder.extractor.blocks.1.conv") == 1


def test_attention_weights_are_the_ones_used(model):
    seen, attend = {}, model.encoder.layers[1].attention.attend
    attend.register_forward_hook(lambda _, inputs, output: seen.update(value=inputs[2], context=output))
    with attention_weights(model) as weights:
        model(torch.randn(2, 8000), torch.tensor([8000, 4000]))
    assert list(weights) == ["encoder.layers.0.attention", "encoder.layers.1.attention"]
    assert_close(weights["encoder.layers.1.attention"] @ seen["value"], seen["context"])
    assert not weights["encoder.layers.1.attention"][1, :, :, 12:].any()
    assert not attend._forward_pre_hooks


def test_a_model_can_be_copied_and_pickled(model):
    waveform, file = torch.randn(1, 4000), io.BytesIO()
    torch.save(copy.deepcopy(model), file)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(waveform), model(waveform), 1e-6)


def test_forward_stays_on_the_models_device():
    with torch.device("meta"):
        model = Hubert(replace(TINY, channel_mask_share=0.1)).train()
    assert model(torch.zeros(2, 8000, device="meta"), torch.tensor([8000, 500]))[0].shape == (2, 24, 32)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_gives_the_cpus_transcripts(asr):
    clips = [ORACLE / "a.wav", ORACLE / "b.wav"]
    assert [r.text for r in zoo.ASR.load(ORACLE / "checkpoint", device="cuda")(clips)] == [r.text for r in asr(clips)]


@pytest.mark.parametrize("waveform", [torch.zeros(400), torch.zeros(1, 1, 400), torch.zeros(1, 400, dtype=torch.int16)])
def test_wrong_input_is_named(model, waveform):
    with pytest.raises(ValueError, match=r"\[batch, samples\]"):
        model(waveform)
