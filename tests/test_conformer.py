"""The Conformer, the Transformer decoder, and every head on every encoder."""

from dataclasses import replace

import pytest
import torch
from conftest import REFERENCES, TAGGING, B, assert_close, nemo_clip, nemo_file
from hypothesis import given
from hypothesis import strategies as st
from test_hubert import TINY as TINY_HUBERT

import zoo
from zoo.models.conformer import LARGE, Conformer, ConformerConfig
from zoo.models.heads import CTC, Classifier, Seq2Seq
from zoo.models.hubert import Hubert
from zoo.models.transformer import TransformerConfig, TransformerDecoder

TINY = ConformerConfig(subsampling_channels=4, depth=2, dim=16, heads=2, inner_dim=24, kernel=9)
DECODER = TransformerConfig(depth=2, dim=24, heads=2, inner_dim=32)
ENCODERS = {"hubert": lambda: Hubert(TINY_HUBERT), "conformer": lambda: Conformer(TINY)}
HEADS = {
    "ctc": lambda encoder: CTC(encoder, zoo.Vocabulary(("-", "|", "a"))),
    "classifier": lambda encoder: Classifier(encoder, ["en", "fr", "no"]),
    "seq2seq": lambda encoder: Seq2Seq(encoder, DECODER, zoo.load(nemo_file("slu")).tokenizer),
}
TASKS = {"ctc": zoo.ASR, "classifier": zoo.LangID, "seq2seq": zoo.SLU}


def logits(model, waveform, lengths):
    if isinstance(model, Seq2Seq):
        return model(waveform, torch.arange(5).expand(len(waveform), -1), lengths)
    return model(waveform, lengths)[0] if isinstance(model, CTC) else model(waveform, lengths)


@given(
    lengths=st.lists(st.integers(0, 12_000), min_size=2, max_size=4),
    options=st.fixed_dictionaries(
        {
            "old_edges": st.booleans(),
            "pad_to": st.sampled_from([0, 5, 16]),
            "subsampling": st.sampled_from([2, 4, 8]),
            "separable": st.booleans(),
            "conv_norm": st.sampled_from(["batch_norm", "layer_norm"]),
        }
    ),
    packed=st.booleans(),
)
@torch.no_grad()
def test_batched_equals_alone(lengths, options, packed):
    torch.manual_seed(0)
    model, waveform = Conformer(replace(TINY, **options)).eval(), torch.randn(len(lengths), max(lengths) + 700)
    alone = [model(waveform[None, row, :length]) for row, length in enumerate(lengths)]
    together, frames = (zoo.runtime.pack(model) if packed else model)(waveform, lengths)
    assert together.isfinite().all()
    for row, (expected, count) in enumerate(alone):
        assert frames[row] == count
        assert_close(together[row, :count], expected[0, :count])


@given(
    lengths=st.lists(st.integers(1, 200_000), min_size=1, max_size=4),
    options=st.fixed_dictionaries(
        {"old_edges": st.booleans(), "pad_to": st.sampled_from([0, 5, 16]), "subsampling": st.sampled_from([2, 4, 8])}
    ),
)
@torch.no_grad()
def test_in_tiles_and_head_by_head_equals_whole(lengths, options):
    model, waveform = (
        Conformer(replace(TINY, depth=1, **options)).eval(),
        torch.randn(len(lengths), max(*lengths, 99_000)),
    )
    model.layers[0].attention.position_bias.normal_()
    whole = model(waveform, lengths)
    assert_close(zoo.runtime.pack(model)(waveform, lengths), whole)
    assert isinstance(model.layers[0].attention, zoo.runtime.twin.Twin) == zoo.runtime.onednn.available()


def test_padding_is_left_out_of_a_training_batchs_statistics():
    model, waveform = Conformer(replace(TINY, dither=0, dropout=0, attention_dropout=0)).train(), torch.randn(2, 16_000)
    short, long = (model(waveform[:, :size], [6400, 3200])[0] for size in (6400, 16_000))
    assert_close(long[:, :5], short[:, :5])


