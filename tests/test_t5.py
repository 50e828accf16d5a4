import copy
import json
import pickle
from dataclasses import replace

import pytest
import torch
from conftest import MT5, REFERENCES, TAGGING, assert_close, edit_json
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import zoo
from zoo.models.t5 import MT5_BASE, T5

ORIGINAL = REFERENCES / "t5_layers" / "original" / "checkpoint"
TEXT = "Annotate: mets l'alarme à sept heures"
SOURCE, TARGET = torch.arange(3, 23)[None], torch.arange(30, 40)[None]


def edit_weights(folder, edit):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@given(steps=st.lists(st.integers(1, 40), min_size=1, max_size=6), packed=st.booleans())
@torch.no_grad()
def test_cached_equals_uncached(steps, packed):
    model = zoo.load(MT5 / "checkpoint")
    target, memory = torch.randint(400, (2, sum(steps))), model.encode(torch.randint(400, (2, 9)), [9, 4])
    expected, cache = model.decode(target, *memory), zoo.Cache()
    model = zoo.runtime.pack(model) if packed else model
    assert_close(torch.cat([model.decode(ids, *memory, cache) for ids in target.split(steps, 1)], 1), expected)


@given(lengths=st.lists(st.integers(1, 300), min_size=2, max_size=3), packed=st.booleans())
@torch.no_grad()
def test_batched_equals_alone(lengths, packed):
    model = zoo.runtime.pack(zoo.load(ORIGINAL)) if packed else zoo.load(ORIGINAL)
    source, target = torch.randint(128, (len(lengths), max(lengths))), torch.randint(128, (len(lengths), lengths[0]))
    together = model(source, target, lengths)
    for row, length in enumerate(lengths):
        assert_close(together[row], zoo.load(ORIGINAL)(source[None, row, :length], target[None, row])[0])


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@torch.no_grad()
def test_half_precision_is_finite_and_close_when_the_stream_outgrows_float16(t5, precision):
    for name, weight in t5.named_parameters():  # the norms cancel this, so the function stays the same
        if name.endswith(("down.weight", "attention.output.weight", "embedding.weight")):
            weight *= 3e4 if "embedding" not in name else 1e4
        if name.endswith("feed_forward_norm.weight"):
            weight *= 300
    expected, peaks = t5(SOURCE, TARGET), []
    t5.encoder.layers[0].register_forward_hook(lambda _, __, x: peaks.append(x.abs().max()))
    found = zoo.runtime.place(t5, "cpu", precision)(SOURCE, TARGET)
    assert peaks[0] > 1e6
    assert (found - expected).abs().max() < {"float16": 0.01, "bfloat16": 0.1}[precision] * expected.abs().max()


def test_attention_weights_include_the_position_bias_and_the_masks(t5):
    attention, seen = t5.decoder.layers[1].attention, {}
    attention.attend.register_forward_hook(lambda _, inputs, context: seen.update(value=inputs[2], context=context))
    with zoo.layers.attention_weights(t5) as weights:
        t5(SOURCE, TARGET, [12])
    assert_close(weights["decoder.layers.1.attention"] @ seen["value"], seen["context"])
    assert not weights["decoder.layers.1.attention"].triu(1).any()
    assert not weights["decoder.layers.0.cross_attention"][..., 12:].any()


@pytest.mark.parametrize("change", ["weight", "repacked", "hook", "bias", "copy"])
@torch.no_grad()
def test_a_change_to_a_packed_projection_takes_effect_in_a_step(t5, change):
    def step(model):
        return model.decode(TARGET[:, :1].expand(5, -1), *model.encode(SOURCE.expand(5, -1)), zoo.Cache())

    packed = zoo.runtime.pack(copy.deepcopy(t5))
    assert_close(step(packed), step(t5))
    packed = copy.deepcopy(packed) if change == "copy" else packed
    for model in (t5, packed):
        attention = model.decoder.layers[0].attention
        if change == "hook":
            attention.value.register_forward_hook(lambda _, __, x: -x)
        elif change == "bias":
            attention.value.bias = torch.nn.Parameter(torch.ones(24))
        else:
            attention.value.weight.neg_()
    if change in ("repacked", "bias"):
        zoo.runtime.pack(packed)
    assert_close(step(packed), step(t5))


