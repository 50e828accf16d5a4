from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import MU2SLAM, TEXT_A, TEXT_B, A, B, assert_close, json_lines, write_lines
from hypothesis import given
from hypothesis import strategies as st

import zoo as library
from zoo.models import mu2slam
from zoo.models.mu2slam import Modality, Mu2SLAM
from zoo.text.translation_metrics import translation_scores

MODEL = str(MU2SLAM)
ENGLISH = ["turn on the lights in the kitchen", "set the alarm for seven"]
GERMAN = ["mach das licht in der küche an", "stell den wecker auf sieben"]
LABELS = ["iot_lighton", "alarm_set"]


@pytest.fixture(scope="module")
def model():
    return library.load(MODEL)


@pytest.fixture(scope="module")
def speech():
    return library.SpeechTranslator.load(MODEL, device="cpu")


@pytest.fixture(scope="module")
def text():
    return library.TextTranslator.load(MODEL, device="cpu")


@pytest.mark.parametrize(("config", "billions"), [(mu2slam.CHARACTERS, 0.6), (mu2slam.PIECES, 0.7)])
def test_the_full_size(config, billions):
    with torch.device("meta"):
        model = Mu2SLAM(config)
    assert (len(model.encoder.layers), len(model.decoder.layers)) == (24, 6)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 1) == billions


@given(st.lists(st.integers(1, 12), min_size=2, max_size=3), st.booleans())
def test_batched_equals_alone(model, sizes, spoken):
    lengths, languages = torch.tensor(sizes) * (700 if spoken else 1), torch.arange(len(sizes))
    shape = len(sizes), int(lengths.max())
    source, target = torch.randn(shape) if spoken else torch.randint(99, shape), torch.randint(99, (len(sizes), 4))
    together = model(source, languages, target, languages.flip(0), lengths)
    for row, length in enumerate(lengths):
        own = slice(row, row + 1)
        assert_close(model(source[own, :length], languages[own], target[own], languages.flip(0)[own]), together[own])


def test_each_language_and_the_modality_change_the_output(model):
    ids, (first, second) = torch.tensor([[9, 10, 11]]), torch.arange(2)[:, None]
    usual = model(ids, first, ids, first)
    assert not torch.allclose(model(ids, second, ids, first), usual)
    assert not torch.allclose(model(ids, first, ids, second), usual)
    assert not torch.allclose(model(ids, first, ids, first, modality=Modality.SPEECH), usual)
    assert torch.equal(*(model(ids, first, ids, to, modality=Modality.LABEL) for to in (first, second)))


def test_a_changed_model_is_saved_as_it_is(tmp_path):
    model = library.load(MODEL)
    del model.encoder.layers[1:]
    library.save(model, tmp_path)
    again = library.load(tmp_path)
    assert again.config == replace(model.config, depth=1) and again.output.weight is again.decoder.embedding.weight
    assert_close(again.state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("beam", [1, 3])
def test_the_target_chooses_the_task(speech, text, beam):
    for to, expected in ((None, [TEXT_A, TEXT_B]), ("en", ENGLISH), ("de-DE", GERMAN)):
        assert [one.text for one in speech([A, B], language="fr", to=to, beam=beam)] == expected
    for to, expected in (("en", ENGLISH), ("de", GERMAN), ("label", LABELS)):
        assert [one.text for one in text([TEXT_A, TEXT_B], language="fr", to=to, beam=beam)] == expected


def test_the_search_scores_as_the_uncached_model_does(model, speech):
    found, languages = speech(A, language="fr", to="en"), model.config.languages
    ids = torch.tensor([[mu2slam.START, *model.tokenizer.encode(found.text), mu2slam.END]])
    source, target = (torch.tensor([languages.index(code)]) for code in ("fr", "en"))
    logits = model(library.audio.read(A, 16_000)[None], source, ids[:, :-1], target)[0].detach()
    logits[:, [0, 1, 3, 4]] = -torch.inf
    assert found.score == pytest.approx(float(logits.log_softmax(1).gather(1, ids[:, 1:].T).mean()), abs=1e-4)


@given(st.text(st.characters(exclude_categories=["Cs", "Cc", "Z"]), min_size=1, max_size=20))
def test_any_text_gets_a_known_label(text, words):
    assert text(words, language="de", to="label").text in LABELS


def test_silence_and_empty_text_give_nothing(speech, text):
    assert speech(np.zeros(16_000), sample_rate=16_000, language="fr") == library.Translation()
    assert text(" ", language="fr", to="en") == library.Translation()


def test_asr_times_the_words_of_a_long_recording():
    asr, clip = library.ASR.load(MODEL, device="cpu"), library.audio.read(A, 16_000)
    found = asr(A, language="fr")
    assert (found.text, found.language, [word.word for word in found.words]) == (TEXT_A, "fr", TEXT_A.split())
    assert min(word.confidence for word in found.words) > 0.5
    long = asr(torch.cat([clip, torch.zeros(60 * 16_000), clip]), sample_rate=16_000, language="fr")
    starts = [word.start for word in long.words]
    assert starts == sorted(starts) and starts[0] < 20 and starts[-1] > 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "en"}, "give the source's language .*, one of de, en, fr"),
        ({"language": "fr"}, "say what to write"),
        ({"language": "fr", "to": "ja"}, "does not know 'ja'"),
    ],
)
def test_a_wrong_call(text, options, message):
    with pytest.raises(library.OptionError, match=message):
        text("bonjour", **options)


