import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from conftest import ORACLE, REFERENCES, TEXT_B, B, assert_close, edit_json
from safetensors.torch import load_file, save_file
from torch import nn

import zoo
from zoo import CheckpointError
from zoo.checkpoint import cache, format, from_transformers

KEY = "hubert.encoder.layers.1.attention.k_proj.weight"


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


def assert_same_model(actual, expected):
    waveform = torch.randn(1, 4000)
    assert_close(actual.state_dict(), expected.state_dict(), 0)
    assert_close(actual(waveform), expected(waveform), 1e-5)


@pytest.fixture
def no_conversion(monkeypatch):
    return lambda: monkeypatch.setattr(from_transformers, "convert", lambda _: pytest.fail("converted again"))


class TestConversion:
    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({KEY: None}, f"missing tensors: {KEY}"),
            ({"lm_head.weight": None, "lm_head.bias": None}, "missing tensors: lm_head.weight"),
            ({"classifier.weight": torch.zeros(2)}, "unknown tensors: classifier.weight"),
            ({KEY: torch.zeros(32, 31)}, rf"{KEY} is float32 \[32, 31\], not float32 \[32, 32\]"),
            ({KEY: torch.zeros(32, 32, dtype=torch.int8)}, f"{KEY} is int8"),
            ({"hubert.encoder.pos_conv_embed.conv.weight_g": torch.ones(1, 1, 16)}, "unknown tensors: .*weight_g"),
        ],
    )
    def test_wrong_tensors_are_named(self, source, changes, message):
        edit_tensors(source, **changes)
        with pytest.raises(CheckpointError, match=message):
            zoo.load(source)

    @pytest.mark.parametrize(
        ("file", "name", "value"),
        [
            ("config.json", "model_type", "wavlm"),
            ("config.json", "model_type", None),
            ("config.json", "hidden_act", "relu"),
            ("config.json", "feat_extract_norm", "batch"),
            ("config.json", "conv_pos_batch_norm", True),
            ("config.json", "add_adapter", True),
            ("config.json", "adapter_attn_dim", 16),
            ("config.json", "rotary_positions", "yes"),
            ("config.json", "hidden_size", "32"),
            ("config.json", "num_hidden_layers", 10**6),
            ("config.json", "vocab_size", 60),
            ("config.json", "vocab_size", 30),
            ("config.json", "ctc_token_id", 99),
            ("preprocessor_config.json", "feature_size", 80),
            ("tokenizer_config.json", "tokenizer_class", "Wav2Vec2PhonemeCTCTokenizer"),
        ],
    )
    def test_unimplemented_options_are_named(self, source, file, name, value):
        edit_json(source / file, **{name: value})
        with pytest.raises(CheckpointError, match=name):
            zoo.load(source)

    @pytest.mark.parametrize("tokens", [{"ü": 38}, {"ü": 2}, {"a": 40}, {"fra": {"a": 1}}])
    def test_a_tokenizer_that_does_not_fit(self, source, tokens):
        edit_json(source / "vocab.json", **tokens)
        with pytest.raises(CheckpointError, match=r"vocab\.json"):
            zoo.load(source)

    @pytest.mark.parametrize("file", ["config.json", "vocab.json", "model.safetensors"])
    @pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, os.path.getsize(path) // 2)])
    def test_damaged_files_are_named(self, source, file, damage):
        damage(source / file)
        with pytest.raises(CheckpointError, match=file):
            zoo.load(source)

    def test_a_blank_that_spells_something(self, source):
        edit_json(source / "config.json", ctc_token_id=None, pad_token_id=33)
        with pytest.raises(CheckpointError, match="pad_token_id = 33"):
            zoo.load(source)

    def test_nan_weights_give_no_empty_transcript(self, source):
        edit_tensors(source, **{"lm_head.bias": torch.full((38,), torch.nan)})
        with pytest.raises(zoo.AudioError, match="the model gives NaN"):
            zoo.ASR.load(source)(B)

    def test_the_mask_embedding_may_be_absent(self, source):
        edit_tensors(source, **{"hubert.masked_spec_embed": None})
        assert zoo.ASR.load(source)(B).text == TEXT_B

    def test_half_precision_weights(self, source):
        edit_tensors(source, **{name: x.half() for name, x in load_file(source / "model.safetensors").items()})
        assert zoo.ASR.load(source)(B).text == TEXT_B

    def test_sharded_pickles(self, source, model):
        tensors = load_file(source / "model.safetensors")
        shards = {name: f"part{index % 2}.bin" for index, name in enumerate(tensors)}
        for shard in set(shards.values()):
            torch.save({name: x for name, x in tensors.items() if shards[name] == shard}, source / shard)
        (source / "model.safetensors").unlink()
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
        assert_same_model(zoo.load(source), model)

        edit_json(source / "pytorch_model.bin.index.json", weight_map={KEY: "../part0.bin"})
        with pytest.raises(CheckpointError, match="same folder"):
            zoo.load(source)

    def test_a_pickle_runs_no_code(self, source, tmp_path):
        class Payload:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "ran"),)

        (source / "model.safetensors").unlink()
        torch.save({"weight": Payload()}, source / "pytorch_model.bin")
        with pytest.raises(CheckpointError, match=r"pytorch_model\.bin"):
            zoo.load(source)
        assert not (tmp_path / "ran").exists()

    def test_an_encoder_cannot_transcribe(self):
        with pytest.raises(CheckpointError, match="no CTC head"):
            zoo.ASR.load(REFERENCES / "hubert_layers" / "bare" / "checkpoint")

    def test_loading_leaves_the_random_state_alone(self, source):
        state = torch.get_rng_state()
        zoo.ASR.load(source)
        assert torch.equal(torch.get_rng_state(), state)


