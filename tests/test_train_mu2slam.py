import itertools
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TEXT_A, TEXT_B, A, B, assert_close, slow, write_lines
from hypothesis import given
from hypothesis import strategies as st
from training import MU2SLAM, TINY, Killed, assert_same_weights, built, command, die_at, history, parallel_rows

import zoo
from zoo.layers import length_mask, stacked
from zoo.models import mu2slam
from zoo.models.mu2slam import END, MASK, SPECIAL, START, Modality
from zoo_train import train
from zoo_train.data.mixture import Mixture
from zoo_train.optimizer import Optimizer
from zoo_train.processes import Processes
from zoo_train.recipes import objectives
from zoo_train.recipes.mu2slam import KINDS, PRETRAINING
from zoo_train.recipes.objectives import Side


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return parallel_rows(tmp_path_factory.mktemp("parallel"))


@pytest.fixture(scope="module")
def options(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("contrastive")
    train("contrastive", folder, **TINY["contrastive"], train=[A, B], max_steps=2)
    return MU2SLAM | {"train": rows, "speech_tokenizer": str(folder)}


@pytest.fixture(scope="module")
def made(options, tmp_path_factory):
    """A recipe for pre-training with no dropout, and a pass of every kind."""
    changes = {"batch_size": 3, "mix": {"speech": 1, "text": 1}, "dropout": 0, "mask_share": 0}
    recipe, corpus, loader = built("mu2slam", tmp_path_factory.mktemp("built"), **options | changes)
    (batch,) = loader[1, [next(iter(recipe.plan(corpus, 1)))]]
    return recipe, batch


@pytest.fixture
def model(made):
    made[0].zero_grad()
    return made[0].model


@pytest.fixture
def sides(made):
    return {kind: [side for side in pair if side] for kind, *pair in made[0].sides(made[1])}


def alone(side, row):
    cut = (side.inputs[row, : side.input_lengths[row]], side.input_lengths[row], side.ids[row, : side.lengths[row]])
    return Side(side.modality, *(x[None] for x in (side.languages[row], *cut, side.lengths[row], side.weights[row])))


def decoder_loss(model, memory, side, ids):
    """The plain formula, for one row."""
    condition = model.condition(side.languages, side.modality)
    states = model.decoder(torch.tensor([[START, *ids]]), *memory, condition=condition)
    return side.weights[0] * F.cross_entropy(model.logits(states[0], side.modality), torch.tensor([*ids, END]))


class TestMasks:
    @given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.sampled_from([0.25, 0.5]), st.integers(1, 9))
    def test_just_the_share_is_hidden_in_spans(self, lengths, share, span):
        lengths, ids = torch.tensor(lengths), torch.zeros(len(lengths), 61)
        hidden = objectives.hidden_spans(Side(None, None, None, None, ids, lengths, None), share, span)
        assert hidden.sum(1).tolist() == [max(round(share * n), 1) for n in lengths.tolist()]
        assert not (hidden & ~length_mask(lengths, 61)).any()
        for row in hidden.tolist():  # but for the two ends, and the span that makes up the count
            assert sum(len(list(run)) < span for is_hidden, run in itertools.groupby(row) if is_hidden) <= 3

    @pytest.mark.parametrize("kind", PRETRAINING)
    def test_the_papers_ratios(self, kind, made, sides):
        share = 0.25 if "translation" in kind else 0.5
        for side in sides[kind]:
            assert made[0]._hidden(kind, side).sum(1).tolist() == (share * side.lengths).round().clamp(min=1).tolist()

    def test_the_decoder_writes_the_spans_as_t5_does(self):
        ids, hidden = torch.tensor([[10, 11, 12, 13, 14], [20, 21, 0, 0, 0]]), [[0, 1, 1, 0, 1], [1, 0, 0, 0, 0]]
        spans = objectives.spans_of(Side(None, None, None, None, ids, None, None), torch.tensor(hidden).bool())
        assert spans.ids.tolist() == [[MASK, 11, 12, MASK, 14], [MASK, 20, 0, 0, 0]]
        assert spans.lengths.tolist() == [5, 2]

    @pytest.mark.parametrize("kind", PRETRAINING)
    def test_a_hidden_target_cannot_be_read_from_the_input(self, kind, model, sides):
        def changed(side, places):
            if side.modality == Modality.TEXT:
                return side._replace(inputs=side.inputs + places)
            frames = places.repeat_interleave(model.config.subsampling, 1)[:, : side.inputs.shape[1], None]
            return side._replace(inputs=side.inputs + frames * torch.randn_like(side.inputs))

        hidden = [objectives.hidden_spans(side, 0.5, 2) for side in sides[kind]]
        memory = objectives.encoded(model, *sides[kind], hidden=hidden)[0]
        others = list(map(changed, sides[kind], hidden))
        assert torch.equal(objectives.encoded(model, *others, hidden=hidden)[0], memory)
        assert not torch.equal(objectives.encoded(model, *others)[0], objectives.encoded(model, *sides[kind])[0])

    def test_a_speech_id_comes_from_its_own_frames_alone(self, model):
        mels = torch.randn(1, 20, 80)
        ids, mels[:, 8:12] = model.speech_ids(mels), -mels[:, 8:12]
        assert (model.speech_ids(mels) != ids).tolist() == [[False, False, True, False, False]]

    def test_the_decoder_cannot_read_ahead(self, model, sides):
        source, target = sides["recognition"]
        seen, other = [], target._replace(ids=torch.cat([target.ids[:, :1], target.ids[:, 1:] + 1], 1))
        with model.decoder.register_forward_hook(lambda *hook: seen.append(hook[2])):
            for side in (target, other):
                objectives.written(model, objectives.encoded(model, source), side)
        assert torch.equal(seen[0][:, :2], seen[1][:, :2]) and not torch.equal(seen[0][:, 2], seen[1][:, 2])


