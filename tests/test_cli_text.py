"""`zoo annotate`, `understand`, `generate`, and `evaluate` for intent and slots."""

import gzip
import io
import json
import shutil
from pathlib import Path

import pytest
from conftest import MT5, ORACLE, TEXT_A, TEXT_B, json_lines, write_lines

MODEL = f"--model={MT5 / 'checkpoint'}"
CASCADE = (f"--asr={ORACLE / 'checkpoint'}", f"--nlu={MT5 / 'checkpoint'}")
LINE_A, LINE_B = "iot_hue_lighton\t[house_place : cuisine]\n", "alarm_set\t[time : sept heures]\n"


def massive(number, annotated, intent, partition="test", locale="fr-FR"):
    return {"id": str(number), "locale": locale, "partition": partition, "intent": intent, "annot_utt": annotated}


def slurp(number, sentence, scenario, action, entities, files):
    return {
        "slurp_id": number, "sentence": sentence, "intent": "out_of_step", "scenario": scenario, "action": action,
        "tokens": [{"surface": word.title()} for word in sentence.split()],
        "entities": [{"type": kind, "span": span} for kind, span in entities.items()],
        "recordings": [{"file": file} for file in files],
    }  # fmt: skip


@pytest.fixture
def score(zoo):
    return lambda *words, status=0: json.loads(zoo("evaluate", *words, "--format=jsonl", status=status).out)


def test_annotate(zoo):
    assert zoo("annotate", TEXT_A, MODEL, "", TEXT_B, "--beam=2") == (f"{LINE_A}\n{LINE_B}", "")
    assert json_lines(zoo("annotate", TEXT_B, MODEL, "--format=jsonl", "--unconstrained").out) == [
        {
            "source": TEXT_B,
            "text": TEXT_B,
            "intent": "alarm_set",
            "slots": [{"type": "time", "value": "sept heures"}],
            "tags": ["Other", "Other", "Other", "time", "time"],
            "raw": "Other Other Other time time alarm_set",
        }
    ]


def test_each_line_of_standard_input_gets_one_of_output(zoo, monkeypatch):
    lines = [f"\ufeff{TEXT_A}".encode(), b"", b"caf\xe9", b"la " * 100_000, TEXT_B.encode()]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\r\n".join(lines)), "ascii", newline="\n"))
    out, err = zoo("annotate", "-", MODEL, status=1)
    assert out == f"{LINE_A}\n\n\n{LINE_B}"
    first, second = err.splitlines()
    assert "line 3" in first and "not UTF-8" in first and "line 4" in second and "100,000 characters" in second


def test_utf_16_is_refused_and_no_input_gives_no_output(zoo, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("joue\r\njazz\r\n".encode("utf-16"))))
    assert not zoo("annotate", "-", MODEL, status=1).out.strip()
    Path("old.txt").write_text("old")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    zoo("annotate", "-", MODEL, "-o", "old.txt", "--overwrite")
    assert not Path("old.txt").read_text()


def test_understand(zoo):
    assert zoo("understand", "b.wav", *CASCADE).out == f"{TEXT_B}\t{LINE_B}"
    assert zoo("understand", "a.wav", "no.wav", *CASCADE, status=1).out == f"a.wav\t{TEXT_A}\t{LINE_A}"
    zoo("understand", "no.wav", "b.wav", *CASCADE, "-o", "out.jsonl", status=1)
    failed, row = json_lines(Path("out.jsonl").read_text("utf-8"))
    assert failed.keys() == {"source", "error"}
    assert row["slots"] == [
        {"type": "time", "value": "sept heures", "start": row["words"][3]["start"], "end": row["words"][4]["end"]}
    ]


def test_generate(zoo):
    prompt = f"Annotate: {TEXT_B}"
    assert zoo("generate", prompt, MODEL).out == "Other Other Other time time alarm_set\n"
    assert zoo("generate", prompt, MODEL, "--beam=3", "--n-best=3").out.count("\t") == 2
    assert json.loads(zoo("generate", prompt, MODEL, "--max-tokens=3", "--format=jsonl").out)["truncated"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["understand", "a.wav", MODEL, *CASCADE], "give either"),
        (["generate", "x", MODEL, "--n-best=2"], "n_best"),
        (["evaluate", "asr", "m.jsonl", "--split=dev"], "--split does not apply to asr"),
    ],
)
def test_wrong_calls(zoo, words, message):
    assert message in zoo(*words, status=2).err


