"""The network, its converter and its tokenizer, against a tiny model saved by transformers and the real ones."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
from conftest import REFERENCES, SAMPLE, SLOW, TEXT_A, WHISPER, A, B, assert_close, downloaded, edit_json
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import zoo
from zoo.checkpoint.from_transformers.whisper import their_name
from zoo.models.heads import CTC, Classifier, Seq2Seq
from zoo.models.transformer import TransformerConfig
from zoo.models.whisper import BASE, SMALL, TINY, Whisper, WhisperEncoder
from zoo.tasks.whisper_prompts import Prompts
from zoo.testing import assert_same, record

EXPECTED = load_file(WHISPER / "expected.safetensors")
REAL = json.loads((REFERENCES / "whisper_real.json").read_bytes())


@pytest.fixture
def whisper():
    return zoo.load(WHISPER / "checkpoint")


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(WHISPER / "checkpoint", tmp_path / "source")


@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_every_layer(whisper, packed):
    expected = {name: x[None] for name, x in EXPECTED.items() if name.startswith(("encoder", "decoder"))}
    expected |= {"encoder.features": EXPECTED["features"][None], "output": EXPECTED["logits"]}
    model = zoo.runtime.pack(whisper) if packed else whisper
    found = record(model, zoo.audio.read(A)[None], EXPECTED["target"], layers=expected)
    assert len(found) == 6
    assert_same(found, expected)


def test_every_gradient(whisper):
    whisper(zoo.audio.read(A)[None], EXPECTED["target"]).square().mean().backward()
    for name, parameter in whisper.named_parameters():
        assert_close(parameter.grad, EXPECTED[f"grad.{their_name(name)}"])


def test_a_new_encoder_has_the_originals_positions(whisper):
    assert_close(WhisperEncoder(whisper.config).positions, whisper.encoder.positions)


@pytest.mark.parametrize(("config", "millions"), [(TINY, 37.18), (BASE, 71.83), (SMALL, 240.58)])
def test_presets(config, millions):
    with torch.device("meta"):
        assert round(sum(weight.numel() for weight in Whisper(config).parameters()) / 1e6, 2) == millions


@given(lengths=st.lists(st.integers(0, 96_000), min_size=2, max_size=3), silence=st.sampled_from([None, 0, 1, 100]))
@torch.no_grad()
def test_batched_equals_alone(whisper, lengths, silence):
    waveform = torch.randn(len(lengths), max(lengths))
    memory, mask = whisper.encode(waveform, torch.tensor(lengths), silence)
    for row, length in enumerate(lengths):
        assert_close(memory[row, mask[row]], whisper.encode(waveform[row : row + 1, :length], None, silence)[0][0])


@torch.no_grad()
def test_cached_equals_uncached_and_a_lent_memory_is_left_alone(whisper):
    memory, target = whisper.encode(torch.randn(3, 9000)), EXPECTED["target"].expand(3, -1)
    whole = zoo.runtime.pack(whisper).decoder(target, *memory, cache := zoo.Cache())
    cache.afresh().keep_rows([2, 1])
    cache = cache.afresh()
    assert_close(torch.cat([whisper.decoder(ids, *memory, cache) for ids in target.split(1, 1)], 1), whole)


def test_its_encoder_fits_every_head_and_is_saved_with_it(whisper, tmp_path):
    encoder = WhisperEncoder(replace(whisper.config, silence=0))
    heads = [
        CTC(encoder, zoo.Vocabulary(("-", "|", "a"))),
        Classifier(encoder, ["en", "fr"]),
        Seq2Seq(encoder, TransformerConfig(dim=16, heads=2, depth=1, inner_dim=8)),
    ]
    for number, head in enumerate(heads):
        zoo.save(head, tmp_path / str(number))
        assert_close(zoo.load(tmp_path / str(number)).state_dict(), head.state_dict(), 0)
    long = torch.randn(16_000 * 20)  # more than this encoder takes at once
    assert zoo.ASR(heads[0])(long, sample_rate=16_000).words[-1].end <= 20
    assert zoo.LangID(heads[1])(long, sample_rate=16_000).language in ("en", "fr")
    assert zoo.Features(whisper, [1])(long, sample_rate=16_000)["layer_1"].shape == (1000, 32)


def test_saving_keeps_the_tie_the_tokens_and_changes(whisper, tmp_path):
    del whisper.encoder.layers[1], whisper.decoder.layers[1]
    zoo.save(whisper, tmp_path)
    loaded = zoo.load(tmp_path)
    assert loaded.output.weight is loaded.decoder.embedding.weight and loaded.tokenizer == whisper.tokenizer
    assert zoo.ASR(loaded)(B) == zoo.ASR(whisper)(B)

    whisper.output.weight = torch.nn.Parameter(torch.randn_like(whisper.output.weight))
    zoo.save(whisper, tmp_path)
    assert_close(zoo.load(tmp_path).state_dict(), whisper.state_dict(), 0)


def test_format_1_still_opens():
    assert zoo.ASR.load(REFERENCES / "format_1_whisper", device="cpu")(A).text == TEXT_A


def test_older_files_convert_alike(whisper, source):
    pipeline = json.loads((source / "tokenizer.json").read_bytes())
    (source / "vocab.json").write_text(json.dumps(pipeline["model"]["vocab"]))
    (source / "added_tokens.json").write_text(json.dumps({t["content"]: t["id"] for t in pipeline["added_tokens"]}))
    tensors = load_file(source / "model.safetensors")
    torch.save(
        tensors | {"proj_out.weight": tensors["model.decoder.embed_tokens.weight"]}, source / "pytorch_model.bin"
    )
    for name in ("tokenizer.json", "model.safetensors"):
        (source / name).unlink()
    loaded = zoo.load(source)
    assert (loaded.tokenizer, loaded.config) == (whisper.tokenizer, whisper.config)
    assert_close(loaded.state_dict(), whisper.state_dict(), 0)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"scale_embedding": True}, "scale_embedding"),
        ("config.json", {"activation_function": "relu"}, "activation_function"),
        ("config.json", {"decoder_ffn_dim": 7}, "decoder_ffn_dim"),
        ("config.json", {"encoder_layers": 3}, "missing tensors"),
        ("generation_config.json", {"alignment_heads": [[1]]}, "alignment head"),
        ("generation_config.json", {"suppress_tokens": "x"}, "suppress_tokens"),
        ("tokenizer.json", {"added_tokens": []}, r"tokenizer\.json: not Whisper's"),
    ],
)
def test_conversion_is_strict(source, file, changes, message):
    edit_json(source / file, **changes)
    with pytest.raises(zoo.CheckpointError, match=message):
        zoo.load(source)


def test_with_no_tokenizer_it_loads_but_does_not_transcribe(source):
    (source / "tokenizer.json").unlink()
    assert zoo.load(source).tokenizer is None
    with pytest.raises(zoo.CheckpointError, match="save the tokenizer"):
        zoo.ASR.load(source)


def test_nan_is_an_error(source):
    tensors = load_file(source / "model.safetensors")
    tensors["model.encoder.conv1.bias"][0] = torch.nan
    save_file(tensors, source / "model.safetensors")
    for task in (zoo.ASR, zoo.LangID):
        with pytest.raises(zoo.AudioError, match="NaN"):
            task.load(source, device="cpu")(A)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision(precision):
    assert zoo.ASR.load(WHISPER / "checkpoint", device="cpu", precision=precision)(A).text == TEXT_A


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda():
    assert zoo.ASR.load(WHISPER / "checkpoint", device="cuda")([A, B], beam=2)[0].text == TEXT_A


@given(text=st.text())
def test_any_text_survives_the_tokenizer(whisper, text):
    assert whisper.tokenizer.decode(whisper.tokenizer.encode(text)) == text


@torch.no_grad()
def assert_same_as_transformers(asr, path, expected):
    """The ids are those of the plain search, as the transcript's text shows."""
    model, searched = asr.model, []
    with pytest.MonkeyPatch.context() as patch:
        search = zoo.tasks.whisper_reader.search
        patch.setattr(
            zoo.tasks.whisper_reader, "search", lambda *a, **k: searched.append(search(*a, **k)) or searched[-1]
        )
        result = asr(path)
    ids = [*Prompts(model).transcribe(result.language), *searched[0][0][0].ids]
    assert hashlib.sha256(repr(ids).encode()).hexdigest()[:12] == expected["ids"]
    assert result.text == model.tokenizer.decode(ids).strip()
    logits = model(zoo.audio.read(path)[None], torch.tensor([ids]))[0, :: len(ids) // 2, ::10_000].flatten()
    assert_close(logits, torch.tensor(expected["logits"]), 1e-3)


@pytest.mark.parametrize("name", ["whisper-tiny", "whisper-base", "whisper-tiny.en"])
def test_real_weights_on_the_sample(name):
    asr, expected = downloaded(zoo.ASR, f"openai/{name}"), REAL[name]["command.wav"]
    assert_same_as_transformers(asr, SAMPLE, expected)
    assert asr(SAMPLE, beam=4).text == expected["beam"].strip()
    if name.endswith(".en"):
        assert {text: asr.model.tokenizer.encode(text) for text in REAL["tokenizer"]} == REAL["tokenizer"]
        with pytest.raises(zoo.ZooError, match="only English"):
            zoo.LangID(asr.model)


def test_real_weights_on_fleurs(real_whisper, data):
    clips = {name: expected for name, expected in REAL["whisper-base"].items() if name.endswith(".ogg")}
    assert len(clips) == 33
    for name, expected in list(clips.items())[:: 1 if SLOW else 12]:
        assert_same_as_transformers(real_whisper, data / "multilingual" / "fleurs" / name, expected)