def test_mt5_base_has_the_published_size():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in T5(MT5_BASE).parameters()) == 582_401_280


def test_a_new_model_learns_to_copy(t5):
    model = T5(replace(t5.config, vocabulary_size=12, dropout=0.0))
    optimizer, source = torch.optim.Adam(model.parameters(), 5e-3), torch.randint(2, 12, (16, 4))
    for _ in range(80):
        loss = torch.nn.functional.cross_entropy(model(source, torch.nn.functional.pad(source, (1, -1))).mT, source)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1


class TestTying:
    def test_a_tied_head_stays_one_parameter_through_saving_and_packing(self, tmp_path):
        model = zoo.runtime.pack(zoo.load(ORIGINAL))
        zoo.save(model, tmp_path)
        assert "output.weight" not in load_file(tmp_path / "model.safetensors")
        for loaded in (model, zoo.load(tmp_path), zoo.load(tmp_path, into=T5(model.config))):
            assert loaded.output.weight is loaded.embedding.weight
            assert_close(loaded(SOURCE, TARGET), model(SOURCE, TARGET))

    def test_a_head_that_the_user_unties_is_saved(self, tmp_path):
        model = zoo.load(ORIGINAL)
        model.output.weight = torch.nn.Parameter(torch.randn_like(model.output.weight))
        zoo.save(model, tmp_path)
        assert_close(zoo.load(tmp_path)(SOURCE, TARGET), model(SOURCE, TARGET))

    def test_the_tensors_decide_whatever_the_config_says(self, t5, t5_source):
        edit_json(t5_source / "config.json", tie_word_embeddings=True)
        assert_close(zoo.load(t5_source)(SOURCE, TARGET), t5(SOURCE, TARGET))

    def test_the_original_scales_its_output_even_into_a_head_of_its_own(self, t5_source):
        def ungate(tensors):
            for name in [name for name in tensors if ".wi_1." in name]:
                tensors[name.replace("wi_1", "wi")] = tensors.pop(name)
                del tensors[name.replace("wi_1", "wi_0")]

        edit_weights(t5_source, ungate)
        original = {"model_type": "t5", "feed_forward_proj": "relu", "is_gated_act": False, "dense_act_fn": "relu"}
        edit_json(t5_source / "config.json", tie_word_embeddings=True, **original)
        config = zoo.load(t5_source).config
        assert config.scale_output and not config.tied

    def test_a_pickle_may_repeat_the_embedding(self, t5_source):
        tensors = load_file(t5_source / "model.safetensors")
        copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
        torch.save(tensors | dict.fromkeys(copies, tensors["shared.weight"]), t5_source / "pytorch_model.bin")
        (t5_source / "model.safetensors").unlink()
        edit_json(t5_source / "config.json", tie_word_embeddings=True)
        config = zoo.load(t5_source).config
        assert config.tied and config.scale_output

    def test_a_missing_untied_head_is_an_error(self, t5_source):
        edit_weights(t5_source, lambda tensors: tensors.pop("lm_head.weight"))
        with pytest.raises(zoo.CheckpointError, match=r"missing tensors: lm_head\.weight"):
            zoo.load(t5_source)


