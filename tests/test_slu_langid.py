import ast
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TAGGING, WHISPER, json_lines, nemo_clip, nemo_file, write_lines
from hypothesis import given
from hypothesis import strategies as st

import zoo as library
from zoo import semantics
from zoo.decoding.entities import EntityGrammar
from zoo.models.heads import Seq2Seq

RATE = 16_000
CLIP_A, CLIP_B = nemo_clip("slu", "a"), nemo_clip("slu", "b")
SLU_MODEL, LANGID_MODEL = f"--model={nemo_file('slu')}", f"--model={nemo_file('langid')}"
with_and_without_labels = pytest.mark.parametrize("tagging", [TAGGING, library.Tagging()], ids=["labels", "open"])


@pytest.fixture
def slu():
    return library.SLU.load(nemo_file("slu"), device="cpu")


@pytest.fixture
def langid():
    return library.LangID.load(nemo_file("langid"), device="cpu")


def check_valid(raw, tagging):
    """Against Python's own reading of the string."""
    content = ast.literal_eval(raw.replace("|", ","))
    slots = [(entity["type"], entity["filler"]) for entity in content["entities"]]
    assert semantics.parse(raw) == (content["scenario"], content["action"], slots)
    assert content["scenario"] and content["action"] and all(kind and value.strip() for kind, value in slots)
    if tagging.intents:
        assert f"{content['scenario']}_{content['action']}" in tagging.intents
        assert {kind for kind, _ in slots} <= set(tagging.slots)


class TestParsing:
    @given(
        slots=st.lists(st.tuples(st.text("ab_"), st.text("aé\t\xa0\u200c '\",\\{}[]:"))),
        separator=st.sampled_from(",|"),
    )
    def test_reads_what_python_writes(self, slots, separator):
        assert semantics.parse(semantics.flatten("a", "b_c", slots).replace(",", separator)) == ("a", "b_c", slots)

    @pytest.mark.parametrize("text", ["", "[1]", "{'scenario': 'a", "__import__('os').getpid()", "[" * 100_000])
    def test_what_does_not_parse_is_none_as_in_nemo(self, text):
        assert semantics.parse(text) == ("none", "none", [])

    def test_a_missing_field_is_none(self):
        assert semantics.parse("{'scenario': 'a', 'action': 3, 'entities': [{'type': 'b'}]}") == (
            "a",
            "none",
            [("b", "none")],
        )


class TestGrammar:
    @with_and_without_labels
    @given(seed=st.integers(0, 9999), spare=st.integers(0, 120), name=st.sampled_from(["slu", "slu_v2"]))
    def test_every_walk_parses_within_the_limit(self, tagging, seed, spare, name):
        tokenizer, random = library.load(nemo_file(name)).tokenizer, np.random.default_rng(seed)
        grammar = EntityGrammar(tagging, tokenizer, 2)
        place, ids = grammar.start(grammar.shortest + spare), []
        while not ids or ids[-1] != 2:
            assert place.guess() is None or place.guess() in place.allowed()
            ids.append(int(random.choice(place.allowed())))
            place = place.after(ids[-1])
        assert len(ids) <= grammar.shortest + spare
        check_valid(tokenizer.processor.decode(ids), tagging)

    @given(seed=st.integers(0, 9999), spare=st.integers(0, 120))
    def test_every_walk_has_words_first_if_it_should(self, seed, spare):
        whisper, random = library.load(WHISPER / "checkpoint"), np.random.default_rng(seed)
        grammar = EntityGrammar(replace(TAGGING, transcribes=True), whisper.tokenizer, end := whisper.config.end_id)
        place, ids = grammar.start(grammar.shortest + spare), []
        while not ids or ids[-1] != end:
            assert place.guess() is None or place.guess() in place.allowed()
            ids.append(int(random.choice(place.allowed())))
            place = place.after(ids[-1])
        words, brace, rest = whisper.tokenizer.decode(ids).partition("{")
        assert words.strip(" ") and len(ids) <= grammar.shortest + spare
        check_valid(brace + rest, TAGGING)

    @with_and_without_labels
    @pytest.mark.parametrize(("seed", "beam", "max_tokens"), [(0, 1, None), (1, 1, 50), (2, 4, 70), (3, 32, 100)])
    def test_a_random_decoder_always_parses(self, slu, tagging, seed, beam, max_tokens):
        torch.manual_seed(seed)
        model = Seq2Seq(slu.model.encoder, slu.model.config, slu.model.tokenizer)
        model.tagging = tagging
        for result in library.SLU(model)([CLIP_A, CLIP_B], beam=beam, max_tokens=max_tokens):
            check_valid(result.raw, tagging)

    def test_apostrophes_are_allowed(self, slu):
        ids = slu.model.tokenizer.encode(semantics.flatten("a", "b", [("c", "five o'clock"), ("d", "a, b")]))
        place = EntityGrammar(library.Tagging(), slu.model.tokenizer, 2).start(500)
        for token in ids:
            assert token in place.allowed()
            place = place.after(token)
        assert place.allowed().tolist() == [2]

    def test_the_formats_own_tokens_need_no_pass(self, slu):
        passes = []
        slu.model.decoder.register_forward_hook(lambda *_: passes.append(1))
        assert len(slu.model.tokenizer.encode(slu(CLIP_A).raw)) > 2.5 * len(passes)


