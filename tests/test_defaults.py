"""The shipped models. All but the first class need their bases downloaded."""

import numpy as np
import pytest
from conftest import ROOT, WHISPER, A, downloaded, json_lines

import zoo as library
from zoo import catalog
from zoo.tasks import default_asr
from zoo_train.settings import resolve

WEATHER = str(ROOT / "samples" / "weather.wav")
WEATHER_SLOTS = [("weather_descriptor", "rain"), ("place_name", "paris"), ("date", "tomorrow")]


@pytest.fixture(scope="module")
def cascade():
    return downloaded(library.Cascade)


@pytest.fixture(scope="module")
def slu():
    return downloaded(library.SLU)


def pairs(result):
    return [(slot.type, slot.value.lower()) for slot in result.slots]


class TestPackage:
    def test_it_stays_small(self):
        assert sum(file.stat().st_size for file in (ROOT / "checkpoints").glob("*/*")) < 25_000_000

    @pytest.mark.parametrize("name", ["nlu-en-fr", "slu-en"])
    def test_each_model_has_a_card_and_settings_that_still_read(self, name):
        folder = catalog.shipped(name)
        assert "CC BY 4.0" in (folder / "README.md").read_text(encoding="utf-8")
        assert resolve(name[:3], None, folder / "training.yaml", {"train": "x"}).adapter_rank > 0

    @pytest.mark.parametrize("name", ["whisper-base", "__pycache__", "..", ""])
    def test_other_names_are_not_shipped(self, name):
        assert catalog.shipped(name) is None


class TestTagger:
    @pytest.mark.parametrize(
        ("texts", "intent", "kinds"),
        [
            (["wake me up at five am", "WAKE ME UP AT FIVE AM", "Wake me up at 5:30 a.m.!"], "alarm_set", ["time"]),
            (["réveille moi à sept heures", "Réveille-moi à 7h30."], "alarm_set", ["time"]),
            (["démarre l' aspirateur", "Démarre l\u2019aspirateur !"], "iot_cleaning", ["device_type"]),
        ],
    )
    def test_however_it_is_written(self, cascade, texts, intent, kinds):
        for result in cascade.nlu(texts):
            assert (result.intent, [slot.type for slot in result.slots]) == (intent, kinds)

    @pytest.mark.parametrize(("time", "end"), [("5:30 a.m.", "!"), ("6p.m.", ""), ("7.30", "."), ("5 pm", ".")])
    def test_only_an_abbreviation_keeps_its_full_stop(self, cascade, time, end):
        assert cascade.nlu(f"Wake me up at {time}{end}").slots == (library.Slot("time", time),)

    def test_the_whole_output_layer_gives_labels_too(self, cascade):
        text = "what is the weather in london"
        assert cascade.nlu(text, unconstrained=True) == cascade.nlu(text, beam=3) == cascade.nlu(text)


class TestSpeech:
    def test_the_cascade(self, cascade):
        result = cascade(WEATHER)
        assert (result.language, result.intent, pairs(result)) == ("en", "weather_query", WEATHER_SLOTS)
        assert 0 < result.slots[0].start < result.slots[0].end <= result.slots[1].start

    def test_end_to_end(self, slu):
        result = slu(WEATHER)
        assert (result.intent, pairs(result)) == ("weather_query", WEATHER_SLOTS)
        assert result.text == "is it going to rain in paris tomorrow"

    @pytest.mark.parametrize("task", ["cascade", "slu"])
    def test_batched_equals_alone_and_silence_means_nothing(self, task, request):
        task, clip = request.getfixturevalue(task), library.audio.read(WEATHER).numpy()
        clips = [clip, np.pad(clip, 12_000) / 10, np.zeros(16_000)]
        together, alone = (task(clips, sample_rate=16_000, batch_size=size) for size in (3, 1))
        assert [result.raw for result in together] == [result.raw for result in alone]
        assert [result.intent for result in together] == ["weather_query", "weather_query", None]

    def test_the_commands_need_no_options(self, cascade, zoo, monkeypatch):
        monkeypatch.setattr(library.NLU, "load", lambda model=None, **_: None if model else cascade.nlu)
        assert zoo("annotate", "play some jazz").out == "play_music\t[music_genre : jazz]\n"
        assert json_lines(zoo("understand", WEATHER, "--format=jsonl").out)[0]["intent"] == "weather_query"


@pytest.mark.parametrize(("german", "seconds", "refused"), [(0.99, 3, True), (0.94, 3, False), (0.99, 1, False)])
def test_a_command_is_refused_only_if_certainly_in_another_language(german, seconds, refused, monkeypatch):
    monkeypatch.setattr(default_asr.langid, "DEFAULT_MODEL", str(WHISPER / "checkpoint"))
    monkeypatch.setattr(default_asr, "OTHER_LANGUAGES_MODEL", str(WHISPER / "checkpoint"))
    asr = default_asr.CommandASR("cpu", "float32")
    found = library.Identification("de", {"de": german, "fr": 0.009, "en": 0.001})
    monkeypatch.setattr(asr.identify, "each", lambda *_, **__: iter([found]))
    (outcome,) = asr.each([np.resize(library.audio.read(A).numpy(), 16_000 * seconds)], sample_rate=16_000)
    assert "seems to be in de" in str(outcome) if refused else outcome.language == "fr"