class TestPositionsThatCount:
    """Each loss of a padded batch is the weighted mean of the plain formula on each row alone."""

    @pytest.mark.parametrize("kind", PRETRAINING)
    def test_masked_denoising_and_alignment(self, kind, model, sides):
        hidden, masked, denoised = [objectives.hidden_spans(side, 0.5, 2) for side in sides[kind]], [], []
        for row in range(3):
            own = [alone(side, row) for side in sides[kind]]
            places = [every[row : row + 1, : side.ids.shape[1]] for every, side in zip(hidden, own, strict=True)]
            parts = [
                model.embed(s.inputs, s.languages, s.input_lengths, p)[0] for s, p in zip(own, places, strict=True)
            ]
            x = torch.cat(parts, 1)
            memory = model.remember(x, torch.tensor([x.shape[1]]))
            states = model.masked_head(memory[0]).split([part.shape[1] for part in parts], 1)
            for side, where, found in zip(own, places, states, strict=True):
                masked.append(
                    side.weights[0] * F.cross_entropy(model.logits(found[where], side.modality), side.ids[where])
                )
                denoised.append(decoder_loss(model, memory, side, objectives.spans_of(side, where).ids[0].tolist()))
        expected = torch.stack(masked).mean(), torch.stack(denoised).mean()
        assert_close(objectives.recalled(model, sides[kind], hidden), expected)

    @pytest.mark.parametrize("kind", ["recognition", "speech-translation", "text-translation"])
    def test_forward_backward_and_ctc(self, kind, made, model, sides):
        expected = {"forward": 0, "backward": 0} | ({"ctc": 0} if kind == "recognition" else {})
        for row in range(3):
            source, target = (alone(side, row) for side in sides[kind])
            memory, reverse = objectives.encoded(model, source), objectives.encoded(model, target)
            expected["forward"] += decoder_loss(model, memory, target, target.ids[0].tolist()) / 3
            expected["backward"] += decoder_loss(model, reverse, source, source.ids[0].tolist()) / 3
            if kind == "recognition":
                scores = model.ctc_logits(memory[0])[0].log_softmax(-1)
                loss = F.ctc_loss(scores, target.ids[0], source.lengths, target.lengths, mu2slam.BLANK)
                expected["ctc"] += target.weights[0] * loss / 3
        losses = made[0].losses(kind, *sides[kind])
        assert losses.keys() == {*expected, "masked", "denoising"}
        assert_close({name: losses[name] for name in expected}, expected)
        assert (sides[kind][0].ids >= model.config.text_ids).all() == (kind != "text-translation")


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("speech", {"masked": 1, "denoising": 1}),
        ("text", {"masked": 1, "denoising": 1}),
        ("recognition", {"forward": 0.3, "ctc": 0.3, "backward": 0.1, "masked": 0.1, "denoising": 0.1}),
        ("speech-translation", {"forward": 0.3, "backward": 0.1, "masked": 0.1, "denoising": 0.1}),
        ("text-translation", {"forward": 1, "backward": 1, "masked": 0.1, "denoising": 0.1}),
    ],
)
def test_each_losss_weight_in_a_step(kind, weights, made, monkeypatch):
    recipe, batch = made
    found, original = {}, recipe.losses
    monkeypatch.setattr(recipe, "losses", lambda kind, *pair: found.setdefault(kind, original(kind, *pair)))
    sums = recipe(batch)
    slopes = torch.autograd.grad(sums["loss"] / sums["count"], list(found[kind].values()))
    assert dict(zip(found[kind], map(float, slopes), strict=True)) == pytest.approx(weights)