class TestMassive:
    @pytest.fixture(autouse=True)
    def corpus(self, zoo):
        write_lines(
            "m.jsonl",
            massive(1, "mets l'alarme à [time : sept heures]", "alarm_set"),
            massive(2, "allume les lumières dans [house_place : la cuisine]", "iot_hue_lighton"),
            massive(3, "joue du [music_genre : jazz]", "music_query"),
            massive(4, "joue du [music_genre : jazz]", "play_music", "dev"),
        )

    def test_a_model_and_its_stored_output_score_alike(self, zoo, score):
        Path("m.jsonl.gz").write_bytes(gzip.compress(Path("m.jsonl").read_bytes()))
        scores = score("nlu", "m.jsonl.gz", MODEL)
        assert [scores[name] for name in ("intent_accuracy", "slot_f1", "exact_match")] == pytest.approx(
            [2 / 3, 2 / 3, 1 / 3]
        )
        assert (scores["split"], scores["scored"], scores["slots_matched_by"]) == ("test", 3, "position")
        zoo("annotate", "joue du jazz", TEXT_A, "", TEXT_B, MODEL, "-o", "p.jsonl")
        assert score("nlu", "m.jsonl", "--predictions=p.jsonl") == scores
        assert score("nlu", "m.jsonl", MODEL, "--split=dev")["exact_match"] == 1
        assert "it has dev, test" in zoo("evaluate", "nlu", "m.jsonl", "--split=devel", status=2).err

    def test_a_missing_row_is_shown_and_a_failed_one_is_wrong(self, zoo):
        right = {"id": 1, "intent": "alarm_set", "tags": "Other Other Other time time date"}
        write_lines("p.jsonl", right, {"id": "2", "error": "out of memory"})
        out, err = zoo("evaluate", "nlu", "m.jsonl", "--predictions=p.jsonl", status=1)
        assert out.startswith("Intent accuracy 50.00%  slot F1 66.67%  exact match 50.00%")
        assert (
            out.endswith("1 failed, scored as wrong\n1 with no prediction, not scored\n") and "m.jsonl, line 2" in err
        )

    @pytest.mark.parametrize(
        ("changes", "intent", "slot_f1"),
        [
            ({"text": "mets l'alarme à neuf heures", "tags": "Other Other Other time time"}, 1, 0),
            ({"text": "oh mets l'alarme à sept heures", "tags": "Other Other Other Other time time"}, 1, 1),
            ({"slots": [], "tags": ["Other"] * 5}, 1, 0),
            ({"pred_intent": "play_music"}, 0, 0),
            ({"error": "boom"}, 0, 0),
            ({"tags": "O O O B-time I-time", "source": "web"}, 1, 1),
            ({"scenario": 3, "scenario_str": "alarm", "intent": 48, "intent_str": "alarm_set"}, 1, 1),
        ],
    )
    def test_a_prediction_written_over_its_reference(self, score, changes, intent, slot_f1):
        write_lines("p.jsonl", massive(1, "mets l'alarme à [time : sept heures]", "alarm_set") | changes)
        scores = score("nlu", "m.jsonl", "--predictions=p.jsonl", status=int("error" in changes))
        assert (scores["scored"], scores["intent_accuracy"], scores["slot_f1"]) == (1, intent, slot_f1)

    def test_a_bracket_inside_a_word_does_not_split_it_for_the_model(self, score):
        write_lines("m.jsonl", massive(1, "à [time : sept heures], merci", "a"))
        write_lines("p.jsonl", {"text": "à sept heures, merci", "intent": "a", "slots": {"time": "sept heures"}})
        assert score("nlu", "m.jsonl", "--predictions=p.jsonl")["exact_match"] == 1

    def test_a_blank_cell_means_no_slots(self, score):
        Path("m.csv").write_text("id,text,intent,annotation\n1,salut,a,\n")
        Path("p.csv").write_text('id,intent,slots\n1,a,"{""n"": 5}"\n')
        assert score("nlu", "m.csv", "--predictions=p.csv")["span"]["fp"] == 1

    def test_a_text_that_the_model_refuses_is_wrong(self, score):
        write_lines(
            "m.jsonl", massive(1, "joue du [music_genre : jazz]", "play_music"), massive(2, "la " * 501, "play_music")
        )
        scores = score("nlu", "m.jsonl", MODEL, status=1)
        assert (scores["intent_accuracy"], scores["exact_match"], scores["failed"]) == (0.5, 0.5, 1)

    def test_locales_that_share_ids_are_kept_apart(self, zoo, score):
        write_lines("m.jsonl", massive(1, "oui", "a"), massive(1, "yes", "a", locale="en-US"))
        write_lines("p.jsonl", {"id": 1, "locale": "fr-FR", "intent": "a"}, {"id": 1, "locale": "en-US", "intent": "b"})
        assert score("nlu", "m.jsonl", "--predictions=p.jsonl")["intent_accuracy"] == 0.5
        write_lines("p.jsonl", {"id": 1, "intent": "a"})
        assert "share an id" in zoo("evaluate", "nlu", "m.jsonl", "--predictions=p.jsonl", status=1).err

    def test_a_table_with_only_intents(self, score):
        Path("m.csv").write_text(f"Text;Intent\n{TEXT_B};alarm_set\nbonjour;\n", "utf-8-sig")
        scores = score("nlu", "m.csv", MODEL)
        assert (scores["intent_accuracy"], scores["unlabelled"]) == (1, 1) and "slot_f1" not in scores

    @pytest.mark.parametrize(
        ("row", "message"),
        [
            (massive(1, "à [time : sept", "a"), "line 1: has a ["),
            (massive(1, "oui", 48), "line 1: its intent, 48, is not text"),
            ({"text": "a b", "intent": "a", "tags": ["Other"]}, "line 1: has 1 tags for 2 words"),
            ({"text": "a", "intent": "a", "slots": [3]}, "line 1: its slots, entities or tags are malformed"),
            ({"text": "a"}, "no row has an intent"),
        ],
    )
    def test_a_bad_reference_stops_the_run(self, zoo, row, message):
        write_lines("m.jsonl", row)
        assert message in zoo("evaluate", "nlu", "m.jsonl", MODEL, status=1).err