@given(steps=st.lists(st.integers(1, 30), min_size=1, max_size=5), pre_norm=st.booleans())
@torch.no_grad()
def test_the_decoder_cached_equals_uncached(steps, pre_norm):
    decoder, cache = TransformerDecoder(replace(DECODER, pre_norm=pre_norm, final_norm=pre_norm)).eval(), zoo.Cache()
    ids, memory = (
        torch.randint(58, (2, sum(steps))),
        (torch.randn(2, 6, 24), torch.arange(6) < torch.tensor([[6], [2]])),
    )
    assert_close(torch.cat([decoder(part, *memory, cache) for part in ids.split(steps, 1)], 1), decoder(ids, *memory))


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("head", HEADS)
def test_each_head_on_each_encoder_trains_saves_and_loads(encoder, head, tmp_path):
    model, waveform, lengths = HEADS[head](ENCODERS[encoder]()).train(), torch.randn(3, 9000), [9000, 7000, 5000]
    reached = set()
    for _ in range(4):  # a step may drop a layer
        output = logits(model, waveform, lengths)
        (output * torch.randn_like(output)).sum().backward()
        reached |= {name for name, p in model.named_parameters() if p.grad is not None and p.grad.isfinite().all()}
    assert reached == {name for name, _ in model.named_parameters()}

    del model.encoder.layers[1:]
    zoo.save(model.eval(), tmp_path)
    loaded = zoo.load(tmp_path)
    assert_close(logits(loaded, waveform, lengths), logits(model, waveform, lengths), 0)
    alone = logits(loaded, waveform[2:, :5000], None)
    assert_close(logits(loaded, waveform, lengths)[2:, : alone.shape[1] - 1], alone[:, :-1])
    options = {"max_tokens": 60} if head == "seq2seq" else {}
    assert (
        TASKS[head].load(tmp_path)(B, **options) is not None
        and zoo.Features(loaded)(B)["output"].shape[1] == loaded.encoder.dim
    )


@pytest.mark.parametrize("name", ["ctc", "langid", "slu"])
def test_the_first_stored_forms_still_open(name):
    stored, converted = (
        zoo.load(REFERENCES / "format_1_nemo" / name),
        zoo.load(
            REFERENCES
            / "nemo_variants"
            / {"ctc": "fast", "langid": "mean_pooling", "slu": "pre_norm"}[name]
            / "model.nemo"
        ),
    )
    waveform = zoo.audio.read(B)[None]
    assert_close(logits(stored, waveform, None), logits(converted, waveform, None), 0)
    assert name != "slu" or stored.tagging == TAGGING
    assert name != "langid" or stored.labels == converted.labels


def test_the_published_models_sizes():
    with torch.device("meta"):
        slu = Seq2Seq(Conformer(replace(LARGE, depth=17)), TransformerConfig())
        langid = Classifier(Conformer(replace(LARGE, depth=9)), [str(number) for number in range(107)])
    unused = 512  # NeMo's token type embedding
    assert [sum(p.numel() for p in model.parameters()) for model in (slu, langid)] == [127_784_506 - unused, 64_811_627]


def test_attention_weights_include_relative_position():
    model, seen = zoo.load(nemo_file("ctc")).encoder, {}
    model.layers[1].attention.attend.register_forward_hook(lambda _, x, found: seen.update(value=x[2], found=found))
    with zoo.layers.attention_weights(model) as weights:
        model(torch.randn(2, 8000), [8000, 3000])
    assert_close(weights["layers.1.attention"] @ seen["value"], seen["found"])


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_gives_the_same_answers(precision):
    assert zoo.ASR.load(nemo_file("ctc"), precision=precision)(nemo_clip("ctc", "a")).text == "wake me at five"
    assert zoo.SLU.load(nemo_file("slu"), precision=precision)(nemo_clip("slu", "a")).intent == "alarm_set"
    assert zoo.LangID.load(nemo_file("langid"), precision=precision)(nemo_clip("langid", "a")).language == "en"


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_leaves_the_features_exact(precision):
    inputs = zoo.audio.read(B)[None], torch.tensor([16_000])
    half, full = (zoo.load(nemo_file("ctc"), precision=name).encoder.features for name in (precision, "float32"))
    assert_close(half(*inputs), full(*inputs), 0)


@pytest.mark.parametrize("config", [TINY, zoo.models.hubert.BASE], ids=["conformer", "hubert"])
def test_a_misspelt_choice_is_refused(config):
    with pytest.raises(ValueError, match="conv_norm is 'batchnorm'"):
        replace(config, conv_norm="batchnorm")


def test_a_model_prepared_for_several_gpus_saves_as_an_ordinary_one(tmp_path):
    zoo.save(torch.nn.SyncBatchNorm.convert_sync_batchnorm(zoo.load(nemo_file("langid"))), tmp_path)
    assert zoo.LangID.load(tmp_path)(B) == zoo.LangID.load(nemo_file("langid"))(B)


def test_word_times_do_not_drift_over_a_long_recording():
    asr, clip = zoo.ASR.load(nemo_file("ctc")), zoo.audio.read(nemo_clip("ctc", "b"))
    words = asr(clip.repeat(60), sample_rate=16_000).words
    assert [word.start for word in words] == sorted(word.start for word in words)
    assert words[-1].end == pytest.approx(60 * len(clip) / 16_000, abs=0.2)
