"""Beam search, tuning and alignment, through `ASR` and the commands."""

import json
from pathlib import Path

import pytest
import torch
from conftest import ORACLE, SAMPLE, SAMPLE_TEXT, TEXT_A, TEXT_B, WHISPER, A, B, json_lines, write_lines

import zoo
from zoo.tasks.tuning import tune

MODEL = f"--model={ORACLE / 'checkpoint'}"


@pytest.fixture
def lm(tmp_path):
    words = sorted({*TEXT_A.upper().split(), *TEXT_B.upper().split()})
    entries = "".join(f"-1 {word}\n" for word in words)
    (tmp_path / "lm.arpa").write_text(f"\\data\\\nngram 1={len(words)}\n\\1-grams:\n{entries}\\end\\\n", "utf-8")
    return tmp_path / "lm.arpa"


def test_asr_searches_the_logits_that_it_gives(asr, lm):
    clips, options = [zoo.audio.read(A), zoo.audio.read(B).repeat(50)], {"n_best": 2, "hotwords": ["cuisine"]}
    search = zoo.BeamSearch(asr.vocabulary, asr.frame_seconds, lm=zoo.load_lm(lm), **options)
    found = asr(clips, sample_rate=16_000, lm=lm, **options)
    assert found == search.batch(asr.logits(clips, sample_rate=16_000))
    assert found[0].words == asr(A).words and found[0].alternatives[0].score < found[0].score
    assert asr(torch.zeros(9000), sample_rate=16_000, lm=lm, **options).text == ""


def test_only_ctc_models_take_its_options(asr, lm, caplog):
    whisper = zoo.ASR.load(WHISPER / "checkpoint", device="cpu")
    for call in (lambda: whisper(A, lm=lm), lambda: whisper.align(A, TEXT_A), lambda: whisper.logits(A)):
        with pytest.raises(zoo.OptionError, match="CTC"):
            call()
    router = zoo.Router({"fr": asr, "*": whisper}, zoo.LangID(whisper.model))
    french, english = router([A, SAMPLE], lm=lm, hotwords=iter(["cuisine"]))
    assert french == asr(A, language="fr", lm=lm, hotwords="cuisine") and english == whisper(SAMPLE)
    assert [record.message for record in caplog.records] == [
        f"{SAMPLE}: goes to Whisper, so lm and hotwords will not apply"
    ]


def test_each_recording_keeps_its_own_text(asr):
    missing, short, b = asr.each_aligned(["missing.wav", A, B], ["x", TEXT_A * 9, TEXT_B])
    assert isinstance(missing, zoo.AudioError) and str(short).startswith(f"{A}: most of its text is not spoken")
    assert b == asr(B) == asr.align(B, TEXT_B)
    with pytest.raises(zoo.OptionError, match="one text"):
        asr.align([A, B], TEXT_A)


def test_tuning_finds_a_minimum_and_keeps_the_defaults_on_a_tie():
    assert tune(lambda weight, bonus: abs(weight - 1.25) + abs(bonus - 3.5)) == (1.25, 3.5, 0)
    assert tune(lambda weight, bonus: 0.1)[:2] == (zoo.decoding.fusion.LM_WEIGHT, zoo.decoding.fusion.WORD_BONUS)


def test_transcribe_evaluate_and_tune(zoo, lm):
    (row,) = json_lines(zoo("transcribe", "a.wav", MODEL, "--lm=lm.arpa", "--n-best=2", "--format=jsonl").out)
    assert list(row) == ["source", "text", "words", "score", "log_prob", "alternatives"] and row["text"] == TEXT_A
    assert zoo("transcribe", "a.wav", MODEL, "--n-best=2", "--hotword=la").out.split("\t")[0] == TEXT_A

    write_lines("m.jsonl", {"path": "a.wav", "text": TEXT_A}, {"path": "b.wav", "text": TEXT_B})
    options = zoo("tune", "m.jsonl", MODEL, "--lm=lm.arpa").out.splitlines()[0].split()
    assert (
        json.loads(zoo("evaluate", "asr", "m.jsonl", MODEL, "--lm=lm.arpa", *options, "--format=jsonl").out)["wer"] == 0
    )
    assert "needs --lm" in zoo("transcribe", "a.wav", MODEL, "--lm-weight=1", status=2).err
    assert (
        "is an input" in zoo("transcribe", "a.wav", MODEL, "--lm=lm.arpa", "-o", "lm.arpa", "--overwrite", status=2).err
    )


def test_align(zoo):
    lines = zoo("align", "b.wav", MODEL, "--text", "Mets l'alarme à 7 heures.").out.splitlines()
    assert [line.split("\t")[2] for line in lines] == ["Mets", "l'alarme", "à", "7", "heures."]
    Path("b.txt").write_text(TEXT_B, "utf-8-sig")
    assert zoo("align", "b.wav", MODEL, "--format=srt") == zoo("transcribe", "b.wav", MODEL, "--format=srt")
    assert "is an input" in zoo("align", "b.wav", MODEL, "-o", "b.txt", "--overwrite", status=2).err

    write_lines("m.jsonl", {"path": "a.wav", "text": TEXT_A})
    out, err = zoo("align", "a.wav", "m.jsonl", "b.wav", MODEL, "--format=jsonl", status=1)
    assert [row.get("text") for row in json_lines(out)] == [None, TEXT_A, TEXT_B] and "a.txt" in err


def test_real_weights(real_ctc):
    assert real_ctc(SAMPLE, beam=32, hotwords=["Siobhan", "kitchen"]).text == SAMPLE_TEXT
    aligned = real_ctc.align(SAMPLE, "Wake me up at 7 in the morning, and turn on the kitchen lights!")
    for word, heard in zip(aligned.words, real_ctc(SAMPLE).words, strict=True):
        assert (word.start, word.end) == pytest.approx((heard.start, heard.end), abs=0.021)
