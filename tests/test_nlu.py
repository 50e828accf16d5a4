import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import MT5, TAGGING, TEXT_A, TEXT_B, A, B
from hypothesis import given
from hypothesis import strategies as st

import zoo
from zoo.decoding.search import Options
from zoo.decoding.tags import LabelGrammar, OpenGrammar
from zoo.models.t5 import T5
from zoo.tasks import nlu as nlu_module

ORACLE = json.loads((MT5 / "expected.json").read_bytes())["inputs"]
TEXTS = [ORACLE[name]["text"].removeprefix("Annotate: ") for name in "abc"]
RULES = {"lowercase": True, "strip_punctuation": True, "split_after": "'", "split_at": "-"}
with_and_without_labels = pytest.mark.parametrize("tagging", [TAGGING, zoo.Tagging()], ids=["labels", "open"])
french = st.lists(st.sampled_from(" ".join(TEXTS).split()), min_size=1, max_size=12).map(" ".join)


def tagger(tagging, seed=None):
    """The oracle, or a model of its shape with random weights."""
    model = zoo.load(MT5 / "checkpoint")
    if seed is not None:
        torch.manual_seed(seed)
        model = T5(replace(model.config, encoder_depth=1, decoder_depth=1), model.tokenizer).eval()
    model.tagging = tagging
    return zoo.NLU(model)


def saying(output, tagging):
    """A tagger whose model wants to say this, or these ids, whatever it reads."""
    nlu = tagger(tagging)
    ids = torch.tensor([*(nlu.tokenizer.encode(output) if isinstance(output, str) else output), *[1] * 3000])
    nlu.model.output = torch.nn.Identity()
    nlu.model.decode = lambda *inputs: 20.0 * torch.nn.functional.one_hot(ids[real(*inputs)], 455)

    def real(target, memory, memory_mask, cache, mask):
        T5.decode(nlu.model, target, memory, memory_mask, cache, mask)
        return mask.sum(-1) - 1

    return nlu


@with_and_without_labels
@pytest.mark.parametrize("options", [{}, {"beam": 3}, {"unconstrained": True}, {"batch_size": 1}])
def test_the_oracles_annotations(tagging, options):
    found = tagger(tagging)(TEXTS, **options)
    assert [annotation.raw for annotation in found] == [ORACLE[name]["greedy"]["text"] for name in "abc"]
    assert (found[1].intent, found[1].tags) == ("alarm_set", ("Other", "Other", "Other", "time", "time"))
    slots = [("date", "demain"), ("timeofday", "matin"), ("place_name", "saint malo")]
    assert found[2].slots == tuple(zoo.Slot(*slot) for slot in slots)


@with_and_without_labels
@pytest.mark.parametrize(("words", "beam", "seed"), [(1, 1, 0), (1, 3, 1), (12, 1, 2), (12, 2, 3), (100, 1, 4)])
def test_random_weights_still_give_one_tag_a_word_and_an_intent(tagging, words, beam, seed):
    found = tagger(tagging, seed)(" ".join(["mot"] * words), beam=beam)
    assert len(found.tags) == words and found.raw.split() == [*found.tags, found.intent]
    assert found.intent != "Other" and found.raw.isprintable() and "<extra_id" not in found.raw
    if tagging.intents:
        assert set(found.tags) <= {"Other", *tagging.slots} and found.intent in tagging.intents
        assert not found.truncated


@with_and_without_labels
@given(seed=st.integers(0, 10_000), words=st.integers(1, 4))
def test_no_walk_through_a_grammar_gets_stuck_or_breaks_the_format(tagging, seed, words):
    tokenizer, random = zoo.load(MT5 / "checkpoint").tokenizer, np.random.default_rng(seed)
    grammar = LabelGrammar(tagging, tokenizer, 1) if tagging.intents else OpenGrammar(tokenizer, 1)
    place, ids, spaces = grammar.start(words), [], tokenizer.encode("Other")
    while True:
        allowed = place.allowed().tolist()
        assert place.guess() is None or place.guess() in allowed
        favourites = [token for token in allowed if token in spaces]
        if (token := random.choice(favourites if favourites and random.random() < 0.7 else allowed)) == 1:
            break
        place, ids = place.after(token), [*ids, int(token)]
    *tags, intent = tokenizer.decode(ids).split()
    assert len(ids) < grammar.max_tokens(words)
    if tagging.intents:
        assert len(tags) == words and set(tags) <= {"Other", *tagging.slots} and intent in tagging.intents