@pytest.mark.parametrize(
    ("kind", "loss", "reached"),
    [
        ("speech", "masked", {"subsampling", "masked_head"}),
        ("speech", "denoising", {"subsampling", "decoder"}),
        ("text", "masked", {"masked_head"}),
        ("text", "denoising", {"decoder"}),
        ("recognition", "forward", {"subsampling", "decoder"}),
        ("recognition", "backward", {"decoder"}),
        ("recognition", "ctc", {"subsampling", "ctc_head", "ctc_bias"}),
        ("speech-translation", "masked", {"subsampling", "masked_head"}),
        ("speech-translation", "denoising", {"subsampling", "decoder"}),
        ("text-translation", "forward", {"decoder"}),
        ("text-translation", "backward", {"decoder"}),
    ],
)
def test_which_weights_get_gradients(kind, loss, reached, made, model, sides):
    def part(name):
        return "shared" if "embedding" in name and "norm" not in name else name.removeprefix("encoder.").split(".")[0]

    source, target = [*sides[kind], None][:2]
    made[0].losses(kind, source, target)[loss].backward()
    for name, weight in model.named_parameters():
        assert (weight.grad is not None) == (part(name) in {"shared", "layers", "output", *reached}), name
    used = torch.cat([side.languages for side in (sides[kind][:1] if loss == "ctc" else sides[kind])])
    assert model.language_embedding.grad.any(1).nonzero()[:, 0].tolist() == used.unique().tolist()


def test_the_speech_tokenizer_is_the_contrastive_runs_nearest_entry_and_stays_frozen(options, tmp_path):
    train("mu2slam", tmp_path, **options, max_steps=2)
    model, head = zoo.load(tmp_path), zoo.checkpoint.files.read_tensors
    entries = head(Path(options["speech_tokenizer"], "pretraining.safetensors"))["quantizer.scores.weight"]
    assert torch.equal(model.speech_tokenizer.codebook, entries[:20])
    mels = torch.randn(2, 30, 80)
    distances = torch.cdist(stacked(mels, 4), F.normalize(entries[:20], dim=1))
    assert torch.equal(model.speech_ids(mels), model.config.text_ids + distances.argmin(-1))


def test_a_new_model_starts_at_the_frequencies_of_its_ids(model, sides):
    """So the first steps ask nothing of the encoder that is the same for every input."""
    for kind, uniform in (("text-translation", model.config.text_ids), ("recognition", model.config.speech_ids + 5)):
        source, target = sides[kind]
        plain = source._replace(weights=torch.ones(3))
        assert objectives.written(model, objectives.encoded(model, target), plain) < np.log(uniform)
    memory = objectives.encoded(model, sides["recognition"][0])[0]
    assert (model.ctc_logits(memory).softmax(-1)[..., mu2slam.BLANK] - 0.8).abs().max() < 0.1


def test_noise_replaces_its_share_with_near_neighbours(model):
    ids = torch.randint(model.config.text_ids, (100, 200))
    noisy = objectives.with_neighbours(model, ids, 0.06)
    changed = noisy != ids
    assert 0.05 < changed.float().mean() < 0.07 and min(ids[changed].min(), noisy[changed].min()) >= len(SPECIAL)
    table = F.normalize(model.decoder.embedding.weight[len(SPECIAL) : model.config.text_ids], dim=1)
    nearest = torch.cdist(table, table).argsort(1)[:, 1:6] + len(SPECIAL)
    assert (nearest[ids[changed] - len(SPECIAL)] == noisy[changed][:, None]).any(1).all()


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.01), (2, 1 / (1 + 99**0.5)), (100, 0.49)])
def test_languages_are_drawn_at_a_temperature(temperature, share):
    languages = (np.arange(1000) < 10).astype(int)
    mixture = Mixture(np.ones(1000), np.zeros(1000, int), languages, temperature, {0: 20}, 1, 0)
    assert np.mean(np.concatenate(list(itertools.islice(mixture, 500))) < 10) == pytest.approx(share, abs=0.005)