class TestSlurp:
    @pytest.fixture(autouse=True)
    def corpus(self, zoo):
        Path("audio").mkdir()
        for clip in ("a.wav", "b.wav"):
            shutil.move(clip, "audio")
        write_lines(
            "s.jsonl",
            slurp(1, TEXT_A, "iot", "hue_lighton", {"house_place": [4, 5]}, ["a.wav"]),
            slurp(2, TEXT_B, "alarm", "set", {"time": [3, 4]}, ["b.wav", "lost.wav"]),
        )

    def test_each_recording_is_scored_and_a_lost_one_is_wrong(self, zoo, score):
        assert "see --audio" in zoo("evaluate", "slu", "s.jsonl", *CASCADE, status=1).err
        scores = score("slu", "s.jsonl", *CASCADE, "--audio=audio", status=1)
        assert (scores["scored"], scores["failed"], scores["intent"]["tp"], scores["span"]["tp"]) == (3, 1, 2, 1)
        # "cuisine" for "la cuisine" misses one word of two, and three characters of ten.
        assert [scores["slu_f1"][count] for count in ("tp", "fp", "fn")] == pytest.approx([4, 0.8, 2.8])
        zoo("understand", "audio", "audio/lost.wav", *CASCADE, "-o", "p.jsonl", status=1)
        assert score("slu", "s.jsonl", "--predictions=p.jsonl", status=1) == scores

    def test_its_sentences_score_a_tagger(self, score):
        scores = score("nlu", "s.jsonl", MODEL)
        assert (scores["scored"], scores["intent_accuracy"], scores["slot_f1"], scores["exact_match"]) == (
            2,
            1,
            0.5,
            0.5,
        )

    def test_an_ordinary_manifest_with_slots_in_another_case(self, zoo, score):
        write_lines(
            "m.jsonl", {"audio_filepath": "audio/b.wav", "intent": "alarm_set", "slots": {"time": "Sept Heures"}}
        )
        zoo("understand", "m.jsonl", *CASCADE, "-o", "p.jsonl")
        assert score("slu", "m.jsonl", *CASCADE) == score("slu", "m.jsonl", "--predictions=p.jsonl")
        assert score("slu", "m.jsonl", *CASCADE)["slu_f1"]["f1"] == 1

    def test_predictions_for_other_recordings_are_refused(self, zoo):
        write_lines("p.jsonl", {"file": "c.wav", "text": TEXT_A, "scenario": "iot", "action": "set", "entities": []})
        assert "no prediction matches" in zoo("evaluate", "slu", "s.jsonl", "--predictions=p.jsonl", status=1).err

    @pytest.mark.parametrize("system", ["gold_hermit", "gold_sfid", "multi_slurp_hermit"])
    def test_our_scores_are_the_authors(self, score, data, system):
        check = data / "slurp" / "metric_check"
        expected = json.loads((check / "expected_scores.json").read_bytes())[system]
        scores = score(
            "slu", str(data / "slurp" / "test.jsonl.gz"), f"--predictions={check / system}_predictions.jsonl.gz"
        )
        assert scores["not_predicted"] == expected["gold_not_predicted"]
        for measure in ("scenario", "action", "intent", "span", "word_distance", "char_distance", "slu_f1"):
            assert scores[measure] == pytest.approx(expected[measure], abs=1e-6)


@pytest.mark.parametrize("column", ["partition", "split"])
def test_training_rows_are_not_scored(zoo, column):
    write_lines("rows.jsonl", *({"text": name, "intent": "a_b", column: name} for name in ("train", "Test", "dev")))
    command = ["evaluate", "nlu", "rows.jsonl", "--predictions=rows.jsonl", "--format=jsonl"]
    assert json_lines(zoo(*command).out)[0]["scored"] == 1
    assert "it has dev, test, train" in zoo(*command, "--split=other", status=2).err
