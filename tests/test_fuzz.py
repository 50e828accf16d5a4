"""Damaged and absurd files. Each either works or gets one of our errors, and soon."""

import contextlib
import copy
import gzip
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from conftest import MT5, MU2SLAM, ORACLE, REFERENCES, SLOW, TEXT_A, WHISPER, A, edit_json, nemo_file
from hypothesis import given, settings
from hypothesis import strategies as st
from test_nemo import repacked

import zoo
from zoo import semantics
from zoo.decoding import arpa
from zoo.text import annotations, manifest

fuzzed = settings(max_examples=int(os.environ.get("ZOO_TEST_FUZZ", 300 if SLOW else 25)))
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 7, 999, 2**16, 2**24 - 1, 10**30, 0.5, 1e400, float("nan")])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.sampled_from(["", " ", "a", "|", "[", "{", "\0", "\ud800", "../a"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "span", "a"]), inner),
    max_leaves=4,
)
ARPA = b"""\\data\\\nngram 1=3\nngram 2=2\n\n\\1-grams:\n-1 <s> -0.5\n-1 a -0.3\n-1 </s>\n
\\2-grams:\n-0.2 <s> a\n-0.4 a </s>\n\\end\\\n"""
MEANING = semantics.flatten("alarm", "set", [("time", "five o'clock")])
ROWS = [
    {"utt": "at five", "annot_utt": "at [time : five]", "intent": "alarm_set"},
    {"scenario": "a", "action": "b", "tokens": [{"surface": "x"}], "entities": [{"type": "t", "span": [0]}]},
    {"text": "at five", "intent": "a", "tags": ["O", "B-time"], "slots": [{"type": "time", "value": "five"}]},
    {"text": MEANING, "audio_filepath": "a.wav", "offset": 1, "duration": 2, "start": 0},
]


@st.composite
def damaged(draw, content):
    """Bytes with a few stretches cut out, repeated or replaced."""
    words = st.sampled_from(
        [b"nan", b"-inf", b"1e999", b"0", b"\n", b"\\", b"'", b'"', b"[", b":", b",", b"\\U", b"\xff"]
    )
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        end = start + draw(st.sampled_from([0, 1, 2, 8, len(content)]))
        content = (
            content[:start] + draw(words | st.binary(max_size=2) | st.just(2 * content[start:end])) + content[end:]
        )
    return content


def change_one(data, content):
    """Replace or remove one value, at any depth."""
    key = data.draw(st.sampled_from(list(content) if isinstance(content, dict) else range(len(content))))
    if isinstance(content[key], dict | list) and content[key] and data.draw(st.integers(0, 9)):
        change_one(data, content[key])
    elif data.draw(st.integers(0, 9)):
        content[key] = data.draw(NUMBERS | VALUES)
    else:
        del content[key]
    return content


@fuzzed
@given(content=damaged(ARPA) | damaged(gzip.compress(ARPA, mtime=0)))
def test_arpa(tmp_path, content):
    (path := tmp_path / "lm.arpa").write_bytes(content)
    try:
        assert arpa.read(path).sentence("a b a") < 1e31
    except zoo.CheckpointError as error:
        assert "lm.arpa" in str(error)


@fuzzed
@given(content=damaged(MEANING.encode()))
def test_semantics(content):
    scenario, action, slots = semantics.parse(content.decode(errors="surrogateescape"))
    assert all(isinstance(text, str) for text in (scenario, action, *(part for slot in slots for part in slot)))


@fuzzed
@given(data=st.data())
def test_annotations_and_manifests(tmp_path, data):
    row = json.dumps(change_one(data, copy.deepcopy(data.draw(st.sampled_from(ROWS))))).encode()
    table = b'path,intent,annotation\na.wav,x,"[a : b, c]"\n'
    name, content = data.draw(
        st.sampled_from([("m.jsonl", row), ("m.json", b"[%b, %b]" % (row, row)), ("m.csv", table)])
    )
    (path := tmp_path / name).write_bytes(data.draw(st.just(content) | damaged(content)))
    assert all(name in (row.where if isinstance(row, manifest.Row) else str(row)) for row in manifest.read(path))
    try:
        list(annotations.read(str(path), predicted=data.draw(st.booleans())))
    except zoo.ManifestError as error:
        assert name in str(error)


