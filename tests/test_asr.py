import json
from threading import get_ident

import numpy as np
import pytest
import torch
from conftest import ORACLE, TEXT_A, TEXT_B, A, B, assert_close
from hypothesis import given
from hypothesis import strategies as st

import zoo
from zoo.audio.windows import join
from zoo.decoding import ctc
from zoo.tasks import batching

VOCABULARY = zoo.Vocabulary(("-", "|", "a", "b"))


def scores(classes, size=4):
    return 20.0 * torch.nn.functional.one_hot(torch.tensor(classes, dtype=torch.long), size)


def test_decoding_drops_what_is_not_spoken(model):
    for case in json.loads((ORACLE / "expected.json").read_bytes())["decode_cases"]:
        expected = " ".join(case["tokenizer_text"].replace("[CTC]", "").split())
        assert ctc.greedy(scores(case["ids"], 38), model.vocabulary, 0.02).text == expected


def test_word_times_and_confidences():
    logits = scores([0, 2, 2, 0, 2, 1, 1, 0, 3, 0])
    logits[4] = torch.tensor([0.2, 0.1, 0.6, 0.1]).log()
    assert ctc.greedy(logits, VOCABULARY, 0.02).words == (zoo.Word("aa", 0.02, 0.1, 0.6), zoo.Word("b", 0.16, 0.18, 1))


@given(classes=st.lists(st.integers(0, 3), max_size=40), size=st.integers(1, 9))
def test_chunked_decoding_equals_whole(classes, size):
    assert ctc.greedy(scores(classes).split(size), VOCABULARY, 0.02) == ctc.greedy(scores(classes), VOCABULARY, 0.02)


@pytest.mark.parametrize("shift", [-2, -1, 1, 2])
@pytest.mark.parametrize("place", range(22, 38))
def test_a_letter_that_moves_between_windows_is_kept_once(place, shift):
    earlier, later = [0] * 40, [0] * 40
    earlier[place] = later[place - 20 + shift] = 2
    assert ctc.greedy(join([(0, scores(earlier)), (20, scores(later))], ctc.seam), VOCABULARY, 0.02).text == "a"


@given(order=st.lists(st.sampled_from([A, B]), max_size=7), batch_size=st.none() | st.integers(1, 8))
def test_any_order_and_batch_size(any_asr, order, batch_size):
    assert [r.text for r in any_asr(order, batch_size=batch_size)] == [{A: TEXT_A, B: TEXT_B}[clip] for clip in order]


def test_batches_are_sorted_and_within_the_budget(asr):
    batches = []
    asr.model.register_forward_pre_hook(lambda _, inputs: batches.append((inputs[1] // 16_000).tolist()))
    clips = [torch.randn(16_000 * seconds) for seconds in (1, 40, 12, 2, 11, 10, 1)]
    asr(clips, sample_rate=16_000, batch_size=3)
    assert batches == [[40], [12], [11], [10], [2], [1, 1]]  # a CPU gets no padding
    asr.min_fill, batches[:] = 0, []
    asr(clips, sample_rate=16_000, batch_size=3)
    assert batches == [[40], [12, 11], [10, 2, 1], [1]]


def test_a_list_of_files_is_read_beside_the_model_and_a_generator_is_not(any_asr, monkeypatch):
    monkeypatch.setattr(batching, "POOL_SECONDS", 3)
    readers, decode = set(), zoo.audio.reading._decode
    monkeypatch.setattr(zoo.audio.reading, "_decode", lambda *given: readers.add(get_ident()) or decode(*given))
    clips, texts = [A, B, "gone.wav"] * 3, [TEXT_A, TEXT_B, None] * 3
    for inputs, threads in ((iter(clips), 1), (clips, 2)):
        assert [getattr(found, "text", None) for found in any_asr.each(inputs)] == texts
        assert len(readers) == threads


def test_inputs_are_read_only_a_pool_ahead(any_asr, monkeypatch):
    monkeypatch.setattr(batching, "POOL_SECONDS", 3)
    inputs = iter([B] * 100)
    assert next(any_asr.each(inputs)).text == TEXT_B
    assert len(list(inputs)) == 97


@pytest.mark.parametrize(
    "samples",
    [np.zeros(0), np.ones(1), np.sin(np.arange(399)), np.zeros(16_000), np.full(16_000, 0.3), np.zeros(16_000 * 100),
     np.random.default_rng(0).integers(-1, 2, 16_000, np.int16)],
    ids=len,
)  # fmt: skip
def test_silence_and_scraps_give_no_text(any_asr, samples):
    assert any_asr(samples, sample_rate=16_000) == zoo.Transcript("", ())
    assert [r.text for r in any_asr([samples, B], sample_rate=16_000, batch_size=2)] == ["", TEXT_B]


def test_the_others_finish_when_one_input_is_bad(any_asr, monkeypatch):
    monkeypatch.setattr(batching, "POOL_SECONDS", 30)
    late_nan = torch.cat([torch.randn(16_000 * 100), torch.tensor([torch.nan])])
    with pytest.raises(zoo.AudioError, match=r"missing\.wav") as caught:
        any_asr([A, "missing.wav", late_nan, B], sample_rate=16_000)
    assert [getattr(result, "text", None) for result in caught.value.results] == [TEXT_A, None, None, TEXT_B]


def test_progress_adds_up_to_the_audio(any_asr):
    seconds = []
    list(any_asr.each([torch.randn(16_000 * 100), torch.randn(8000)], sample_rate=16_000, progress=seconds.append))
    assert sum(seconds) == pytest.approx(100.5)


def test_features_are_the_models_layers(model):
    states, _ = model.encoder.hidden_states(zoo.audio.read(B)[None])
    found = zoo.Features.load(ORACLE / "checkpoint", layers=[2, 0], device="cpu")([A, B], batch_size=2)[1]
    assert_close(found, {"layer_0": states[0][0], "layer_2": states[2][0]})
    assert_close(zoo.Features(model)(B), {"output": states[2][0]})


@pytest.mark.parametrize("samples", [0, 640_001, 1_000_079, 1_000_080])
def test_features_of_long_audio_have_every_frame(model, samples):
    found = zoo.Features(model)(torch.randn(samples), sample_rate=16_000)
    assert found["output"].shape == (max((samples - 400) // 320 + 1, 0), 32)