class TestSaving:
    def test_format_version_1_opens(self, model):
        stored = zoo.load(REFERENCES / "format_1")
        assert_same_model(stored, model)
        assert (stored.vocabulary, stored.config, stored.encoder.config) == (
            model.vocabulary, model.config, model.encoder.config
        )  # fmt: skip

    def test_a_newer_format_is_refused(self, model, tmp_path):
        zoo.save(model, tmp_path)
        edit_json(tmp_path / "config.json", format_version=2)
        with pytest.raises(CheckpointError, match="version 2"):
            zoo.load(tmp_path)

    def test_a_packed_model(self, asr, model, tmp_path):
        zoo.save(asr.model, tmp_path)
        assert_same_model(zoo.load(tmp_path), model)

    def test_an_encoder_alone(self, model, tmp_path):
        zoo.save(model.encoder, tmp_path)
        assert_same_model(zoo.load(tmp_path), model.encoder)

    def test_a_changed_model_over_the_folder_it_came_from(self, model, tmp_path):
        zoo.save(model, tmp_path)
        model = zoo.load(tmp_path)
        del model.encoder.layers[1:], model.interface[2]
        model.interface[1].weight = model.interface[0].weight
        model.output, model.vocabulary = nn.Linear(32, 3), zoo.Vocabulary(("-", "|", "x"))
        model.encoder.norm.weight.data *= 2
        zoo.save(model, tmp_path)
        assert_same_model(zoo.load(tmp_path), model)
        assert zoo.load(tmp_path).vocabulary == model.vocabulary

    @pytest.mark.parametrize("make", [nn.ReLU, nn.PReLU, lambda: nn.GELU("tanh")])
    def test_custom_modules_never_load_as_the_original(self, model, tmp_path, make):
        other = zoo.load(ORACLE / "checkpoint")
        for each in (model, other):
            each.encoder.layers[0].feed_forward.activation = make()
        model.output.bias.data += 1
        zoo.save(model, tmp_path)
        with pytest.raises(CheckpointError, match=r"encoder\.layers\.0\.feed_forward\.activation.*into="):
            zoo.load(tmp_path)
        assert_same_model(zoo.load(tmp_path, into=other), model)

    def test_into_must_be_built_as_the_saved_model_was(self, model, tmp_path):
        model.encoder.layers[0].feed_forward.activation = nn.ReLU()
        zoo.save(model, tmp_path)
        with pytest.raises(CheckpointError, match=r"differs from yours in .*activation"):
            zoo.load(tmp_path, into=zoo.load(ORACLE / "checkpoint"))

    def test_any_module_at_all(self, tmp_path):
        zoo.save(saved := nn.Sequential(nn.Linear(2, 3)), tmp_path)
        assert_close(zoo.load(tmp_path, into=nn.Sequential(nn.Linear(2, 3))).state_dict(), saved.state_dict(), 0)

    @pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
    def test_wrappers_are_left_behind(self, model, tmp_path, wrap):
        zoo.save(wrap(model), tmp_path)
        assert_same_model(zoo.load(tmp_path), model.cpu())

    def test_a_loaded_model_is_free_of_its_file(self, model, tmp_path):
        zoo.save(model, tmp_path)
        loaded, path = zoo.load(tmp_path), tmp_path / "model.safetensors"
        path.write_bytes(bytes(path.stat().st_size))
        assert_same_model(loaded, model)

    def test_a_save_cut_short_loads_no_mixture_and_can_be_repeated(self, model, tmp_path):
        zoo.save(model, tmp_path)
        old_weights = (tmp_path / "model.safetensors").read_bytes()
        model.vocabulary = zoo.Vocabulary(model.vocabulary.tokens[::-1])
        zoo.save(model, tmp_path)
        (tmp_path / "model.safetensors").write_bytes(old_weights)
        with pytest.raises(CheckpointError, match="different models"):
            zoo.load(tmp_path)
        zoo.save(model, tmp_path)
        assert zoo.load(tmp_path).vocabulary == model.vocabulary

    def test_a_head_that_does_not_fit_its_vocabulary(self, model, tmp_path):
        model.output = nn.Linear(32, 3)
        with pytest.raises(CheckpointError, match="3 classes"):
            zoo.save(model, tmp_path)

    def test_a_foreign_checkpoint_is_not_overwritten(self, model, source):
        with pytest.raises(CheckpointError, match="another"):
            zoo.save(model, source)
        assert (source / "model.safetensors").read_bytes() == (ORACLE / "checkpoint/model.safetensors").read_bytes()

    def test_a_full_disk_leaves_the_old_checkpoint(self, model, tmp_path, monkeypatch):
        def fill(tensors, path, metadata):
            path.write_bytes(b"half")
            raise OSError(28, "No space left on device")

        zoo.save(model, tmp_path)
        monkeypatch.setattr(format, "save_file", fill)
        with pytest.raises(CheckpointError, match="No space"):
            zoo.save(model.encoder, tmp_path)
        assert_same_model(zoo.load(tmp_path), model)
        assert len(os.listdir(tmp_path)) == 3


