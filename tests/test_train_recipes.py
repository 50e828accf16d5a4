import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    MT5,
    ORACLE,
    REFERENCES,
    TEXT_A,
    WHISPER,
    A,
    assert_close,
    edit_json,
    json_lines,
    nemo_file,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st
from training import NO_CHANCE, ROWS, TINY, as_config, assert_same_weights, built, history, mixed_rows

import zoo as library
from zoo_train import starting, train
from zoo_train.cli import main
from zoo_train.data.batches import Batch
from zoo_train.data.corpus import Reader
from zoo_train.settings import RECIPES, resolve

ENCODERS = {
    "hubert": str(ORACLE / "checkpoint"),
    "conformer": str(nemo_file("ctc")),
    "whisper": str(WHISPER / "checkpoint"),
}
SLOTS = [[("house_place", "cuisine")], [("thing", "l'alarme"), ("time", "sept heures")]]


@pytest.fixture
def two(tmp_path):
    write_lines(tmp_path / "two.jsonl", *ROWS)
    return str(tmp_path / "two.jsonl")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_rows(tmp_path_factory.mktemp("mixed"))


def gradients(recipe):
    return {name: weight.grad.clone() for name, weight in recipe.named_parameters() if weight.grad is not None}


class TestMemorising:
    """Through both commands."""

    def learn(self, recipe, two, *words):
        assert main([recipe, "--train", two, "-o", "out", "--config", as_config("c.yaml", TINY[recipe]), *words]) == 0

    def assert_understood(self, output):
        rows = json_lines(output.out)
        assert [row["intent"] for row in rows] == [row["intent"] for row in ROWS]
        assert [[(slot["type"], slot["value"]) for slot in row["slots"]] for row in rows] == SLOTS

    def test_ctc(self, zoo, two):
        write_lines(two, ROWS[0], ROWS[1] | {"text": "À sept heures !"})  # all of it would need more than its frames
        self.learn("ctc", two, "--max-steps=150", "--learning-rate=1e-2", "--dropout=0", "--interface-layers=1")
        rows = json_lines(zoo("transcribe", two, "--model=out", "--format=jsonl").out)
        assert [row["text"] for row in rows] == [TEXT_A, "à sept heures"]

    @pytest.mark.parametrize("rank", ["0", "8"])
    def test_nlu(self, zoo, two, rank):
        self.learn("nlu", two, "--max-steps=120", "--learning-rate=1e-2", "--dropout=0", "--adapter-rank", rank)
        self.assert_understood(zoo("annotate", *(row["text"] for row in ROWS), "--model=out", "--format=jsonl"))
        tagging = library.load("out").tagging
        assert (tagging.intents, tagging.slots) == (("alarm_set", "iot_lighton"), ("house_place", "thing", "time"))

    @pytest.mark.parametrize("options", [[], ["--cache", "--pieces=58"]])
    def test_slu(self, zoo, two, options):
        self.learn("slu", two, "--max-steps=150", "--learning-rate=1e-2", "--dropout=0", *options)
        self.assert_understood(zoo("understand", two, "--model=out", "--format=jsonl"))

    def test_slu_that_writes_the_words_first(self, zoo, two):
        self.learn("slu", two, "--max-steps=200", "--learning-rate=1e-2", "--dropout=0", "--cache", "--transcribe")
        self.assert_understood(output := zoo("understand", two, "--model=out", "--format=jsonl"))
        assert [row["text"] for row in json_lines(output.out)] == [row["text"] for row in ROWS]

    def test_langid(self, zoo, two):
        self.learn("langid", two, "--max-steps=60")
        rows = json_lines(zoo("identify", two, "--model=out", "--format=jsonl").out)
        assert [row["language"] for row in rows] == ["fr", "de"]


