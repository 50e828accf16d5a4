import gzip
import json
import math
import shutil
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from conftest import TEXT_A, A, B, assert_close, encode, write_lines
from hypothesis import given
from hypothesis import strategies as st
from training import ROWS, TINY, babble, built, mixed_rows

import zoo
from zoo_train import augment, train
from zoo_train.data import recordings
from zoo_train.data.batches import Plan
from zoo_train.data.corpus import Reader
from zoo_train.settings import SpeechSettings

SPOKEN = [TEXT_A, "mets l alarme à sept heures"]


@pytest.fixture(autouse=True)
def beside_clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for clip in (A, B):
        shutil.copy(clip, tmp_path)


def read(recipe, path, **options):
    return list(built(recipe, Path(), train=path, **options)[1])


def targets(recipe, path, **options):
    return [example.target for example in read(recipe, path, **options)]


class TestSources:
    def test_common_voice(self):
        Path("clips").mkdir()
        shutil.move("a.wav", "clips/x.mp3")
        shutil.move("b.wav", "clips/y.mp3")
        lines = ["client_id\tpath\tsentence\tlocale", '1\tx.mp3\t"Allume, dit-il\tfr', "2\ty.mp3\tÇa va ?\tFR"]
        Path("train.tsv").write_text("\r\n".join(lines), encoding="utf-8")
        assert targets("ctc", "train.tsv") == ["allume dit il", "ça va"]
        assert targets("ctc", "train.tsv", normalize="none") == ['"Allume, dit-il', "Ça va ?"]
        with pytest.raises(zoo.ManifestError, match="has only 'fr'"):
            targets("langid", "train.tsv")

    @pytest.mark.parametrize("field", ["label", "lang"])
    def test_nemo_languages(self, field):
        write_lines("m.json", *({"audio_filepath": r["audio_filepath"], field: r["lang"], "text": "_"} for r in ROWS))
        assert targets("langid", "m.json") == ["fr", "de"]

    def test_a_folder_for_each_label(self, caplog):
        for path in ("de/x/1.wav", "fr/2.WAV", "fr/._2.wav", "loose.wav"):
            Path("data", path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(A, Path("data", path))
        assert targets("langid", "data") == ["de", "fr"]
        assert "loose.wav: has no language" in caplog.text
        assert len(read("contrastive", "data")) == 3

    def test_slurp(self):
        row = {
            "sentence": "call robin's dad", "sentence_annotation": "call [person : robin]'s dad", "intent": "stale",
            "scenario": "email", "action": "query", "tokens": [{"surface": w} for w in ("call", "Robin", "'s", "dad")],
            "entities": [{"span": [1], "type": "person"}], "recordings": [{"file": "a.wav"}, {"file": "b.wav"}],
        }  # fmt: skip
        Path("lists").mkdir()
        write_lines("lists/train.jsonl", row)
        spoken = targets("slu", "lists/train.jsonl", audio=["lists", "."])
        assert [target[:2] for target in spoken] == [("email_query", (("person", "robin"),))] * 2
        assert targets("nlu", "lists/train.jsonl") == [("call robin 's dad", "Other person Other Other", "email_query")]

    def test_massive_partitions_and_languages(self):
        for locale in ("en", "fr"):
            rows = [{"partition": p, "intent": f"a_{p}", "utt": locale} for p in ("test", "train", "dev", "train")]
            Path(f"{locale}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
        learner, _, _ = built("nlu", Path(), train=["en.jsonl.gz", "fr.jsonl.gz"])
        taught, scored = ([example.target[::2] for example in part] for part in learner.read(Reader(Path())))
        assert taught == [("en", "a_train")] * 2 + [("fr", "a_train")] * 2
        assert scored == [("en", "a_dev"), ("fr", "a_dev")]
        assert learner.model.tagging.intents == ("a_train",)

    def test_partitions_in_separate_files_and_folders(self):
        for name in ("train", "dev", "test"):
            write_lines(f"{name}.jsonl", {"partition": name, "intent": name, "utt": "a"})
            for label in ("en", "fr"):
                Path("data", name, label).mkdir(parents=True)
                shutil.copy(A, Path("data", name, label))
        Path("m.csv").write_text("text,intent,split\na,blank,\n")
        learnt = targets("nlu", ["test.jsonl", "dev.jsonl", "train.jsonl", "m.csv"])
        assert [target[2] for target in learnt] == ["train", "blank"]
        assert targets("nlu", "dev.jsonl")[0][2] == "dev"
        assert [e.source for e in read("langid", "data")] == [str(Path("data/train", x, "a.wav")) for x in ("en", "fr")]

    def test_an_utterance_id_is_no_transcript(self):
        write_lines("m.jsonl", {"utt": "spk1_001", "wav": "a.wav", "text": "hello"})
        assert targets("ctc", "m.jsonl") == ["hello"]

    def test_a_slot_with_a_non_joiner(self):
        write_lines("m.jsonl", {"audio": "a.wav", "intent": "a", "slots": {"date": "x\u200cy"}})
        assert "\u200c".encode() in built("slu", Path(), train="m.jsonl")[0].tokenizer.spellings

    def test_slots_given_as_values(self, caplog):
        slots = [{"type": "time", "value": "five"}, {"type": "date", "value": "Five May"}]
        write_lines("m.jsonl", *({"text": t, "intent": "set", "slots": slots} for t in ("at five, five may!", "six")))
        assert targets("nlu", "m.jsonl") == [("at five, five may!", "Other time date date", "set")]
        write_lines("broken.jsonl", {"text": "a", "intent": "b", "entities": [], "sentence_annotation": "[time : a"})
        with pytest.raises(zoo.ManifestError, match=r"line 1: has a \["):
            read("nlu", "broken.jsonl")
        assert "line 2: the time 'five' is not among its words" in caplog.text

    def test_speech_massive(self):
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        rows = [
            {
                "locale": row["lang"], "scenario": 3, "scenario_str": "x", "intent": number, "utt": row["text"],
                "annot_utt": row["annot_utt"], "path": "train/gone.wav", "labels": ["Other"],
                "audio": {"bytes": Path(row["audio_filepath"]).read_bytes(), "path": "gone.wav"},
            }
            for number, row in enumerate(ROWS)
        ]  # fmt: skip
        features = {"intent": {"names": [row["intent"] for row in ROWS], "_type": "ClassLabel"}}
        Path("fr-FR").mkdir()
        for name, marked in (("train", {"partition": "train"}), ("validation", {}), ("test", {})):
            table = arrow.Table.from_pylist([row | marked for row in rows])
            metadata = {"huggingface": json.dumps({"info": {"features": features}})}
            parquet.write_table(table.replace_schema_metadata(metadata), f"fr-FR/{name}-00000.parquet")

        assert targets("ctc", "fr-FR", model_options={"subsampling": 2}) == SPOKEN
        assert [target[2] for target in targets("nlu", "fr-FR/train-00000.parquet")] == ["iot_lighton", "alarm_set"]
        assert_close(zoo.audio.read(read("slu", "fr-FR")[1].audio), zoo.audio.read(B), 0)
        assert "accuracy" in train("langid", "out", **TINY["langid"], train="fr-FR", max_steps=1)["dev"]
        Path("fr-FR/test-00000.parquet").write_bytes(b"PAR1")
        with pytest.raises(zoo.ManifestError, match=r"test-00000\.parquet: not Parquet, or damaged"):
            read("ctc", "fr-FR")

    def test_a_long_recording_is_cut_up(self):
        encode("long.wav", babble(7, 0))
        assert [e.span for e in read("contrastive", "long.wav", max_seconds=4)] == [(0, 3.5), (3.5, 3.5)]


class TestBadRows:
    def test_they_are_counted_and_named(self, caplog):
        Path("junk.wav").write_text("not sound")
        Path("empty.wav").touch()
        encode("second.wav", babble(1, 0))  # 25 frames
        encode("click.wav", babble(0.05, 0))
        problems = [
            ("gone.wav", "a", "gone.wav: No such file"),
            ("junk.wav", "a", "junk.wav: not audio"),
            ("empty.wav", "a", "empty.wav: the file is empty"),
            ("click.wav", "a", "click.wav: lasts under 0.1 s"),
            ("a.wav", "a", "a.wav: lasts"),
            ("second.wav", "?!", "its text, '?!', has no words"),
            ("second.wav", None, "has no text"),
            ("second.wav", "\ud800", "its text has a null or half"),
            ("second.wav", "a" * 13 + "b", "second.wav: its text is too long for CTC: it needs 26 frames"),
        ]
        good = ["a" * 13, "ab" * 12 + "c"]
        rows = [(path, text) for path, text, _ in problems] + [("second.wav", text) for text in good]
        write_lines("m.jsonl", *({"audio_filepath": path, "text": text} for path, text in rows))
        Path("m.jsonl").write_text(Path("m.jsonl").read_text() + "{broken\n")

        learner, corpus, loader = built("ctc", Path(), train="m.jsonl", max_seconds=1.1)
        assert [example.target for example in corpus] == good
        assert all(learner(batch)["loss"] > 0 for batch in loader[1, [np.array([0]), np.array([1])]])
        for number, (_, _, problem) in enumerate(problems, start=1):
            assert f"m.jsonl, line {number}: {problem}" in caplog.text
        assert "m.jsonl: left out 10 of 12 examples" in caplog.text
        assert len(Path("built/zoo-train/scratch/0/left-out").read_text().splitlines()) == 10

    def test_a_manifest_that_breaks_off_is_an_error(self):
        Path("m.jsonl.gz").write_bytes(gzip.compress((json.dumps(ROWS[0]) + "\n").encode() * 3)[:-9])
        with pytest.raises(zoo.ManifestError, match=r"m\.jsonl\.gz: "):
            read("ctc", "m.jsonl.gz")

    @pytest.mark.parametrize("value", ["a\\b", "a|b", 'it\'s "x"', ""])
    def test_a_slot_that_the_decoder_cannot_write(self, value):
        write_lines("m.jsonl", {"audio": "a.wav", "intent": "a", "slots": {"x": value}})
        with pytest.raises(zoo.ManifestError, match=r"none of its 1 rows can be used.*cannot be written"):
            read("slu", "m.jsonl")

    def test_a_recording_that_goes_bad_later_gives_way(self):
        _, _, loader = built("ctc", Path(), train=mixed_rows(".", 3))
        Path("1.wav").unlink()
        (batch,) = loader[1, [np.array([1, 2])]]
        assert len(batch.lengths) == 2
        assert batch.problems == ("rows.jsonl, line 2: 1.wav: No such file or directory",)

    @pytest.mark.parametrize("unit", [None, 1, 1000])
    def test_later_rows_are_not_opened(self, unit, monkeypatch):
        rows = [json.loads(line) for line in Path(mixed_rows(".", 8)).read_text().splitlines()]
        lengths, opened, seconds = [1 + 0.07 * n for n in range(8)], [], recordings._seconds
        write_lines("m.jsonl", *(r | {"duration": unit and unit * n} for r, n in zip(rows, lengths, strict=True)))
        monkeypatch.setattr(recordings, "OPENED", 3)
        monkeypatch.setattr(recordings, "SAMPLE", 2)
        monkeypatch.setattr(recordings, "_seconds", lambda source: opened.append(source) or seconds(source))
        assert [example.length for example in read("ctc", "m.jsonl")] == pytest.approx(lengths, abs=0.01)
        assert len(opened) == 3
        write_lines("good.jsonl", *(r | {"duration": n} for r, n in zip(rows, lengths, strict=True)))
        assert [e.length for e in read("ctc", ["good.jsonl", "m.jsonl"])] == pytest.approx(2 * lengths, abs=0.01)


@given(st.integers(1, 300), st.integers(1, 9), st.sampled_from([math.inf, 5, 30]), st.integers(1, 4), st.integers(0, 9))
def test_an_epoch_has_every_example_once(count, size, budget, least, epoch):
    lengths = np.random.default_rng(count).uniform(0.5, 10, count)
    steps = Plan(lengths, size, budget, least, 0).epoch(epoch)
    assert sorted(np.concatenate(steps)) == sorted(np.resize(np.arange(count), max(count, least)))
    for step in steps:
        assert least <= len(step) < max(size, least) + 2 * least
        assert least > 1 or len(step) == 1 or len(step) * lengths[step].max() <= budget


def test_batches_are_of_like_length_and_differ_by_epoch():
    plan = Plan(lengths := np.random.default_rng(0).uniform(1, 15, 2000), 8, math.inf, 1, 0)
    assert sum(len(step) * lengths[step].max() for step in plan.epoch(0)) < 1.07 * lengths.sum()
    assert {frozenset(step) for step in plan.epoch(0)}.isdisjoint(map(frozenset, plan.epoch(1)))


class TestAugmentation:
    @pytest.fixture
    def torchaudio(self, monkeypatch):
        """The functions that we use are plain Python, so they are tested even where its compiled part cannot load."""
        try:
            import_module("torchaudio")
        except ImportError:
            pytest.skip("needs torchaudio")
        except (OSError, RuntimeError):
            monkeypatch.setitem(sys.modules, "torchaudio._extension", MagicMock(_IS_TORCHAUDIO_EXT_AVAILABLE=False))

    def heard(self, **options):
        encode("tone.wav", 0.3 * np.sin(2 * np.pi * 1000 * np.arange(16_000) / 16_000))
        _, _, loader = built("contrastive", Path(), train="tone.wav", **options)
        return zoo.audio.read("tone.wav"), [loader[step, [np.array([0])]][0].inputs[0] for step in range(12)]

    def test_speed(self, torchaudio):
        _, clips = self.heard(speeds=(0.8, 1.25))
        pitches = {len(clip): int(torch.fft.rfft(clip).abs().argmax()) * 16_000 / len(clip) for clip in clips}
        assert pitches == {20_000: 800, 12_800: 1250}

    def test_noise_is_at_its_level(self, torchaudio):
        encode("noise.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 5000))
        clean, clips = self.heard(noises="noise.wav", noise_decibels=10)
        assert {round(float((clip - clean).norm() / clean.norm()), 3) for clip in clips} == {0, 0.316}

    def test_a_room_adds_echoes_but_no_delay(self, torchaudio):
        response = np.zeros(900)
        response[[100, 884]] = 0.8, 0.4
        clean, (clip, *_) = self.heard(rooms=encode("room.wav", response), room_share=1)
        expected = clean + 0.5 * torch.nn.functional.pad(clean, (784, -784))
        assert_close(clip, expected * clean.norm() / expected.norm())

    def test_silent_noise_and_rooms_do_no_harm(self, torchaudio):
        silence = encode("silence.wav", np.zeros(4000))
        clean, clips = self.heard(rooms=silence, noises=silence)
        assert all(torch.equal(clip, clean) for clip in clips)

    def test_a_broken_torchaudio_stops_only_what_needs_it(self, monkeypatch):
        monkeypatch.setattr(augment, "import_module", MagicMock(side_effect=OSError("undefined symbol")))
        options = TINY["ctc"] | {"train": mixed_rows(".", 2), "max_steps": 1, "time_masks": 2, "frequency_masks": 2}
        with pytest.raises(zoo.OptionError, match=r"undefined symbol.*pip install .*torchaudio"):
            train("ctc", "out", **options, speeds=(0.9, 1.1))
        assert train("ctc", "out", **options, speeds=1)["steps"] == [1]

    def test_masks_scale_with_each_clip(self):
        def hidden(**options):
            lengths, settings = torch.tensor([100, 1000] * 200), SpeechSettings(**{"mask_share": 0} | options)
            found = augment.spec_augment(torch.ones(400, 1000, 20), lengths, 0.01, settings) == 0
            assert options.get("frequency_masks") or not found[::2, 100:].any()
            return found[::2, :100].float().mean().item(), found[1::2].float().mean().item()

        assert hidden() == (0, 0)
        assert hidden(time_masks=1, time_mask_share=0.2) == pytest.approx((0.1, 0.1), abs=0.015)
        assert hidden(frequency_masks=1, frequency_mask_bins=8) == pytest.approx((0.2, 0.2), abs=0.03)
        assert hidden(mask_share=0.1, mask_seconds=0.05) == pytest.approx((0.1, 0.1), abs=0.015)