@given(
    items=st.lists(st.dictionaries(st.just("path"), st.text() | st.just("x" * 70_000)), min_size=1),
    indent=st.booleans(),
)
def test_an_array_is_read_as_json_reads_it(tmp_path, items, indent):
    (path := tmp_path / "m.json").write_text("\n " + json.dumps(items, indent=indent or None))
    assert [record.fields for record in manifest.records(path, ())] == items


def use(source):
    model = zoo.load(source)
    if isinstance(model, zoo.models.t5.T5):
        return zoo.Generator(model)(TEXT_A, max_tokens=3)
    if isinstance(model, zoo.models.heads.Seq2Seq):
        return zoo.SLU(model)(A, max_tokens=3, unconstrained=True)
    return zoo.LangID(model)(A) if isinstance(model, zoo.models.heads.Classifier) else zoo.ASR(model)(A, language="fr")


@pytest.mark.parametrize(
    "source",
    [
        *(REFERENCES / f"format_1{kind}" for kind in ("", "_t5", "_whisper", "_nemo/slu", "_nemo/langid")),
        MU2SLAM,
        *(folder / "checkpoint" for folder in (ORACLE, MT5, WHISPER)),
    ],
    ids=lambda path: str(path.relative_to(REFERENCES)),
)
@fuzzed
@given(data=st.data())
def test_checkpoints(source, tmp_path, data):
    shutil.rmtree(folder := tmp_path / "model", ignore_errors=True)
    files = sorted(shutil.copytree(source, folder).iterdir())
    path = data.draw(st.just(folder / "config.json") | st.sampled_from(files))
    if path.suffix == ".json":
        path.write_text(json.dumps(change_one(data, json.loads(path.read_bytes()))))
    else:
        content = path.read_bytes()
        path.write_bytes(data.draw(damaged(content[:2000])) + content[2000 : data.draw(st.sampled_from([None, -1]))])
    with contextlib.suppress(zoo.ZooError):
        assert use(folder) is not None


@pytest.mark.parametrize("window", [1, 399])
def test_an_odd_window_is_refused(tmp_path, window):
    config = shutil.copytree(REFERENCES / "format_1_whisper", tmp_path / "model") / "config.json"
    edit_json(config, model=json.loads(config.read_bytes())["model"] | {"window": window})
    with pytest.raises(zoo.CheckpointError, match=r"config\.json.*window even"):
        zoo.load(config.parent)


def test_a_missing_task_token_is_named(tmp_path):
    pieces = shutil.copytree(REFERENCES / "format_1_whisper", tmp_path / "model") / "pieces.json"
    pieces.write_bytes(pieces.read_bytes().replace(b"<|transcribe|>", b"other"))
    with pytest.raises(zoo.ZooError, match=r"lacks the token '<\|transcribe"):
        use(pieces.parent)


@pytest.mark.parametrize("name", ["ctc", "langid", "slu"])
@fuzzed
@given(data=st.data())
def test_nemo_configs(name, tmp_path, data):
    with contextlib.suppress(zoo.ZooError):
        assert use(repacked(name, tmp_path / "m.nemo", lambda config: change_one(data, config))) is not None