@pytest.mark.parametrize("recipe", ["ctc", "slu", "langid"])
class TestAnyEncoder:
    @pytest.mark.parametrize("encoder", ENCODERS)
    def test_only_the_front_end_stays_as_it_was(self, recipe, encoder, mixed, tmp_path):
        options = TINY[recipe] | {"init": ENCODERS[encoder], "model_options": {}, "dropout": 0, "time_masks": 2}
        train(recipe, tmp_path, **options, train=mixed, dev=mixed, max_steps=2)
        before, after = library.load(ENCODERS[encoder]).encoder, library.load(tmp_path).encoder
        for old, new in zip(starting.front_end(before), starting.front_end(after), strict=True):
            assert_close(new.state_dict(), old.state_dict(), 0)
        assert not torch.equal(after.layers[0].attention.query.weight, before.layers[0].attention.query.weight)

    def test_starting_from_contrastive_pretraining(self, recipe, mixed, tmp_path):
        train("contrastive", tmp_path / "first", **TINY["contrastive"], train=mixed, max_steps=2)
        options = TINY[recipe] | {"init": tmp_path / "first", "layers": 1, "freeze": "encoder"}
        train(recipe, tmp_path / "second", **options, train=mixed, max_steps=2)
        pretrained = library.load(tmp_path / "first")
        del pretrained.layers[1:]
        assert_close(library.load(tmp_path / "second").encoder.state_dict(), pretrained.state_dict(), 0)

    def test_a_trained_head_is_taken_over(self, recipe, mixed, tmp_path):
        train(recipe, tmp_path / "first", **TINY[recipe], train=mixed, max_steps=2)
        options = {"init": tmp_path / "first", "freeze": "encoder", "learning_rate": 0, "device": "cpu"}
        train(recipe, tmp_path / "second", **options, train=mixed, max_steps=1)
        first, second = (dict(library.load(tmp_path / name).named_parameters()) for name in ("first", "second"))
        assert_close(second, first, 0)


@pytest.mark.parametrize("recipe", ["ctc", "slu", "langid"])
@pytest.mark.parametrize("init", ["new-conformer-tiny", *ENCODERS.values()])
def test_padding_changes_no_loss_gradient_or_statistic(recipe, init, mixed, tmp_path):
    options = NO_CHANCE[recipe] | {"init": init, "train": mixed}
    if init in ENCODERS.values():
        options["model_options"] = {"dither": 0} if init == ENCODERS["conformer"] else {}
    found = []
    for padding in (0, 4321):
        learner, _, loader = built(recipe, tmp_path, **options)
        (batch,) = loader[1, [np.array([0, 5, 10, 3])]]
        inputs = F.pad(batch.inputs, (0, padding))
        if padding:  # not even silent
            inputs = torch.where(torch.arange(inputs.shape[1]) < batch.lengths[:, None], inputs, 0.5)
        sums = learner(batch._replace(inputs=inputs))
        (loss := sums["loss"] / sums["count"]).backward()
        found.append([loss, gradients(learner), dict(learner.named_buffers())])
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("recipe", ["ctc", "nlu", "slu"])
def test_a_batch_sums_what_its_examples_give_alone(recipe, mixed, tmp_path):
    learner, _, loader = built(recipe, tmp_path, train=mixed)
    together, *alone = map(learner.eval(), loader[1, [np.arange(4), *np.arange(4)[:, None]]])
    assert_close(together, {name: sum(one[name] for one in alone) for name in together}, 1e-3)


@pytest.mark.parametrize("recipe", TINY)
def test_recomputing_changes_nothing(recipe, mixed, tmp_path):
    for name, recompute in (("kept", False), ("recomputed", True)):
        train(recipe, tmp_path / name, **TINY[recipe], train=mixed, max_steps=3, recompute=recompute)
    assert_same_weights(tmp_path / "kept", tmp_path / "recomputed", 1e-6)


def test_recomputing_runs_each_layer_again(mixed, tmp_path):
    learner, _, loader = built("ctc", tmp_path, train=mixed, recompute=True)
    calls = []
    learner.encoder.layers[0].attention.register_forward_hook(lambda *_: calls.append(1))
    learner(*loader[1, [np.arange(2)]])["loss"].backward()
    assert len(calls) == 2


@pytest.mark.parametrize("recipe", ["ctc", "nlu"])
def test_the_faster_twins_give_the_plain_gradients(recipe, mixed, tmp_path):
    options = {"init": ENCODERS["hubert"], "model_options": {}} if recipe == "ctc" else {}
    learner, _, loader = built(recipe, tmp_path, train=mixed, **NO_CHANCE[recipe], **options)
    found = []
    for _ in range(2):
        sums = learner(*loader[1, [np.arange(4)]])
        (sums["loss"] / sums["count"]).backward()
        found.append(gradients(learner))
        library.runtime.unpack(learner).zero_grad()
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_presets_are_valid(recipe):
    for preset, values in RECIPES[recipe].presets.items():
        assert resolve(recipe, preset, None, {"train": "x"}).init == values["init"]