class TestSLU:
    def test_intent_and_slots(self, slu):
        first, second = slu([CLIP_A, CLIP_B], batch_size=2)
        assert (first.intent, first.scenario, first.action, first.truncated) == ("alarm_set", "alarm", "set", False)
        assert second.slots == (library.Slot("time", "six"), library.Slot("date", "today"))
        assert slu([CLIP_A, CLIP_B], batch_size=2, beam=8) == slu([CLIP_A, CLIP_B], batch_size=1, beam=8)

    def test_a_label_set_takes_effect(self, slu):
        slu.model.tagging = replace(TAGGING, intents=["weather_query"])
        assert slu(CLIP_A).intent == "weather_query"

    def test_the_length_limit_is_never_silent(self, slu, caplog):
        closed, cut = slu(CLIP_B, max_tokens=70), slu(CLIP_B, max_tokens=70, unconstrained=True)
        assert closed.truncated and closed.intent == "alarm_set" and cut.truncated and cut.intent == "none_none"
        assert caplog.text.count("b.wav: the output reached the length limit") == 2
        for max_tokens, message in ((5, "shortest valid output"), (513, "positions for 512")):
            with pytest.raises(library.OptionError, match=message):
                slu(CLIP_A, max_tokens=max_tokens)

    @pytest.mark.parametrize("beam", [1, 4])
    def test_truncated_says_whether_the_limit_changed_the_output(self, slu, beam):
        whole = slu(CLIP_A, beam=beam)
        for max_tokens in (55, 62, 63, 64, 80):
            found = slu(CLIP_A, beam=beam, max_tokens=max_tokens)
            assert found.truncated == (found.raw != whole.raw) == (max_tokens < 63)

    def test_a_long_recording_is_refused_and_the_others_finish(self, slu):
        error, result = slu.each([torch.randn(61 * RATE), CLIP_A], sample_rate=RATE)
        assert "longer than this task's limit of 60 s" in str(error) and result.intent == "alarm_set"


def test_silence_and_clips_under_a_fifth_of_a_second_have_no_answer(slu, langid):
    clips = [torch.zeros(RATE), torch.full((RATE,), 0.3), torch.randn(3199), torch.zeros(0), 1e-3 * torch.randn(3200)]
    *nothing, something = slu(clips, sample_rate=RATE, batch_size=5)
    assert nothing == [library.Semantics()] * 4 and something.intent
    *nothing, something = langid(clips, sample_rate=RATE, batch_size=5)
    assert nothing == [library.Identification()] * 4 and something.language


def test_nan_is_an_error(slu, langid):
    for task in (slu, langid):
        task.model.output.bias.data.fill_(torch.nan)
        with pytest.raises(library.AudioError, match="gives NaN"):
            task(CLIP_A)


class TestLangID:
    @torch.no_grad()
    def test_probabilities_and_embedding_are_the_models(self, langid):
        result, waveform = langid(CLIP_A), library.audio.read(CLIP_A)[None]
        expected = dict(zip(langid.languages, langid.model(waveform)[0].softmax(0).tolist(), strict=True))
        assert result.probabilities == pytest.approx(expected)
        assert list(result.probabilities) == sorted(expected, key=expected.get, reverse=True)
        torch.testing.assert_close(result.embedding, langid.model.embed(waveform)[0])

    def test_candidates(self, langid):
        every, two = langid(CLIP_A).probabilities, langid(CLIP_A, languages=["pl", "FR", "fr"]).probabilities
        assert two == pytest.approx({code: every[code] / (every["fr"] + every["pl"]) for code in ("fr", "pl")})
        for languages, message in (
            (["en", "xx"], "does not know 'xx'; its languages are de, en"),
            ([], "no candidates"),
        ):
            with pytest.raises(library.OptionError, match=message):
                langid(CLIP_A, languages=languages)

    def test_a_long_recording_runs_in_windows_and_its_silence_does_not_count(self, langid):
        sizes, speech = [], library.audio.read(CLIP_A).repeat(80)
        langid.model.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
        short, long = langid([speech, torch.cat([speech, torch.zeros(600 * RATE)])], sample_rate=RATE)
        assert max(sizes) <= 30 * RATE
        assert long.probabilities == pytest.approx(short.probabilities, abs=0.01)