CAPPED = """
import resource, sys
import zoo
from zoo.text import annotations, manifest

zoo.load, zoo.load_lm
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30),) * 2)
for path in sys.argv[1:]:
    read = zoo.load_lm if ".arpa" in path else zoo.load
    try:
        list(annotations.read(path)) if ".json" in path or ".csv" in path else read(path)
    except zoo.ZooError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_absurd_sizes_under_a_memory_cap(tmp_path):
    def endless(name, start, repeated):
        """Several GB in a small file, as gzip members may be joined."""
        (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(repeated * 2**20) * 4000)
        return name

    def sparse(name, start=b"", size=200 << 30):
        (tmp_path / name).write_bytes(start)
        os.truncate(tmp_path / name, size)
        return name

    def written(name, text):
        (tmp_path / name).write_text(text)
        return name

    def checkpoint(name, **options):
        config = shutil.copytree(REFERENCES / "format_1", tmp_path / name) / "config.json"
        edit_json(config, encoder=json.loads(config.read_bytes())["encoder"] | options)
        return name

    def nemo(name, start):
        (member := tarfile.TarInfo("model_weights.ckpt")).size = 3 << 30
        return endless(name, member.tobuf() + start, b"\0")

    head = b"\\data\\\nngram 1=1\nngram 2=1\n\\1-grams:\n-1 a\n\\2-grams:\n"
    cases = {
        sparse("zeros.arpa"): "longer than",
        endless("blank.arpa.gz", head, b"\n"): "blank lines",
        endless("more.arpa.gz", head, b"-1 a a\n"): "more 2-grams",
        written("count.arpa", f"\\data\\\nngram 1={10**17}\n\\1-grams:\n-1 a\n\\end\\"): "promised",
        written("order.arpa", "\\data\\\n" + "".join(f"ngram {n}=1\n" for n in range(1, 9999))): "order",
        sparse("zeros.jsonl"): "longer than",
        sparse("zeros.csv"): "longer than",
        endless("blank.jsonl.gz", b"", b"\n"): "blank lines",
        endless("spaces.json.gz", b"[", b" "): "too long",
        endless("deep.json.gz", b"", b"["): "nested too deeply",
        written("colons.jsonl", json.dumps({"intent": "a", "annot_utt": "[" + "a:" * 10**6})): "not part of",
        written("quotes.jsonl", json.dumps({"text": "{'scenario': '" + "\\'" * 10**6})): "does not parse",
        written("span.jsonl", '{"tokens": [], "entities": [{"type": "a", "span": [Infinity]}]}'): "malformed",
        checkpoint("wide", dim=2**23, inner_dim=2**23): "do not fit",
        checkpoint("deep", depth=10**6): "depth",
        checkpoint("rate", sample_rate=2**23): "sample_rate",
        checkpoint("strides", conv_strides=[999] * 7): "conv_strides",
        checkpoint("convs", **{f"conv_{x}": [1] * 10**6 for x in ("channels", "kernels", "strides")}): "conv_strides",
        checkpoint("config"): "limit",
        checkpoint("header"): "damaged",
        checkpoint("device"): "not a file",
        nemo("zeros.nemo", b""): "damaged",
        nemo("large.nemo", b"PK"): "memory",
    }
    sparse("config/config.json"), sparse("header/model.safetensors", (2**36).to_bytes(8, "little"))
    (tmp_path / "device/vocabulary.json").unlink()
    (tmp_path / "device/vocabulary.json").symlink_to("/dev/zero")

    done = subprocess.run([sys.executable, "-c", CAPPED, *cases], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    for (name, cause), message in zip(cases.items(), done.stdout.decode().splitlines(), strict=True):
        assert name in message and cause in message, message


@pytest.mark.skipif(os.name != "posix", reason="needs a cap on the size of files")
@pytest.mark.parametrize("room", [0, 100, 5000, 100_000])
def test_a_full_disk_leaves_no_new_checkpoint_and_the_old_one_whole(model, tmp_path, room, monkeypatch):
    import resource

    zoo.save(model, tmp_path / "old")
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "cache"))
    writes = [lambda: zoo.save(model.encoder, tmp_path / "old"), lambda: zoo.save(model, tmp_path / "new")]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        for write in (*writes, lambda: zoo.load(nemo_file("ctc"))):
            with pytest.raises(zoo.CheckpointError, match="too large"):
                write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(zoo.load(tmp_path / "old").output.weight, model.output.weight)
    assert not os.listdir(tmp_path / "new") and not list(tmp_path.glob("cache/*/v*"))
    assert zoo.load(nemo_file("ctc")).vocabulary