class TestCTC:
    @pytest.mark.parametrize("init", [*ENCODERS.values(), str(nemo_file("slu_v2"))])
    def test_frames_are_foreseen_exactly(self, init):
        encoder = library.load(init).encoder

        @given(st.integers(1600, 9000))
        def check(samples):
            frames = encoder(torch.randn(1, samples))[1]
            assert (samples + starting.frame_offset(encoder)) // encoder.hop == frames

        check()

    @pytest.mark.parametrize("encoder", ["hubert", "conformer"])
    def test_a_pretrained_head_goes_on_and_gains_new_letters(self, encoder, tmp_path):
        write_lines(rows := tmp_path / "m.jsonl", {"audio_filepath": A, "text": "Les Lumières ž"})
        train(
            "ctc", tmp_path / "out", init=ENCODERS[encoder], train=rows, max_steps=1, learning_rate=0, freeze="encoder"
        )
        before, after = library.ASR.load(ENCODERS[encoder]), library.ASR.load(tmp_path / "out")
        assert after(A).text == before(A).text != ""
        assert "ž" in after.vocabulary.tokens

    def test_another_script_gets_its_own_vocabulary(self, tmp_path):
        write_lines(rows := tmp_path / "m.jsonl", {"audio_filepath": A, "text": "Да, нет!"})
        learner, _, _ = built("ctc", tmp_path, train=rows, init=ENCODERS["hubert"], model_options={})
        assert "".join(learner.model.vocabulary.spellings) == " адент"

    def test_collapse_is_reported(self, mixed, tmp_path, caplog):
        train("ctc", tmp_path, **TINY["ctc"], train=mixed, max_steps=30, evaluate_every=10, learning_rate=1e-5)
        assert "step 20: the model has collapsed to writing only blanks" in caplog.text
        assert "step 10: the model" not in caplog.text


class TestAdapter:
    @pytest.fixture
    def adapted(self, t5_source, mixed, tmp_path):
        train("nlu", tmp_path / "out", init=t5_source, train=mixed, adapter_rank=2, max_steps=3)
        return tmp_path / "out"

    def test_merged_equals_hooked(self, mixed, tmp_path):
        learner, _, _ = built("nlu", tmp_path, train=mixed, adapter_rank=2)
        for weight in learner.adapter.parameters():
            torch.nn.init.normal_(weight, std=0.05)
        learner.eval().save(tmp_path / "out")
        ids = torch.tensor([[5, 9, 7, 1]])
        assert_close(library.load(tmp_path / "out")(ids, ids), learner.model(ids, ids))
        assert not torch.allclose(library.load(MT5 / "checkpoint")(ids, ids), learner.model(ids, ids), atol=0.01)

    def test_it_is_small_and_converts_to_a_whole_model(self, adapted, t5_source, tmp_path):
        library.convert(adapted, tmp_path / "whole")
        assert_same_weights(adapted, tmp_path / "whole")
        assert (adapted / "model.safetensors").stat().st_size < (
            tmp_path / "whole/model.safetensors"
        ).stat().st_size / 3
        shutil.rmtree(t5_source)
        assert library.load(tmp_path / "whole").tagging.intents == ("alarm_set", "play_music")
        with pytest.raises(library.CheckpointError, match="is an adapter, and its base does not load"):
            library.load(adapted)

    def test_a_wrong_base_is_refused(self, adapted, t5, tmp_path):
        t5.embedding.weight.data += 1
        library.save(t5, tmp_path / "other")
        base = json.loads((adapted / "config.json").read_bytes())["base"]
        problems = {tmp_path / "other": "other weights", adapted: "its own base", "https://x.test/a.nemo": "address"}
        for name, problem in problems.items():
            edit_json(adapted / "config.json", base=base | {"model": str(name)})
            with pytest.raises(library.CheckpointError, match=problem):
                library.load(adapted)

    def test_format_version_2_opens(self, monkeypatch):
        monkeypatch.chdir(REFERENCES)  # its base is named from here
        assert library.NLU.load("format_2_adapter")(TEXT_A).slots == (library.Slot("house_place", "cuisine"),)