@with_and_without_labels
@given(texts=st.lists(french, min_size=1, max_size=3))
def test_a_valid_unconstrained_output_is_ours_too(tagging, texts):
    nlu = tagger(tagging)
    texts = [*texts, "joue du jazz"]
    for text, free, ours in zip(texts, nlu(texts, unconstrained=True), nlu(texts), strict=True):
        *tags, intent = free.raw.split() or [""]
        if len(tags) == len(text.split()) and set(tags) <= {"Other", *TAGGING.slots} and intent in TAGGING.intents:
            assert (ours.tags, ours.intent) == (tuple(tags), intent)
    assert ours.intent == "play_music"


@with_and_without_labels
@pytest.mark.parametrize(
    "pieces", ["O|t|h|e|r| |t|i|m|e| |a|l|a|r|m|_|s|e|t", " |O|t|h|e|r| | time| |a|l|a|r|m|_|s|e|t| "]
)
def test_labels_may_be_spelled_in_any_pieces(tagging, pieces):
    ids = {piece: token for token, piece in enumerate(zoo.load(MT5 / "checkpoint").tokenizer.spellings)}
    assert saying([ids[piece.encode()] for piece in pieces.split("|")], tagging)("a b").raw == "Other time alarm_set"


@given(texts=st.lists(french, min_size=1, max_size=3), seed=st.none() | st.integers(0, 99))
def test_drafts_batches_and_few_output_rows_change_nothing(texts, seed):
    nlu = tagger(TAGGING, seed)
    fast = nlu(texts)
    nlu.model.output.register_forward_hook(lambda *_: None)  # so that every row is computed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nlu_module, "Options", lambda **options: Options(**options | {"pass_size": 0}))
        assert nlu(texts, batch_size=1) == fast


@with_and_without_labels
def test_drafts_save_most_passes(tagging):
    nlu, passes = tagger(tagging), []
    nlu.model.decoder.register_forward_hook(lambda *_: passes.append(1))
    nlu(TEXTS[0])
    assert len(passes) <= (4 if tagging.intents else 20) < len(ORACLE["a"]["greedy"]["ids"])


@pytest.mark.parametrize(
    ("output", "raw"),
    [
        ("time alarm_set", "time Other Other alarm_set"),
        ("time date date date date alarm_set", "time date date alarm_set"),
    ],
)
def test_with_no_label_set_a_miscount_does_not_cost_the_intent(output, raw):
    nlu = saying(output, zoo.Tagging())
    assert nlu("a b c").raw == raw
    free = nlu("a b c", unconstrained=True)
    assert (free.raw, free.tags, free.intent) == (output, tuple(raw.split()[:-1]), "alarm_set")


def test_with_a_label_set_a_tag_too_many_does_not_cost_the_intent():
    nlu = tagger(TAGGING)
    text = TEXT_B.replace(" à ", " à-")  # the oracle still tags five words
    assert len(nlu(text, unconstrained=True).raw.split()) == 6
    assert nlu(text).intent == "alarm_set"


def test_an_output_that_never_ends_is_flagged(caplog):
    nlu = saying("Other " * 600, zoo.Tagging())
    free, ours = nlu("a b", unconstrained=True), nlu("a b")
    assert free.truncated and free.intent is None and ours.truncated and ours.tags == ("Other", "Other")
    assert caplog.text.count("did not end") == 2


def test_changes_to_the_model_take_effect(t5_source):
    nlu = zoo.NLU.load(t5_source, device="cpu")
    nlu.model.tagging = replace(TAGGING, intents=["weather_query"])
    assert nlu(TEXT_B).intent == "weather_query"
    nlu.model.tagging = TAGGING
    assert nlu(TEXT_B).intent == "alarm_set"
    nlu.model.output.weight.data.neg_()
    assert nlu(TEXT_B).tags[0] != "Other"


def test_threads_share_a_tagger():
    nlu = tagger(TAGGING)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(nlu, TEXTS * 4)) == nlu(TEXTS) * 4


def test_empty_text_gives_an_empty_result_and_long_text_a_refusal():
    nlu = tagger(TAGGING)
    assert nlu(["", " \t"]) == [zoo.Annotation(""), zoo.Annotation(" \t")]
    assert nlu("\u200b") == zoo.Annotation("\u200b", tags=("Other",))
    assert len(nlu("la " * 500).tags) == 500
    with pytest.raises(zoo.TextError, match="has 501 words, and the limit is 500"):
        nlu("la " * 501)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intents": ["a b"]}, "not one word"),
        ({"intents": "ab"}, "not one string"),
        ({"slots": ["a"]}, "needs its intents"),
    ],
)
def test_a_bad_label_set_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        zoo.Tagging(**options)


