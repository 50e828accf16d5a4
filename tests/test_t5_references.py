"""Our T5's numbers and searches against those that transformers stored. See references/README.md."""

import json
import os
from pathlib import Path

import pytest
import torch
from conftest import MT5, REFERENCES, SLOW, assert_close, downloaded, json_lines
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import zoo
from zoo.checkpoint.files import look_up
from zoo.checkpoint.from_transformers.t5 import name_table
from zoo.decoding.search import Options, Request, search
from zoo.testing import assert_same, record

FOLDERS = sorted(Path(os.environ.get("ZOO_TEST_T5_REFERENCES", REFERENCES / "t5_layers")).iterdir())
ORACLE = json.loads((MT5 / "expected.json").read_bytes())
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
plain_and_packed = pytest.mark.parametrize("prepare", [lambda model: model, zoo.runtime.pack], ids=["plain", "packed"])


@plain_and_packed
@pytest.mark.parametrize("name", ORACLE["inputs"])
@torch.no_grad()
def test_every_tensor_of_the_oracle(t5, name, prepare):
    stored = load_file(MT5 / "expected.safetensors")
    source, target = stored[f"{name}.input_ids"][None].long(), stored[f"{name}.decoder_input_ids"][None].long()
    prepare(t5)
    assert [*t5.tokenizer.encode(ORACLE["inputs"][name]["text"]), 1] == source[0].tolist()
    assert_close(t5.encode(source)[0][0], stored[f"{name}.encoder"])
    assert_close(t5(source, target)[0], stored[f"{name}.logits"])


@pytest.mark.parametrize(
    ("kind", "options"), [("greedy", {}), ("beam2", {"beam": 2}), ("generate_defaults", {"max_tokens": 20})]
)
def test_the_oracles_outputs(t5, kind, options):
    cases = [ORACLE["inputs"][name] for name in "abc"]
    for case, found in zip(cases, zoo.Generator(t5)([case["text"] for case in cases], **options), strict=True):
        assert ([0, *found.ids], found.text) == (case[kind]["ids"], case[kind]["text"])
        assert found.truncated == (found.ids[-1] != 1)


@pytest.mark.parametrize(("removed", "ids"), [("tokenizer.json", "ids"), ("spiece.model", "fast_ids"), ("", "ids")])
def test_the_oracles_tokenizer_from_either_file(t5_source, removed, ids):
    if removed:
        (t5_source / removed).unlink()
    tokenizer = zoo.load(t5_source).tokenizer
    assert len(tokenizer) == ORACLE["tokenizer_size"]
    for case in ORACLE["tokenizer_cases"]:
        assert [*tokenizer.encode(case["text"]), 1] == case[ids]


def test_sentinels_and_added_tokens_from_a_tokenizer_json_that_was_left_truncating():
    folder = REFERENCES / "t5_layers" / "flan"
    tokenizer = zoo.load(folder / "checkpoint").tokenizer
    cases = json.loads((folder / "expected.json").read_bytes())["tokenizer"]
    assert cases and {text: [*tokenizer.encode(text), 1] for text in cases} == cases
    assert tokenizer.decode(tokenizer.encode("a house_place house_place <extra_id_1> </s>")) == (
        "a house_place house_place <extra_id_1>"
    )


@each_folder
@plain_and_packed
@torch.no_grad()
def test_every_layer(folder, prepare):
    model, stored = prepare(zoo.load(folder / "checkpoint")), load_file(folder / "expected.safetensors")
    expected = {name: x for name, x in stored.items() if name.startswith(("encoder", "decoder", "output"))}
    assert_same(record(model, stored["source"], stored["target"], layers=expected), expected)


@each_folder
def test_every_gradient(folder):
    model, stored = zoo.load(folder / "checkpoint"), load_file(folder / "expected.safetensors")
    output = model(stored["source"], stored["target"])
    (output * torch.arange(output.numel()).view_as(output).cos()).mean().backward()
    found = {f"grad.{look_up(name, name_table(model.config))}": p.grad for name, p in model.named_parameters()}
    assert found.keys() == {name for name in stored if name.startswith("grad.")}
    for name, gradient in found.items():
        assert (gradient - stored[name]).abs().max() < 1e-4 * stored[name].abs().max(), name


@each_folder
@torch.no_grad()
def test_greedy_beam_and_n_best_at_each_length_penalty(folder):
    model, stored = (
        zoo.runtime.pack(zoo.load(folder / "checkpoint")),
        json.loads((folder / "expected.json").read_bytes()),
    )
    sources = [torch.tensor(ids) for ids in stored["sources"]]
    memory = model.encode(pad_sequence(sources, batch_first=True), [len(ids) for ids in sources])
    for case in stored["searches"]:
        theirs = {"num_return_sequences": 1, "length_penalty": 1.0} | case["options"]
        options = Options(
            beam=theirs["num_beams"], n_best=theirs["num_return_sequences"], length_penalty=theirs["length_penalty"]
        )
        found = search(
            lambda *x: model.output(model.decode(*x)), *memory, [Request((0,), 12)] * len(sources), 1, options
        )
        assert [[list(hypothesis.ids) for hypothesis in row] for row in found] == case["ids"], theirs


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("batch_size", [1, None])
def test_real_weights_generate_what_transformers_did(name, beam, batch_size):
    rows = json_lines((REFERENCES / "t5_generations.jsonl").read_text("utf-8"))
    assert len(rows) == 200
    rows = rows if SLOW or (beam, batch_size) == (1, None) else rows[:: 14 if batch_size else 7]
    generate = downloaded(zoo.Generator, name)
    found = generate([row["prompt"] for row in rows], beam=beam, max_tokens=48, batch_size=batch_size)
    assert [list(generation.ids) for generation in found] == [row[name][str(beam)] for row in rows]