class TestSLU:
    def test_cached_equals_uncached(self, mixed, tmp_path):
        options = TINY["slu"] | NO_CHANCE["slu"] | {"train": mixed, "max_steps": 4, "batch_size": 4}
        train("slu", tmp_path / "cached", **options, cache=True)
        train("slu", tmp_path / "not", **options, freeze="encoder")
        assert_close(*(history(tmp_path / name)[0]["train"]["loss"] for name in ("cached", "not")))
        assert not (tmp_path / "cached/zoo-train/cache").exists()

    def test_separate_rates_and_the_count_of_pieces(self, mixed, tmp_path):
        learner, _, _ = built("slu", tmp_path, train=mixed, learning_rate=3e-4, encoder_learning_rate=2e-4, pieces=40)
        rates, model = learner.learning_rates(), learner.model
        assert {rates[weight] for weight in model.encoder.parameters()} == {2e-4}
        assert {rates[weight] for weight in (*model.decoder.parameters(), model.output.weight)} == {3e-4}
        assert len(model.tokenizer) == 40

    def test_an_intent_with_no_action_and_capitals(self, tmp_path):
        write_lines(rows := tmp_path / "m.jsonl", {"audio_filepath": A, "intent": "Stop"})
        train("slu", tmp_path / "out", **TINY["slu"], train=rows, max_steps=1)
        assert library.SLU.load(tmp_path / "out")(A).intent == "Stop"


class TestAdapterOnWhisper:
    @pytest.fixture
    def learner(self, on_whisper, mixed, tmp_path):
        learner, _, _ = built("slu", tmp_path, **on_whisper, train=mixed, mask_share=0)
        for weight in learner.adapter.parameters():
            torch.nn.init.normal_(weight, std=0.05)
        learner.eval().save(tmp_path / "adapter")
        return learner

    def test_it_starts_as_whisper_with_a_little_silence(self, on_whisper, mixed, tmp_path):
        learner, _, _ = built("slu", tmp_path, **on_whisper, train=mixed)
        whisper, clip, ids = library.load(on_whisper["init"]), torch.randn(1, 8000), torch.tensor([[5, 9, 7]])
        expected = whisper.output(whisper.decoder(ids, *whisper.encode(clip, None, starting.WHISPER_TAIL)))
        assert_close(learner.eval().model(clip, ids), expected)

    def test_merged_equals_hooked_and_converts_to_a_whole_model(self, learner, tmp_path):
        library.convert(tmp_path / "adapter", tmp_path / "whole")
        clip, ids = torch.randn(1, 8000), torch.tensor([[5, 9, 7]])
        for name in ("adapter", "whole"):
            model = library.load(tmp_path / name)
            assert_close(model(clip, ids), learner.model(clip, ids))
            assert model.output.weight is model.decoder.embedding.weight
            assert (model.tokenizer, model.tagging) == (learner.model.tokenizer, learner.model.tagging)

    def test_too_few_positions(self, on_whisper, mixed, tmp_path):
        with pytest.raises(library.OptionError, match="has too few positions"):
            built("slu", tmp_path, **on_whisper | {"init": ENCODERS["whisper"]}, train=mixed)

    def test_a_damaged_tokenizer_is_named(self, learner, tmp_path):
        edit_json(tmp_path / "adapter/pieces.json", special=[])
        with pytest.raises(library.CheckpointError, match=r"pieces\.json: is damaged"):
            library.load(tmp_path / "adapter")

    @pytest.mark.parametrize("rank", [0, 2])
    def test_it_can_be_trained_further(self, learner, mixed, tmp_path, rank):
        options = {"init": tmp_path / "adapter", "adapter_rank": rank, "learning_rate": 0, "device": "cpu"}
        train("slu", tmp_path / "further", **options, train=mixed, max_steps=1)
        assert_same_weights(tmp_path / "further", tmp_path / "adapter")
        assert library.load(tmp_path / "further").tagging.transcribes

    def test_a_row_with_no_text_is_named(self, learner, tmp_path):
        write_lines(rows := tmp_path / "m.jsonl", {"audio_filepath": A, "intent": "stop"})
        options = {"init": tmp_path / "adapter", "train": rows, "max_steps": 1, "device": "cpu"}
        with pytest.raises(library.ManifestError, match="--no-transcribe"):
            train("slu", tmp_path / "with", **options)
        train("slu", tmp_path / "without", **options, transcribe=False)
        assert not library.load(tmp_path / "without").tagging.transcribes


