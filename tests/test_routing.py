"""A model for each language. Tiny models stand for the ASRs, and a clip's length for its language."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import MT5, MU2SLAM, ORACLE, SAMPLE, SAMPLE_TEXT, TEXT_A, TEXT_B, WHISPER, A, B, downloaded, json_lines

import zoo
from zoo.tasks import batching, default_asr
from zoo.text.metrics import error_rates

TINY_WHISPER, TINY_CTC = str(WHISPER / "checkpoint"), str(ORACLE / "checkpoint")


class Told(zoo.LangID):
    """Gives the identifications that a test wants, in turn."""

    def __init__(self, *answers):
        super().__init__(zoo.load(TINY_WHISPER))
        self.answers = iter(answers)

    def _identification(self, candidates, name, windows):
        probabilities, *heard = next(self.answers)
        return zoo.Identification(next(iter(probabilities)), probabilities, heard=tuple(heard))


FRENCH, ENGLISH, GERMAN = [{"fr": 0.9, "en": 0.1}], [{"en": 0.9, "fr": 0.1}], [{"de": 0.99, "fr": 0.01}]


@pytest.fixture
def whisper():
    return zoo.ASR.load(TINY_WHISPER, device="cpu")


def test_each_input_goes_to_its_model_and_keeps_its_place(asr, whisper, monkeypatch):
    monkeypatch.setattr(batching, "POOL_SECONDS", 4)
    router, seconds = zoo.Router({"FR": asr, "en-US": whisper}, Told(FRENCH, ENGLISH, GERMAN, FRENCH)), []
    a, sample, missing, german, b = router.each([A, SAMPLE, "missing.wav", B, B], progress=seconds.append)
    assert (a, sample, b) == (asr(A, language="fr"), whisper(SAMPLE), asr(B, language="fr"))
    assert str(missing).startswith("missing.wav: ") and str(german).startswith(f"{B}: seems to be in de, and no model")


@pytest.mark.parametrize(
    ("answers", "model"),
    [
        ([GERMAN], "whisper"),
        ([[{"fr": 0.4, "en": 0.3}], ENGLISH], "whisper"),  # unclear, so it is identified again
        ([[{"de": 0.8, "fr": 0.2}], [{"fr": 0.4, "de": 0.3}]], "ctc"),
        ([[{"fr": 0.9, "en": 0.1}, "fr", "en"]], "whisper"),  # mixed
    ],
)
def test_a_model_for_the_other_languages(asr, whisper, answers, model):
    expected = whisper(A) if model == "whisper" else asr(A, language="fr")
    assert zoo.Router({"fr": asr, "*": whisper}, Told(*answers))(A) == expected


def test_a_mixed_recording_with_no_model_for_both_gets_a_warning(asr, caplog):
    assert zoo.Router({"fr": asr}, Told([{"fr": 0.6, "en": 0.4}, "fr", "en"]))(A).text == TEXT_A
    assert "has speech in fr and en" in caplog.text


def test_a_given_language_needs_no_identification(asr, whisper):
    router = zoo.Router({"fr": asr, "en": whisper}, Told())
    assert router(A, language="fr-FR") == asr(A, language="fr-FR")
    with pytest.raises(zoo.OptionError, match="no model is mapped to 'de'"):
        router(A, language="de")


def test_what_can_be_read_only_once(asr, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[Path(A).read_bytes()]).start()
    inputs = [pipe, io.BytesIO(Path(B).read_bytes()), zoo.audio.read(B, 44_100)]
    results = zoo.Router({"fr": asr}, Told(*[FRENCH] * 3))(inputs, sample_rate=44_100)
    assert [result.text for result in results] == [TEXT_A, TEXT_B, TEXT_B]


@pytest.mark.parametrize("codes", [[], ["xx"], ["fr", "fr-CA"]])
def test_a_wrong_mapping(asr, codes):
    with pytest.raises(zoo.ZooError):
        zoo.Router(dict.fromkeys(codes, asr), Told())


def test_the_cascade_chooses_its_tagger_by_the_transcripts_language(asr, whisper):
    nlu = zoo.NLU.load(MT5 / "checkpoint", device="cpu")
    inputs = [A, SAMPLE, torch.zeros(9000)]
    a, english, silence = zoo.Cascade(whisper, {"fr-FR": nlu}).each(inputs, sample_rate=16_000)
    assert (a.language, a.intent, silence.intent) == ("fr", nlu(TEXT_A).intent, None)
    assert a.slots[0].end == a.words[-1].end and "is in en, and no NLU is mapped" in str(english)
    assert zoo.Cascade(asr, {"fr": nlu})(A, language="fr").intent == a.intent
    with pytest.raises(zoo.TextError, match="has no language"):
        zoo.Cascade(asr, {"fr": nlu})(A)


def test_a_mu2slam_is_told_the_language_that_is_found(whisper):
    asr = zoo.ASR.load(MU2SLAM)
    router = zoo.Router({"*": asr}, zoo.LangID(whisper.model))
    speech, silence = router([zoo.audio.read(A), torch.zeros(8000)], sample_rate=16_000)
    assert speech == asr(A, language="fr") and not silence.words


def test_commands(zoo):
    routed = [f"--model=fr={TINY_CTC}", f"--model={TINY_WHISPER}", f"--langid={TINY_WHISPER}", "--format=jsonl"]
    (row,) = json_lines(zoo("transcribe", "a.wav", *routed, "--languages=fr").out)
    assert (row["text"], row["language"]) == (TEXT_A, "fr")
    cascade = [f"--asr={TINY_WHISPER}", f"--nlu=fr={MT5 / 'checkpoint'}", "--format=jsonl"]
    good, bad = json_lines(zoo("understand", "a.wav", SAMPLE, *cascade, status=1).out)
    assert (good["language"], good["intent"]) == ("fr", "iot_hue_lighton") and "is in en" in bad["error"]
    assert "mapped twice" in zoo("transcribe", "a.wav", *routed, "--model=fr=other", status=2).err
    assert (
        "does not know 'fra'" in zoo("understand", "a.wav", *cascade, f"--nlu=fra={MT5 / 'checkpoint'}", status=2).err
    )
    assert "does not know 'xx'" in zoo("transcribe", "a.wav", "--model", TINY_WHISPER, "--language=xx", status=2).err


class TestDefaults:
    """With the real models."""

    @pytest.fixture
    def real_asr(self, real_asr, real_whisper, monkeypatch):
        monkeypatch.setattr(real_asr, "others", real_whisper)  # spares a download of 1 GB
        return real_asr

    def test_the_larger_whisper_is_loaded_only_when_it_is_needed(self, monkeypatch, caplog):
        asr = downloaded(zoo.ASR)
        monkeypatch.setattr(default_asr, "OTHER_LANGUAGES_MODEL", "./missing")
        assert asr(SAMPLE).text == SAMPLE_TEXT and not caplog.text
        assert asr(A, language="fr").language == "fr" and "using openai/whisper-base" in caplog.text
        monkeypatch.setattr(default_asr, "OTHER_LANGUAGES_MODEL", TINY_WHISPER)
        assert downloaded(zoo.ASR)(A, language="fr").text == TEXT_A

    def test_english_is_wav2vec2s_and_french_is_french(self, real_asr):
        english, french = real_asr([SAMPLE, zoo.audio.read(A).repeat(2)], sample_rate=16_000)
        assert (english.text, english.language) == (SAMPLE_TEXT, "en")
        assert french.language != "en"

    def test_an_english_model_refuses_french(self, real_ctc):
        with pytest.raises(zoo.OptionError, match="does not know 'fr'"):
            real_ctc(SAMPLE, language="fr")

    def test_threads_share_a_whisper(self, real_whisper):
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(real_whisper, [SAMPLE, A])) == [real_whisper(SAMPLE), real_whisper(A)]

    def test_identify(self, real_asr, zoo):
        language, probability = zoo("identify", SAMPLE).out.split()
        assert language == "en" and float(probability) > 0.9

    def test_english_with_a_strong_accent(self, real_asr, real_ctc, data):
        clips = [
            data / "librispeech" / "test-other" / f"{name}.flac" for name in ("2033-164914-0001", "2414-128291-0008")
        ]
        assert real_asr(clips) == real_ctc(clips, language="en")

    def test_real_speech(self, real_asr, data):
        en, fr = (data / "multilingual" / "fleurs" / f"{code}_000.ogg" for code in ("en", "fr"))
        english, french = zoo.audio.read(en), zoo.audio.read(fr)
        mixed = torch.cat([english, torch.zeros(8000), french])
        assert len(mixed) < 30 * 16_000 and real_asr.identify(mixed, sample_rate=16_000).heard == ("en", "fr")
        apart = " ".join(found.text for found in real_asr.others([english, french], sample_rate=16_000))
        assert error_rates([(apart, real_asr(mixed, sample_rate=16_000).text)]).cer < 0.1