class TestStages:
    def kinds(self, options, tmp_path, processes=1, **more):
        recipe, corpus, _ = built("mu2slam", tmp_path, **options | {"max_steps": 4, "batch_size": 1} | more)
        steps = itertools.islice(recipe.plan(corpus, processes), 4)
        return recipe, [[KINDS[kind] for kind in recipe.kinds[step]] for step in steps]

    def test_pretraining_has_the_papers_batches_in_every_pass_of_every_process(self, options, tmp_path):
        _, steps = self.kinds(options, tmp_path, 2, accumulate=2)
        for own in (own for step in steps for rank in (0, 1) for own in np.split(np.array(step[rank::2]), 2)):
            assert Counter(own) == {
                "speech": 4, "text": 8, "recognition": 1, "speech-translation": 1, "text-translation": 1
            }  # fmt: skip

    @pytest.mark.parametrize("stage", ["direct", "gradual", "noisy"])
    def test_fine_tuning(self, stage, options, tmp_path):
        recipe, steps = self.kinds(options, tmp_path, stage=stage, task="speech-translation")
        first = ["recognition", "speech-translation", "text-translation", "labels"] if stage == "gradual" else steps[-1]
        assert steps == [first, first, ["speech-translation"], ["speech-translation"]]
        assert recipe.noise == (0.06 if stage == "noisy" else 0)

    def test_noise_changes_the_decoders_inputs_and_not_its_targets(self, model, sides, monkeypatch):
        (source, target), fed, wanted = sides["text-translation"], [], []
        monkeypatch.setattr(objectives, "_mean", lambda logits, ids, *_: wanted.append(ids))
        with model.decoder.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0])):
            for noise in (0, 1):
                objectives.written(model, objectives.encoded(model, source), target, noise)
        assert torch.equal(*wanted)
        assert torch.equal(fed[0] != fed[1], F.pad(length_mask(target.lengths, target.ids.shape[1]), (1, 0)))

    def test_a_later_run_adds_a_language_and_labels(self, options, tmp_path):
        train("mu2slam", tmp_path / "first", **options, max_steps=1)
        write_lines(
            tmp_path / "more.jsonl",
            {"text": "привет", "lang": "ru", "label": "hi"},
            {"text": "a", "lang": "FR-ca", "label": 7},
        )
        train("mu2slam", tmp_path / "then", init=tmp_path / "first", train=tmp_path / "more.jsonl", max_steps=1)
        first, then = zoo.load(tmp_path / "first"), zoo.load(tmp_path / "then")
        assert (then.config.languages, then.config.labels) == ((*first.config.languages, "ru"), ("7", "hi"))
        assert then.tokenizer.decode(then.tokenizer.encode("привет")) == "привет"
        assert torch.equal(then.speech_tokenizer.codebook, first.speech_tokenizer.codebook)

    @pytest.mark.parametrize(
        ("more", "message"),
        [
            ({"speech_tokenizer": ""}, "needs a new model and --speech-tokenizer"),
            ({"speech_tokenizer": "nowhere"}, "nowhere: is not a folder from `zoo-train contrastive`"),
            ({"model_options": {"subsampling": 8}}, "changes the frames"),
            ({"stage": "gradual"}, "needs the --task"),
            ({"task": "labels"}, "pre-training has no --task"),
            ({"mix": {"audio": 1}}, "--mix takes a whole number for any of speech, text"),
            ({"stage": "direct", "task": "labels", "mix": {"labels": 0}}, "has no examples of labels"),
            ({"init": "new-conformer-tiny"}, "which has new-mu2slam-small"),
        ],
    )
    def test_a_wrong_call(self, more, message, options, tmp_path):
        with pytest.raises(zoo.ZooError, match=message):
            train("mu2slam", tmp_path, **options | more, max_steps=1)


def test_covost_tables_give_three_tasks_in_the_languages_of_their_name(tmp_path):
    (tmp_path / "clips").symlink_to(Path(A).parent)
    table = tmp_path / "covost_v2.fr_zh-CN.train.tsv"
    table.write_text(
        f'path\tsentence\ttranslation\tclient_id\na.wav\t{TEXT_A}\t\\"开灯\\" 吧\tx\nb.wav\t{TEXT_B}\t闹钟\ty\n'
    )
    _, corpus, _ = built("mu2slam", tmp_path, **MU2SLAM, train=str(table), stage="direct")
    assert [example.target for example in corpus][:3] == [
        ("recognition", "fr", "", "fr", TEXT_A),
        ("speech-translation", "fr", "", "zh-CN", '"开灯" 吧'),
        ("text-translation", "fr", TEXT_A, "zh-CN", '"开灯" 吧'),
    ]