class TestShortCuts:
    """Against the plain formula."""

    def test_the_tagger_skips_padding_and_mostly_unused_pieces(self, mixed, tmp_path):
        learner, _, loader = built("nlu", tmp_path, train=mixed, dropout=0, adapter_rank=2)
        (batch,), model = loader[1, [np.arange(4)]], learner.model
        losses = torch.zeros(2)
        for words, tags, intent in batch.targets:
            pair = model.tagging.example(words.split(), tags.split(), intent)
            source, target = (torch.tensor([*model.tokenizer.encode(text), 1]) for text in pair)
            logits = model(source[None], F.pad(target[:-1], (1, 0))[None])[0]
            unused = ~torch.isin(torch.arange(logits.shape[1]), learner.label_pieces)
            assert unused.any()
            for place, scores in enumerate([logits, logits.masked_fill(unused, -torch.inf)]):
                losses[place] += F.cross_entropy(scores, target, reduction="sum")
        for learner.step, expected in zip((8, 9), losses, strict=True):
            assert_close(learner(batch)["loss"], expected, 1e-3)

    def test_a_frozen_layer_in_bfloat16(self):
        layer, x, found = torch.nn.Linear(24, 40).requires_grad_(False), torch.randn(3, 5, 24, requires_grad=True), []
        for change in (library.runtime.unpack, library.runtime.pack_for_training):
            change(layer)
            with torch.autocast("cpu", torch.bfloat16):
                y = layer(x).float()
            found.append([y, *torch.autograd.grad(y.square().mean(-1).sum(), x)])
        assert_close(*found, 0.02)


class TestLangID:
    def test_the_split_is_stratified_and_keeps_files_whole(self, tmp_path):
        rows = json_lines(Path(mixed_rows(tmp_path, 12)).read_text())
        parts = [row | {"offset": offset, "duration": 0.5} for row in rows for offset in (0, 0.5)]
        write_lines(tmp_path / "parts.jsonl", *parts)
        learner, corpus, loader = built("langid", tmp_path, train=tmp_path / "parts.jsonl", dev_share=0.34)
        kept, held = ({(e.target, e.source) for e in part} for part in learner.read(Reader(tmp_path)))
        assert sorted(label for label, _ in held) == ["en", "en", "fr", "fr"]
        assert len(kept) == 8
        assert kept.isdisjoint(held)
        assert (len(corpus), loader.segment_seconds) == (16, (4, 6))

    def test_segments_are_cut_and_short_clips_whole(self, mixed, tmp_path):
        _, _, loader = built("langid", tmp_path, train=mixed, segment_seconds=(1.2, 1.5))
        lengths = torch.stack([loader[step, [np.array([0, 10])]][0].lengths for step in range(20)])
        assert lengths[:, 0].tolist() == [16_000] * 20
        assert 1.2 * 16_000 <= lengths[:, 1].min() < lengths[:, 1].max() <= 1.5 * 16_000