class TestCheckpoints:
    def test_the_tokenizer_and_tagging_are_saved(self, t5, tmp_path):
        t5.tagging = replace(TAGGING, lowercase=True, split_after="'")
        del t5.decoder.layers[1]
        zoo.save(t5, tmp_path)
        for loaded in (zoo.load(tmp_path), copy.deepcopy(t5), pickle.loads(pickle.dumps(t5))):
            assert loaded.tagging == t5.tagging
            assert zoo.Generator(loaded)(TEXT, max_tokens=9) == zoo.Generator(t5)(TEXT, max_tokens=9)

    def test_the_first_stored_form_still_opens(self, t5):
        stored = zoo.load(REFERENCES / "format_1_t5")
        assert stored.tagging == replace(TAGGING, lowercase=True, strip_punctuation=True, split_at="-")
        assert zoo.Generator(stored)(TEXT) == zoo.Generator(t5)(TEXT)

    def test_a_tagging_file_beside_a_foreign_checkpoint_is_read(self, t5_source):
        assert zoo.load(t5_source).tagging == zoo.Tagging()
        (t5_source / "tagging.json").write_text(json.dumps({"intents": ["alarm_set"], "lowercase": True}))
        assert zoo.load(t5_source).tagging == zoo.Tagging(intents=["alarm_set"], lowercase=True)

    def test_an_added_token_may_be_a_whole_word_only(self, t5, t5_source, tmp_path):
        edit_json(
            t5_source / "tokenizer_config.json", added_tokens_decoder={"450": {"content": "mets", "single_word": True}}
        )
        zoo.convert(t5_source, tmp_path / "ours")
        assert zoo.load(tmp_path / "ours").tokenizer.encode("mets remets") == [450, *t5.tokenizer.encode("remets")]

    def test_a_token_that_has_no_embedding_is_named(self, t5):
        t5.tokenizer = zoo.Tokenizer(t5.tokenizer.model, {"[N]": 455})
        with pytest.raises(zoo.TextError, match=r"no embedding for '\[N\]'"):
            zoo.Generator(t5)("a [N]")

    def test_another_models_tokenizer_is_refused(self, t5, tmp_path):
        zoo.save(t5, tmp_path)
        (tmp_path / "tokenizer.model").write_bytes(t5.tokenizer.model + b"x")
        with pytest.raises(zoo.CheckpointError, match=r"tokenizer\.model: is damaged"):
            zoo.load(tmp_path)

    def test_a_model_without_a_tokenizer_loads_but_takes_no_text(self):
        assert zoo.load(ORIGINAL).tokenizer is None
        with pytest.raises(zoo.CheckpointError, match=r"no spiece\.model or tokenizer\.json"):
            zoo.Generator.load(ORIGINAL)

    @pytest.mark.parametrize(
        ("file", "changes", "message"),
        [
            ("config.json", {"model_type": "umt5"}, "model_type = 'umt5' is not implemented"),
            ("config.json", {"feed_forward_proj": "gated-mish"}, "feed_forward_proj = 'gated-mish'"),
            ("config.json", {"use_rotary": True}, "not implemented: use_rotary"),
            ("config.json", {"d_ff": 49}, "misshapen tensors: encoder.block.0.layer.1.DenseReluDense.wi_0"),
            ("config.json", {"num_layers": 10**6}, "num_layers = 1000000 is not supported"),
            ("config.json", {"eos_token_id": 999}, "start and end ids"),
            ("tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"}, "ByT5Tokenizer"),
            ("tokenizer_config.json", {"added_tokens_decoder": {"455": {"content": "x"}}}, "456 tokens, but the model"),
            ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "step Lowercase is not implemented"),
            ("tokenizer.json", {"model": {"type": "BPE", "vocab": {}}}, "is BPE, not Unigram"),
            ("tokenizer.json", {"model": None}, "not a T5's tokenizer"),
        ],
    )
    def test_what_is_not_implemented_is_refused_by_name(self, t5_source, file, changes, message):
        (t5_source / "spiece.model").unlink()
        edit_json(t5_source / file, **changes)
        with pytest.raises(zoo.CheckpointError, match=message):
            zoo.load(t5_source)

    @pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1"])
    def test_a_damaged_tokenizer_is_named(self, t5_source, content):
        (t5_source / "spiece.model").write_bytes(content)
        with pytest.raises(zoo.CheckpointError, match=r"spiece\.model: not a SentencePiece model"):
            zoo.load(t5_source)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_cuda_gives_the_cpus_tags(t5, precision):
    t5.tagging, texts = TAGGING, ["joue du jazz", "mets l'alarme à sept heures"]
    expected = zoo.NLU(t5)(texts)
    nlu = zoo.NLU(zoo.runtime.place(t5, "cuda", precision))
    assert nlu(texts) == nlu(texts, beam=3) == expected