class TestCommands:
    def test_understand(self, zoo):
        assert zoo("understand", CLIP_B, SLU_MODEL).out == "alarm_set\t[time : six] [date : today]\n"
        (row,) = json_lines(zoo("understand", CLIP_B, SLU_MODEL, "--beam=4", "--unconstrained", "--format=jsonl").out)
        assert (row["intent"], row["slots"]) == ("alarm_set", [{"type": "time", "value": "six"}])
        assert "is a speech model with a classifier" in zoo("understand", CLIP_B, LANGID_MODEL, status=1).err

    def test_evaluate_slu_on_nemos_manifest(self, zoo):
        rows = [
            {"audio_filepath": c, "text": semantics.flatten("alarm", "set", [("time", "five")])}
            for c in (CLIP_A, CLIP_B)
        ]
        write_lines("m.json", *rows)
        scores = zoo("evaluate", "slu", "m.json", SLU_MODEL).out
        assert scores.startswith("Intent accuracy 100.00%  slot F1 40.00%  exact match 50.00%")
        zoo("understand", "m.json", SLU_MODEL, "-o", "p.jsonl")
        assert zoo("evaluate", "slu", "m.json", "--predictions=p.jsonl").out == scores
        write_lines("m.json", rows[0] | {"text": rows[0]["text"][:-2]})
        assert "line 1: its text does not parse" in zoo("evaluate", "slu", "m.json", SLU_MODEL, status=1).err

    def test_identify(self, zoo):
        assert zoo("identify", nemo_clip("langid", "a"), LANGID_MODEL).out == "en\t0.180\n"
        out = zoo(
            "identify", CLIP_A, "no.wav", LANGID_MODEL, "--languages=fr,de", "--embedding", "--format=jsonl", status=1
        ).out
        row, failed = json_lines(out)
        assert (row["language"], list(row["probabilities"]), len(row["embedding"])) == ("de", ["de", "fr"], 16)
        assert failed.keys() == {"source", "error"}
        assert "does not know 'xx'" in zoo("identify", CLIP_A, LANGID_MODEL, "--languages=en,xx", status=2).err

    def test_evaluate_langid(self, zoo):
        Path("m.csv").write_text(
            "path,label\n{},en-US\n{},fr\nno.wav,fr\n".format(*(nemo_clip("langid", c) for c in "ab"))
        )
        out = zoo("evaluate", "langid", "m.csv", LANGID_MODEL, status=1).out
        assert out.startswith("Accuracy 33.33%  mean over languages 50.00%") and "1 fr taken for de" in out
        zoo("identify", "m.csv", LANGID_MODEL, "-o", "p.jsonl", status=1)
        assert zoo("evaluate", "langid", "m.csv", "--predictions=p.jsonl", status=1).out == out
        scores = json.loads(
            zoo("evaluate", "langid", "m.csv", LANGID_MODEL, "--languages=fr", "--format=jsonl", status=1).out
        )
        assert (scores["languages"]["fr"], scores["failed"]) == ({"accuracy": 0.5, "clips": 2}, 1)

    def test_transcribe_with_word_times(self, zoo):
        out = zoo("transcribe", nemo_clip("ctc", "a"), f"--model={nemo_file('ctc')}", "--format=srt").out
        assert out == "1\n00:00:00,000 --> 00:00:00,760\nwake me at five\n\n"


def test_the_encoder_gets_no_padding_and_the_decoder_one_batch(slu):
    shapes = []
    for part in (slu.model.encoder, slu.model.decoder):
        part.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    slu([torch.randn(RATE * seconds) for seconds in (1, 4, 1)], sample_rate=RATE, unconstrained=True, max_tokens=1)
    assert shapes == [(1, 4 * RATE), (2, RATE), (3, 1)]
