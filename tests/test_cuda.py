"""The twins for a GPU against the plain models. On a CPU, a stand-in for the graphs tests all else that they do."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import MT5, MU2SLAM, ORACLE, REFERENCES, TAGGING, WHISPER, A, B, assert_close, nemo_clip, nemo_file
from hypothesis import given
from hypothesis import strategies as st
from test_search import Arbitrary, Decoder, ids_of
from torch import nn

import zoo
from zoo.decoding.search import Request
from zoo.layers import WeightNormConv1d, length_mask
from zoo.runtime import cuda, graphs, pack, steps, unpack

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ENCODERS = {
    "hubert": ORACLE / "checkpoint",
    "conformer": nemo_file("ctc"),
    "old conformer": REFERENCES / "nemo_variants" / "old" / "model.nemo",
    "whisper": WHISPER / "checkpoint",
}
TEXTS = ["wake me at five am", "allume les lumières dans la cuisine", "play some jazz", "x " * 40]


class Rerun:
    """Like a graph, it keeps the function and the tensors of the call that recorded it."""

    def __init__(self, function, inputs, beside):
        self.function, self.inputs = function, [x.clone() for x in inputs]

    @torch.inference_mode()
    def replay(self, inputs):
        return self.function(*(held.copy_(x) for held, x in zip(self.inputs, inputs, strict=True)))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(cuda, "on_gpu", lambda x: True)
        monkeypatch.setattr(graphs, "may_replay", lambda device: True)
        monkeypatch.setattr(graphs, "gibibytes", lambda device: 16)
        monkeypatch.setattr(graphs, "Recording", Rerun)
    with torch.no_grad():
        yield request.param


@pytest.fixture
def replays(device, monkeypatch):
    found, replay = [], graphs.Recording.replay
    monkeypatch.setattr(graphs.Recording, "replay", lambda *inputs: found.append(1) or replay(*inputs))
    return found


@given(batch=st.integers(1, 3), frames=st.integers(1, 99), kernel=st.sampled_from([1, 7, 128]), many=st.booleans())
def test_wide_convolution(device, batch, frames, kernel, many):
    conv = WeightNormConv1d(12, kernel, padding=kernel // 2, groups=3).to(device).eval()
    twin, x = pack(copy.deepcopy(conv)), torch.randn(batch, frames + many * 2048, 12, device=device)
    assert type(twin) is cuda.ToeplitzConv1d
    assert_close(twin(x), conv(x))


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_give_each_row_what_it_gets_alone_and_unpacked(device, replays, name):
    plain, options = zoo.load(ENCODERS[name], device=device).encoder, [20] * (name == "whisper")
    packed = pack(copy.deepcopy(plain))

    @given(st.lists(st.integers(1, 40_000), min_size=1, max_size=2))
    def check(lengths):
        waveform = 0.1 * torch.randn(len(lengths), max(lengths), device=device)
        found, frames = packed(waveform, torch.tensor(lengths), *options)
        assert found.shape == plain(waveform, None, *options)[0].shape
        for row, length in enumerate(lengths):
            (alone,), (count,) = plain(waveform[row : row + 1, :length], None, *options)
            assert frames[row] == count
            assert_close(found[row, :count], alone[:count], 1e-3)

    check()
    assert replays


def test_a_result_outlasts_the_next_call(device, model):
    packed, (first, second) = pack(model.to(device)), torch.randn(2, 1, 9000, device=device)
    results = [packed.encoder.hidden_states(x, layers=[0, 1])[0] for x in (first, first, first, second)]
    assert_close(results[2], results[0])
    results[2][0].zero_()  # which an inference tensor would refuse


class Counting(nn.Identity):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    "change",
    [
        lambda encoder: encoder.norm.weight.mul_(2),
        lambda encoder: encoder.position.conv.gain.zero_(),
        lambda encoder: setattr(encoder.norm.weight, "data", encoder.norm.weight * 2),
        lambda encoder: setattr(encoder.norm, "bias", nn.Parameter(encoder.norm.bias + 1)),
        lambda encoder: setattr(encoder.norm, "eps", 1.0),
        lambda encoder: setattr(encoder.layers[0].feed_forward, "activation", nn.ReLU().eval()),
        lambda encoder: setattr(encoder.layers[0], "dropout", Counting().eval()),
        lambda encoder: setattr(encoder.layers[0], "forward", lambda x, mask: x),
        lambda encoder: encoder.layers[0].register_forward_hook(lambda _, __, y, count=Counting(): count(y)),  # noqa: B008
        lambda encoder: encoder.layers.pop(0),
        lambda encoder: encoder.double(),
    ],
)
def test_any_change_takes_effect(device, replays, model, change):
    model = model.encoder.to(device)
    waveform, packed = torch.randn(1, 9000, device=device), pack(copy.deepcopy(model))
    for _ in range(3):
        before = packed(waveform)[0]
    assert len(replays) == 2
    change(model), change(packed)
    for _ in range(3):
        assert_close(after := packed(waveform)[0], model(waveform)[0], 1e-3)
    assert not torch.equal(after.float(), before)


def test_a_packed_model_copies_saves_trains_and_unpacks(device, model, tmp_path):
    waveform, packed = torch.randn(1, 9000, device=device), pack(copy.deepcopy(model.to(device)))
    expected = [packed(waveform) for _ in range(3)][-1]
    zoo.save(packed, tmp_path / "saved")
    for other in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)), zoo.load(tmp_path / "saved")):
        assert_close(other.to(device)(waveform), expected, 1e-3)
    with torch.enable_grad():
        assert packed(waveform)[0].requires_grad
    assert repr(unpack(packed)) == repr(model)


def test_the_search_on_a_stage_equals_the_plain_one(device, replays):
    plain, packed = Decoder(0, vocabulary=9, rows=5), Decoder(0, vocabulary=9, rows=5)
    plain.source = packed.source = plain.source.to(device)
    plain.model.to(device), pack(packed.model.to(device))

    @given(
        seed=st.integers(0, 10_000),
        sizes=st.lists(st.integers(0, 50), min_size=1, max_size=5),
        beam=st.sampled_from([1, 2, 7]),
    )
    def check(seed, sizes, beam):
        requests = [Request((0,), 60, Arbitrary(seed + row, size)) for row, size in enumerate(sizes)]
        wanted, found = (each.search(requests, slice(len(sizes)), beam=beam) for each in (plain, packed))
        assert ids_of(found) == ids_of(wanted)
        assert [row[0].score for row in found] == pytest.approx([row[0].score for row in wanted], abs=1e-4)

    check()
    assert replays


def test_one_inputs_nan_does_not_reach_the_next(device):
    decoder, requests = Decoder(0, vocabulary=9), [Request((0,), 2)]
    decoder.source = decoder.source.to(device)
    weight = pack(decoder.model.to(device)).decoder.layers[0].attention_norm.weight
    expected, kept = decoder.search(requests), weight.clone()
    weight.fill_(torch.nan)
    assert decoder.search([Request((0,) * 30, 2)]) == [[]]
    weight.copy_(kept)
    assert ids_of(decoder.search(requests)) == ids_of(expected)


def test_past_the_limits_work_goes_on_without_graphs(device, replays, t5, monkeypatch):
    expected = zoo.NLU(t5)(TEXTS)
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 0)
    monkeypatch.setattr(steps, "SHARE_OF_GPU", -1)
    nlu = zoo.NLU(pack(t5.to(device)))
    assert [nlu(TEXTS) for _ in range(3)] == [expected] * 3 and not replays


def tagger(model):
    model.tagging = TAGGING
    return zoo.NLU(model)


SLU_CLIPS = [nemo_clip("slu", clip) for clip in "ab"]
TASKS = {
    "ctc": (zoo.ASR, ORACLE / "checkpoint", [A, B], {}, "text"),
    "conformer": (zoo.ASR, nemo_file("ctc"), [nemo_clip("ctc", clip) for clip in "ab"], {}, "text"),
    "whisper": (zoo.ASR, WHISPER / "checkpoint", [A, B], {"beam": 2}, "text"),
    "langid": (zoo.LangID, nemo_file("langid"), [nemo_clip("langid", clip) for clip in "ab"], {}, "language"),
    "whisper langid": (zoo.LangID, WHISPER / "checkpoint", [A, B], {}, "language"),
    "slu": (zoo.SLU, nemo_file("slu"), SLU_CLIPS, {}, "raw"),
    "slu beam": (zoo.SLU, nemo_file("slu"), SLU_CLIPS, {"beam": 8, "unconstrained": True}, "raw"),
    "nlu": (tagger, MT5 / "checkpoint", TEXTS, {}, "raw"),
    "mu2slam": (zoo.SpeechTranslator, MU2SLAM, [A, B], {"language": "fr"}, "text"),
}


@pytest.mark.parametrize("name", TASKS)
def test_five_threads_get_the_cpus_results(device, replays, name):
    kind, source, inputs, options, field = TASKS[name]
    plain, packed = kind(zoo.load(source)), kind(pack(zoo.load(source, device=device)))
    calls, start = [inputs, inputs[:1], inputs[1:]], threading.Barrier(5)

    def answers(task):
        return [[getattr(result, field) for result in task(given, **options)] for given in calls]

    def work(_):
        start.wait()
        return answers(packed)

    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(work, range(5))) == [answers(plain)] * 5
    assert answers(packed) == answers(plain) and replays


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("name", ENCODERS)
@torch.no_grad()
def test_half_precision_stays_near_float32(name, precision, tolerance):
    waveform, lengths = zoo.audio.read(A).expand(2, -1), torch.tensor([30_000, 12_000])
    expected, frames = zoo.load(ENCODERS[name]).encoder(waveform, lengths)
    half = pack(zoo.load(ENCODERS[name], device="cuda", precision=precision).encoder)
    for _ in range(3):
        error = (half(waveform.cuda(), lengths)[0].cpu() - expected)[real := length_mask(frames, expected.shape[1])]
        assert error.norm() < tolerance * expected[real].norm()


@needs_gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", sorted(TASKS.keys() - {"mu2slam"}))  # whose weights are random
def test_half_precision_gives_the_same_answers(name, precision):
    kind, source, inputs, options, field = TASKS[name]
    plain, half = kind(zoo.load(source)), kind(pack(zoo.load(source, device="cuda", precision=precision)))
    expected = [getattr(result, field) for result in plain(inputs[:2], **options)]
    for _ in range(3):
        assert [getattr(result, field) for result in half(inputs[:2], **options)] == expected


@needs_gpu
@torch.no_grad()
def test_a_packed_model_runs_on_a_users_own_stream_and_in_their_own_graph(model):
    waveform, lengths, packed = torch.randn(1, 9000, device="cuda"), torch.tensor([9000]).cuda(), pack(model.cuda())
    expected = [packed(waveform, lengths) for _ in range(3)][-1]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert_close(packed(waveform, lengths), expected, 1e-3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = packed(waveform, lengths)
    graph.replay()
    assert_close(found, expected, 1e-3)