def test_lines_of_text_and_a_folder_for_each_language(options, tmp_path):
    (tmp_path / "lines.txt").write_bytes("\ufeffgrüß dich\r\n\r\nhallo".encode())
    shutil.copytree(Path(A).parent, tmp_path / "speech" / "fr", ignore=shutil.ignore_patterns("b.wav"))
    _, spoken, _ = built("mu2slam", tmp_path, **options | {"train": tmp_path / "speech"})
    assert [example.target[:2] for example in spoken] == [("speech", "fr")]
    _, written, _ = built("mu2slam", tmp_path, **options | {"train": tmp_path / "lines.txt", "language": "de"})
    assert [example.target[:3] for example in written] == [("text", "de", "grüß dich"), ("text", "de", "hallo")]


def test_a_recording_that_has_gone_bad_gives_way_to_one_of_its_kind(tmp_path):
    recipe, _, loader = built("mu2slam", tmp_path, **MU2SLAM, train=parallel_rows(tmp_path), stage="direct")
    (tmp_path / "0.wav").write_bytes(b"")
    (batch,) = loader[1, [np.arange(2)]]
    assert [target[0] for target in batch.targets] == [KINDS[kind] for kind in recipe.kinds[:2]] and batch.problems


def test_a_broken_run_ends_as_an_unbroken_one(options, tmp_path):
    unbroken = train("mu2slam", tmp_path / "unbroken", **options, max_steps=4)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        die_at(patch, Optimizer, "step", 2)
        train("mu2slam", tmp_path / "broken", **options, max_steps=4, save_minutes=0)
    assert train("mu2slam", tmp_path / "broken", **options, max_steps=4) == unbroken
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_fsdp_in_two_processes_goes_on_from_one_and_learns_the_same(options, rows, tmp_path):
    """The small preset. Masks are drawn in each process, so only fine-tuning can be compared."""
    options = options | {"model_options": {"dither": 0}, "stage": "direct", "dropout": 0, "mask_share": 0}
    options |= {"max_steps": 4, "evaluate_every": 2, "average": 2, "learning_rate": 1e-4, "dev": tmp_path / "dev.jsonl"}
    write_lines(options["dev"], *[{"text": "les", "lang": "fr", "label": "play_music"}] * 2)
    options["dev"] = str(options["dev"])
    train("mu2slam", tmp_path / "one", **options | {"batch_size": 2})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        die_at(patch, Optimizer, "step", 1)
        train("mu2slam", tmp_path / "two", **options | {"batch_size": 2, "save_minutes": 0})
    subprocess.run(command("mu2slam", tmp_path / "two", options | {"shard": True}, processes=2), check=True)
    assert_close(*([row["train"]["loss"] for row in history(tmp_path / name)] for name in ("one", "two")))
    for part in ("best", "averaged"):
        ours, theirs = (zoo.load(tmp_path / name / part).state_dict() for name in ("two", "one"))
        # A key's bias, and the constant part of its position, cancel in the softmax. Adam scales up their noise.
        kept = [name for name in ours if not name.endswith(("key.bias", "position.weight"))]
        assert_close(*({name: one[name] for name in kept} for one in (ours, theirs)), 2e-5)


@slow
def test_fsdp_pretrains_in_several_passes_with_recomputed_layers(options, tmp_path):
    options = options | {"max_steps": 2, "accumulate": 2, "recompute": True, "precision": "bfloat16", "shard": True}
    subprocess.run(command("mu2slam", tmp_path / "out", options, processes=2), check=True)
    assert history(tmp_path / "out")[0]["train"].keys() == {"loss", *PRETRAINING}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_full_size_takes_a_step_on_a_gpu(options, tmp_path):
    options = options | {"init": "new-mu2slam-characters", "model_options": {}, "precision": "bfloat16"}
    recipe, corpus, loader = built("mu2slam", tmp_path, **options)
    optimizer = Optimizer(recipe.cuda(), Processes(torch.device("cuda")))
    assert 0 < optimizer.step(loader[1, [next(iter(recipe.plan(corpus, 1)))]], 1)[1] < np.inf