def test_labels_need_pieces_or_bytes(t5_source):
    (t5_source / "tagging.json").write_text(json.dumps({"intents": ["天気"]}))
    assert zoo.NLU.load(t5_source)("la").intent == "天気"
    (t5_source / "spiece.model").unlink()
    for name in ("tokenizer.json", "tokenizer_config.json"):  # which have no pieces for bytes
        shutil.copy(MT5.parent / "t5_layers" / "flan" / "checkpoint" / name, t5_source)
    with pytest.raises(zoo.CheckpointError, match="no pieces to spell the label '天気'"):
        zoo.NLU.load(t5_source)


class TestRules:
    def test_by_default_words_are_read_as_they_come(self):
        assert zoo.Tagging().example(["L'heure,", "puis-je"], ["a", "b"], "c") == (
            "Annotate: L'heure, puis-je",
            "a b c",
        )

    def test_case_and_punctuation(self):
        found = tagger(replace(TAGGING, lowercase=True, strip_punctuation=True))(
            "« METS l\u2019alarme  à Sept — heures! »"
        )
        assert found.raw == "Other Other Other time time alarm_set"
        assert found.tags == ("Other", "Other", "Other", "Other", "time", "time", "time", "Other")
        assert found.slots == (zoo.Slot("time", "Sept — heures"),)

    def test_split_words_give_back_the_users_own(self):
        found = saying("Other Other Other place_name place_name date play_music", replace(TAGGING, **RULES))(
            "Puis-je l'Île-Rousse -5?"
        )
        assert found.tags == ("Other", "place_name", "date")
        assert found.slots == (zoo.Slot("place_name", "Île-Rousse"), zoo.Slot("date", "-5"))

    @pytest.mark.parametrize(
        ("text", "read"),
        [
            ("'yesterday' by", "yesterday by"),
            ('(-5) ".5" ...5 -.5', "-5 .5 5 -.5"),
            ("5-6 a.m. \u200b 9%", "5 6 a.m 9%"),
        ],
    )
    def test_quotes_go_and_signs_stay(self, text, read):
        tagging = zoo.Tagging(**RULES, prefix="")
        assert tagging.prompt(tagging.parts(text.split())) == read

    def test_a_source_does_not_betray_where_the_corpus_split_it(self):
        texts = [
            f"puis{hyphen}je l{mark}heure"
            for hyphen, mark in itertools.product(["-", "- ", " -", " - "], ["'", "' ", "\u2019"])
        ]
        sources = {zoo.Tagging(**RULES).example(text.split(), ["x"] * len(text.split()), "y") for text in texts}
        assert sources == {("Annotate: puis je l' heure", "x x x x y")}

    @given(text=st.text("aÉİ5 \t'\u2019-.?«]^\\", max_size=25), seed=st.integers(0, 9))
    def test_tags_line_up_with_any_text(self, text, seed):
        found = tagger(replace(TAGGING, **RULES | {"split_at": "-]^\\"}), seed)(text)
        assert len(found.tags) == len(text.split())
        assert all(slot.value and slot.value in " ".join(text.split()) for slot in found.slots)


class TestCascade:
    @with_and_without_labels
    def test_speech_to_intent_and_timed_slots(self, asr, tagging):
        first, second = zoo.Cascade(asr, tagger(tagging))([A, B])
        assert (first.text, first.intent, second.text, second.intent) == (
            TEXT_A,
            "iot_hue_lighton",
            TEXT_B,
            "alarm_set",
        )
        words = asr(B).words
        assert second.words == words
        assert second.slots == (zoo.TimedSlot("time", "sept heures", words[3].start, words[4].end),)

    def test_silence_has_no_intent_and_a_bad_file_spares_the_others(self, asr):
        with pytest.raises(zoo.AudioError, match=r"missing\.wav") as raised:
            zoo.Cascade(asr, tagger(TAGGING))([np.zeros(8000), "missing.wav", B], sample_rate=8000, beam=2)
        silence, _, spoken = raised.value.results
        assert (silence, spoken.intent) == (zoo.Annotation(""), "alarm_set")

    def test_a_transcript_that_is_too_long_names_its_recording(self, asr, monkeypatch):
        monkeypatch.setattr(nlu_module, "MAX_WORDS", 5)
        error, spoken = zoo.Cascade(asr, tagger(TAGGING)).each([A, B])
        assert "a.wav: its transcript" in str(error) and spoken.intent == "alarm_set"

    def test_models_of_the_wrong_kind_are_refused(self, asr):
        with pytest.raises(zoo.ZooError, match="an ASR and then an NLU"):
            zoo.Cascade(tagger(TAGGING), asr)
        with pytest.raises(zoo.CheckpointError, match="is a T5, and transcription needs"):
            zoo.ASR.load(MT5 / "checkpoint")
        with pytest.raises(zoo.CheckpointError, match="is a speech model"):
            zoo.NLU.load(MT5.parent / "format_1")