class TestContrastive:
    def test_it_learns_without_collapse(self, tmp_path):
        options = {"learning_rate": 5e-3, "mask_seconds": 0.08, "mask_share": 0.3, "max_steps": 120, "dropout": 0}
        rows = mixed_rows(tmp_path, 6)
        scores = train("contrastive", tmp_path / "out", **TINY["contrastive"], **options, train=rows, dev=rows)["dev"]
        assert scores["accuracy"] > 2 * scores["chance"]
        assert scores["perplexity"] > 5
        assert (tmp_path / "out" / "pretraining.safetensors").exists()

    def test_hidden_frames_cannot_be_heard_and_all_parts_learn(self, mixed, tmp_path):
        learner, _, loader = built("contrastive", tmp_path, train=mixed)
        heard = []
        learner.encoder.subsampling.register_forward_pre_hook(lambda _, inputs: heard.append(inputs))
        sums = learner(*loader[1, [np.array([0, 10])]])
        ((mels, frames),) = heard
        zeros = sum(int((row[:count] == 0).all(1).sum()) for row, count in zip(mels, frames, strict=True))
        assert zeros == 4 * sums["count"] > 0
        sums["loss"].backward()
        assert all(weight.grad.any() for weight in (*learner.quantizer.parameters(), learner.projection.weight))

    def test_padding_changes_no_loss(self, mixed, tmp_path, monkeypatch):
        def every_third(lengths, size, *_):
            return (torch.arange(size) % 3 == 0) & (torch.arange(size) < lengths[:, None])

        monkeypatch.setattr("zoo_train.recipes.contrastive.random_spans", every_third)
        found = []
        for padding in (0, 999):
            learner, _, loader = built("contrastive", tmp_path, train=mixed, dropout=0)
            learner.quantizer.eval()
            (batch,) = loader[1, [np.array([0, 10])]]
            sums = learner(batch._replace(inputs=F.pad(batch.inputs, (0, padding))))
            found.append([sums["loss"], dict(learner.named_buffers())])
        assert_close(*found, 1e-3)

    def test_diversity_punishes_collapse(self, mixed, tmp_path):
        learner, _, loader = built("contrastive", tmp_path, train=mixed, diversity=0.25)
        learner.quantizer.scores.bias.data[[0, 20]] = 1e4
        sums = learner(*loader[1, [np.arange(3)]])
        assert_close(sums["loss"] / sums["count"], torch.tensor(0.25 * (1 - 1 / 20)))
        assert "collapsed" in learner.trouble({"perplexity": float(sums["perplexity"] / sums["count"])})

    def test_clips_too_short_for_a_patch(self, mixed, tmp_path):
        learner, corpus, _ = built("contrastive", tmp_path, train=mixed)
        sums = learner(Batch.of([*corpus.read([0])], [torch.randn(1700)]))
        sums["loss"].backward()
        assert sums["count"] == sums["loss"] == 0


class TestQuickDropout:
    def test_it_drops_its_share_and_keeps_the_mean(self):
        found = library.runtime.training.dropout(torch.ones(1001, 333), 0.3)
        assert found.unique().tolist() == pytest.approx([0, 1 / 0.7], abs=1e-4)
        assert_close(torch.cat([found.mean(0), found.mean(1)]), torch.ones(1334), 0.15)
        assert found.mean() == pytest.approx(1, abs=0.005)

    @pytest.mark.parametrize("floats", [False, True])
    def test_attention_is_the_plain_one_on_average(self, floats):
        attend, inputs = library.layers.DotProduct(0.2), torch.randn(3, 1, 2, 5, 8)
        mask = torch.randn(1, 2, 5, 5) if floats else torch.tensor([True, True, True, False, False])[None, None, None]
        expected = attend.eval()(*inputs, mask)
        library.runtime.pack_for_training(attend.train())
        found = attend(*inputs.expand(3, 4000, 2, 5, 8), mask)
        assert_close(found.mean(0, keepdim=True), expected, 0.05)
        assert found.std(0).min() > 0


def test_a_new_ctc_head_starts_at_the_frequencies(mixed, tmp_path):
    learner, _, _ = built("ctc", tmp_path, train=mixed)
    shares = learner.model(torch.randn(1, 4000))[0][0, 0].softmax(0)
    assert shares[0] > shares[learner.ids["e"]] > shares[learner.ids["à"]] > 0


def test_batch_norm_is_measured_on_the_saved_weights(mixed, tmp_path):
    train("langid", tmp_path / "out", **TINY["langid"], train=mixed, max_steps=5, learning_rate=0.03)
    clips = [row["audio_filepath"] for row in json_lines(Path(mixed).read_text())]
    embeddings = torch.stack([found.embedding for found in library.LangID.load(tmp_path / "out")(clips)])
    assert_close(embeddings.mean(0), torch.zeros(16), 0.05)
    assert_close(embeddings.std(0), torch.ones(16), 0.05)