class TestCache:
    @pytest.fixture(autouse=True)
    def empty_cache(self, tmp_path, monkeypatch):
        monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "cache"))

    def entries(self):
        return list(cache.root().glob("*/*"))

    def test_converts_once(self, source, no_conversion):
        first = zoo.load(source)
        no_conversion()
        assert_same_model(zoo.load(source), first)

    def test_changing_a_loaded_weight_leaves_the_cache_alone(self, source):
        zoo.load(source).output.weight.data.zero_()
        assert zoo.load(source).output.weight.any()

    def test_notices_a_change_that_keeps_size_and_time(self, source):
        zoo.load(source)
        before = (source / "model.safetensors").stat()
        edit_tensors(source, **{"lm_head.bias": torch.ones(38)})
        os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
        assert zoo.load(source).output.bias.eq(1).all()
        assert len(self.entries()) == 1

    def test_mends_a_damaged_entry(self, source):
        zoo.load(source)
        os.truncate(self.entries()[0] / "model.safetensors", 100)
        assert zoo.ASR.load(source)(B).text == TEXT_B

    def test_survives_a_kill(self, source):
        script = "import os, sys, zoo; os.fsync = lambda _: os._exit(9); zoo.load(sys.argv[1])"
        assert subprocess.run([sys.executable, "-c", script, source]).returncode == 9
        assert [entry.name for entry in self.entries()] == ["converting"]
        assert zoo.ASR.load(source)(B).text == TEXT_B
        assert len(self.entries()) == 1

    def test_processes_at_once_convert_once(self, source):
        script = (
            "import sys, time, zoo; from zoo.checkpoint import from_transformers as f; convert = f.convert;"
            "f.convert = lambda folder: print('converting') or time.sleep(1) or convert(folder);"
            "print(zoo.load(sys.argv[1]).output.out_features)"
        )
        runs = [subprocess.Popen([sys.executable, "-c", script, source], stdout=subprocess.PIPE) for _ in range(3)]
        assert sorted(b"".join(run.communicate()[0] for run in runs).split()) == [b"38", b"38", b"38", b"converting"]

    def test_an_unusable_cache_is_named(self, source, monkeypatch):
        monkeypatch.setenv("ZOO_CACHE", str(source / "config.json"))
        with pytest.raises(CheckpointError, match="ZOO_CACHE"):
            zoo.load(source)

    def test_a_hub_model_needs_the_hub_only_for_a_new_commit(self, source, tmp_path, monkeypatch, no_conversion):
        repo = tmp_path / "hub" / "models--owner--tiny"
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))

        def publish(commit):
            shutil.copytree(source, repo / "snapshots" / commit)
            (repo / "refs").mkdir(exist_ok=True)
            (repo / "refs" / "main").write_text(commit)
            monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: repo / "snapshots" / commit)

        publish("a" * 40)
        assert not zoo.load("owner/tiny").output.bias.eq(1).any()
        edit_tensors(source, **{"lm_head.bias": torch.ones(38)})
        publish("b" * 40)
        assert zoo.load("owner/tiny").output.bias.eq(1).all()

        no_conversion()
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("used the network"))
        assert zoo.load("owner/tiny").output.bias.eq(1).all()
        shutil.rmtree(repo)
        assert zoo.load("owner/tiny").output.bias.eq(1).all()
