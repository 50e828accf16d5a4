"""Our numbers against those that NeMo stored, and converting its files. See references/README.md."""

import http.server
import io
import json
import os
import pickle
import shutil
import tarfile
import threading
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml
from conftest import REFERENCES, B, assert_close, nemo_clip, nemo_file
from nemo_outputs import our_outputs, searched
from safetensors.torch import load_file

import zoo
from zoo.models.conformer import Conformer
from zoo.testing import assert_same

VARIANTS = sorted(Path(os.environ.get("ZOO_TEST_NEMO_REFERENCES", REFERENCES / "nemo_variants")).iterdir())
plain_and_packed = pytest.mark.parametrize("prepare", [lambda model: model, zoo.runtime.pack], ids=["plain", "packed"])


def repacked(name, path, config=lambda config: None, weights=lambda weights: None, extra=(), mode="w"):
    """A copy of an oracle, after these have edited its config and its weights."""
    with tarfile.open(nemo_file(name)) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    options, tensors = (
        yaml.safe_load(files["./model_config.yaml"]),
        torch.load(io.BytesIO(files["./model_weights.ckpt"])),
    )
    config(options), weights(tensors), torch.save(tensors, stored := io.BytesIO())
    files |= {
        "./model_config.yaml": yaml.safe_dump(options).encode(),
        "./model_weights.ckpt": stored.getvalue(),
        **dict(extra),
    }
    with tarfile.open(path, mode) as archive:
        for member, content in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@plain_and_packed
@pytest.mark.parametrize("clip", "ab")
@pytest.mark.parametrize(
    ("name", "rules"),
    [("ctc", ""), ("langid", ""), ("slu", ""), ("slu_v2", ""), ("ctc", "v2."), ("langid", "v2."), ("slu", "v2.")],
)
@torch.no_grad()
def test_every_tensor_of_the_oracles(name, rules, clip, prepare, tmp_path):
    path = (
        repacked(name, tmp_path / "m.nemo", lambda c: c.update(nemo_version="2.5.0rc0")) if rules else nemo_file(name)
    )
    model, waveform = prepare(zoo.load(path)), zoo.audio.read(nemo_clip(name, clip))
    stored = load_file(nemo_file(name).with_name("expected.safetensors"))
    expected = {key.rpartition(".")[2]: x for key, x in stored.items() if key.startswith(f"{rules}{clip}.")}
    expected.pop("decoder_input_ids", None)

    inputs = torch.cat([stored.get(f"{clip}.decoder_input_ids", torch.zeros(0)).long(), torch.tensor([2])])
    found = our_outputs(model, waveform, {"beam_1": inputs})
    features, frames = model.encoder.features(waveform[None], torch.tensor([len(waveform)]))
    found["features"] = features[0, : frames[0]]
    assert len(expected) >= 2
    assert_same(found, expected)


@pytest.mark.parametrize("name", ["slu", "slu_v2"])
@pytest.mark.parametrize("clip", "ab")
@torch.no_grad()
def test_the_oracles_greedy_and_beam_ids(name, clip):
    facts = json.loads(nemo_file(name).with_name("expected.json").read_bytes())
    slu, case = zoo.SLU.load(nemo_file(name), device="cpu"), facts["inputs"][clip]
    for expected in [case["greedy"], *(beam for beam in case["beam"] if not beam["len_pen"])]:
        beam = expected.get("beam_size", 1)
        assert searched(slu.model, zoo.audio.read(nemo_clip(name, clip)), beam) == expected["ids"]
        assert slu(nemo_clip(name, clip), beam=beam, unconstrained=True).raw == expected["text"]
        valid = slu(nemo_clip(name, clip), beam=beam).raw
        assert "'entities': [" in valid and valid.endswith("]}")
        assert valid == expected["text"] or "'entities': [" not in expected["text"]  # some of NeMo's are broken
    for case in facts["tokenizer_cases"]:
        assert slu.model.tokenizer.encode(case["text"]) == case["ids"]


@pytest.mark.parametrize(
    ("name", "task", "field", "fact"), [("ctc", zoo.ASR, "text", "text"), ("langid", zoo.LangID, "language", "label")]
)
def test_the_oracles_answers(name, task, field, fact):
    facts = json.loads(nemo_file(name).with_name("expected.json").read_bytes())["inputs"]
    loaded = task.load(nemo_file(name))
    loaded.min_fill = 0  # so that the two share a batch
    found = loaded([nemo_clip(name, clip) for clip in "ab"], batch_size=2)
    assert [getattr(result, field) for result in found] == [facts[clip][fact] for clip in "ab"]


@plain_and_packed
@pytest.mark.parametrize("folder", VARIANTS, ids=lambda folder: folder.name)
def test_other_sizes_and_options(folder, prepare):
    model, stored, samples = (
        prepare(zoo.load(folder / "model.nemo")),
        load_file(folder / "expected.safetensors"),
        zoo.audio.read(B),
    )
    for length in {int(key.partition(".")[0]) for key in stored}:
        expected = {key.partition(".")[2]: x for key, x in stored.items() if key.startswith(f"{length}.")}
        assert_same(our_outputs(model, samples[:length], expected), expected)


def test_a_new_front_end_has_nemos_window_and_filters():
    loaded = zoo.load(nemo_file("ctc")).encoder
    assert_close(Conformer(loaded.config).features.state_dict(), loaded.features.state_dict(), 1e-6)


def test_labels_and_characters_are_read_as_text():
    assert zoo.load(REFERENCES / "nemo_variants/mean_pooling/model.nemo").labels == ("no", "en", "sv")
    vocabulary = zoo.load(REFERENCES / "nemo_variants/characters/model.nemo").vocabulary
    assert "".join(map(vocabulary.spell, range(7))) == " abny'"