def test_scores_are_sacrebleus_for_each_target_language():
    import sacrebleu

    rows = [
        ("en", ENGLISH[0], "turn on the lights in a room"),
        ("en", ENGLISH[1], ""),
        ("zh-CN", "打开厨房的灯", "打开厨房灯"),
    ]
    scores, outputs = translation_scores(rows), [row[2] for row in rows[:2]]
    assert scores["languages"]["en"]["bleu"] == sacrebleu.corpus_bleu(outputs, [ENGLISH]).score > 0
    assert scores["languages"]["en"]["chrf"] == sacrebleu.corpus_chrf(outputs, [ENGLISH]).score
    assert "tok:zh" in scores["languages"]["zh-CN"]["bleu_signature"] and scores["languages"]["zh-CN"]["bleu"] > 0
    assert scores["chrf"] == pytest.approx(np.mean([one["chrf"] for one in scores["languages"].values()]))


class TestCommands:
    OWN = ("--model", MODEL, "--language", "fr")

    def test_each_task(self, zoo):
        assert zoo("transcribe", "a.wav", *self.OWN).out == f"{TEXT_A}\n"
        assert zoo("translate", "a.wav", "--to", "de", *self.OWN).out == f"{GERMAN[0]}\n"
        assert zoo("translate", "--text", TEXT_A, TEXT_B, "--to", "en", *self.OWN).out.splitlines() == ENGLISH
        assert zoo("translate", "--text", TEXT_B, "--to", "label", *self.OWN).out == "alarm_set\n"

    def test_a_bad_input_does_not_stop_the_others(self, zoo):
        shown = zoo("translate", "none.wav", "b.wav", "--to", "en", "--format", "jsonl", *self.OWN, status=1)
        bad, good = json_lines(shown.out)
        assert "none.wav" in bad["error"] and (good["text"], good["language"]) == (ENGLISH[1], "en")

    def test_scoring_a_covost_table(self, zoo):
        table = "covost_v2.fr_en.tsv"
        rows = ["path\tsentence\ttranslation\tsplit", f"a.wav\t{TEXT_A}\t{ENGLISH[0]}\ttest", "b.wav\tb\tother\tdev"]
        Path(table).write_text("\n".join(rows))
        perfect = "BLEU 100.0  chrF 100.0\ninto en: BLEU 100.0  chrF 100.0  1 sentences\n"
        assert zoo("evaluate", "translation", table, "--model", MODEL).out == perfect
        assert zoo("evaluate", "translation", table, "--model", MODEL, "--split", "dev").out.startswith("BLEU 0.0")
        for source, more in ((table, ()), (TEXT_A, ("--text",))):
            zoo("translate", source, *more, "--to", "en", *self.OWN, "-o", "out.jsonl", "--overwrite")
            assert zoo("evaluate", "translation", table, *more, "--predictions", "out.jsonl").out == perfect
        missing = zoo("evaluate", "translation", table, "--predictions", "out.jsonl", status=1)
        assert "a.wav: has no prediction" in missing.err and "1 failed, scored as empty" in missing.out

    def test_scoring_labels(self, zoo):
        write_lines("rows.jsonl", {"utt": TEXT_A, "intent": LABELS[0]}, {"utt": TEXT_B, "intent": "other"})
        assert zoo("evaluate", "labels", "rows.jsonl", *self.OWN).out == "Accuracy 50.00%\n2 scored\n"
        assert "line 1: has no language" in zoo("evaluate", "labels", "rows.jsonl", "--model", MODEL, status=1).err