def test_layers_stored_beyond_the_configs_are_left_out(tmp_path):
    path = repacked("langid", tmp_path / "m.nemo", lambda config: config["encoder"].update(n_layers=1))
    assert len(zoo.load(path).encoder.layers) == 1


def test_a_users_subclass_converts(tmp_path):
    path = repacked("ctc", tmp_path / "m.nemo", lambda config: config.update(target="__main__.MyModel"))
    assert zoo.ASR.load(path)(nemo_clip("ctc", "a")).text == "wake me at five"


def test_gzip_loads_and_nothing_is_unpacked(tmp_path):
    (tmp_path / "in").mkdir()
    path = repacked("ctc", tmp_path / "in" / "m.nemo", extra={"../out.txt": b"x"}, mode="w:gz")
    assert (
        zoo.ASR.load(path)(nemo_clip("ctc", "a")).text
        == zoo.ASR.load(path.parent)(nemo_clip("ctc", "a")).text
        == "wake me at five"
    )
    assert [file.name for file in tmp_path.rglob("*.*")] == ["m.nemo"]


def test_a_changed_file_is_converted_again(tmp_path):
    zoo.load(path := repacked("ctc", tmp_path / "m.nemo"))
    repacked("ctc", path, weights=lambda weights: weights["decoder.decoder_layers.0.bias"].zero_())
    assert not zoo.load(path).output.bias.any()


@pytest.mark.parametrize(
    ("name", "section", "changes", "message"),
    [
        ("ctc", "encoder", {"self_attention_model": "abs_pos"}, "encoder.self_attention_model = 'abs_pos'"),
        ("ctc", "encoder", {"att_context_size": [70, 13]}, r"encoder.att_context_size = \[70, 13\]"),
        ("ctc", "encoder", {"causal_downsampling": True}, "encoder.causal_downsampling"),
        ("ctc", "encoder", {"conv_context_size": "causal"}, "encoder.conv_context_size"),
        ("ctc", "encoder", {"subsampling": "vggnet"}, "encoder.subsampling = 'vggnet'"),
        ("ctc", "encoder", {"_target_": "a.ConvASREncoder"}, "ConvASREncoder is not implemented"),
        ("ctc", "encoder", {"n_layers": 3}, r"missing tensors: encoder\.layers\.2"),
        ("ctc", "encoder", {"n_layers": 10**6}, "n_layers = 1000000"),
        ("ctc", "encoder", {"d_model": "${model.width}"}, "a value of the wrong kind"),
        ("ctc", "preprocessor", {"normalize": "all_features"}, "preprocessor.normalize"),
        ("ctc", "preprocessor", {"exact_pad": True}, "preprocessor.exact_pad"),
        ("ctc", "preprocessor", {"pad_to": "max"}, "pad_to = 'max'"),
        ("ctc", "tokenizer", {"type": "wpe"}, "tokenizer.type = 'wpe'"),
        ("ctc", "decoder", {"_target_": "a.RNNTDecoder"}, "the decoder RNNTDecoder is not implemented"),
        ("langid", "decoder", {"pool_mode": "attention"}, "decoder.pool_mode = 'attention'"),
        ("langid", "train_ds", {"labels": ["en"]}, "1 labels for 7 classes"),
        ("slu", "classifier", {"num_layers": 2}, "classifier.num_layers = 2"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, section, changes, message):
    path = repacked(name, tmp_path / "m.nemo", lambda config: (config[section] if section else config).update(changes))
    with pytest.raises(zoo.CheckpointError, match=rf"m\.nemo: .*{message}"):
        zoo.load(path)


@pytest.mark.parametrize("member", ["./model_weights.ckpt", "./model_config.yaml"])
def test_a_file_runs_no_code(tmp_path, member):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload = (
        pickle.dumps(Payload(), 2)
        if "ckpt" in member
        else f"!!python/object/apply:os.mkdir ['{tmp_path}/ran']".encode()
    )
    with pytest.raises(zoo.CheckpointError, match=member[2:]):
        zoo.load(repacked("ctc", tmp_path / "m.nemo", extra={member: payload}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [0, 100, 300_000])
def test_a_file_cut_short_is_named(tmp_path, size):
    (tmp_path / "m.nemo").write_bytes(nemo_file("ctc").read_bytes()[:size])
    with pytest.raises(zoo.CheckpointError, match=r"m\.nemo: .*cut short"):
        zoo.load(tmp_path / "m.nemo")


def test_a_missing_file_is_not_taken_for_a_hub_id():
    with pytest.raises(zoo.CheckpointError, match=r"not a folder, a \.nemo file"):
        zoo.load("models/typo.nemo")


def test_from_the_hub(tmp_path, monkeypatch):
    (snapshot := tmp_path / ("a" * 40)).mkdir()

    def download(repo, revision, allow_patterns):
        if "*.nemo" in allow_patterns:
            shutil.copy(nemo_file("langid"), snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert "fr" in zoo.load("owner/languages").labels
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("used the network"))
    assert "fr" in zoo.load("owner/languages").labels


def test_from_an_address_once(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=REFERENCES)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/nemo_langid"
        assert "fr" in zoo.load(f"{address}/model.nemo").labels
        with pytest.raises(zoo.CheckpointError, match=r"other\.nemo: cannot be downloaded: .*404"):
            zoo.load(f"{address}/other.nemo")
        server.shutdown()
    assert "fr" in zoo.load(f"{address}/model.nemo").labels
