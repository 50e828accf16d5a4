"""ARPA files, their scores and their cache."""

import codecs
import gzip
import json
import math
import os
import pickle
import threading

import pytest
from arpa_sentences import sentences
from conftest import REFERENCES

import zoo
from zoo.checkpoint import cache
from zoo.decoding import arpa

KENLM = json.loads((REFERENCES / "ngram_scores.json").read_bytes())
SMALL = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-99 <s> -0.5
-1 </s>
-0.6 café -0.2
-0.7 b -0.1
-2 <unk>

\\2-grams:
-0.3 <s> café -0.4
-0.2 café b
-0.1 b </s>

\\3-grams:
-0.05 <s> café b

\\end\\
"""


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "lm.arpa").write_bytes(text if isinstance(text, bytes) else text.encode())
        return zoo.load_lm(tmp_path / "lm.arpa")

    return from_text


def log10(lm, sentence):
    return lm.sentence(sentence) / math.log(10)


@pytest.mark.parametrize("name", KENLM)
def test_scores_are_kenlms(name, request):
    path = REFERENCES / name if name.startswith("four") else request.getfixturevalue("data") / "arpa" / name
    for lm in (arpa.read(path), pickle.loads(pickle.dumps(zoo.load_lm(path)))):
        assert [log10(lm, sentence) for sentence in sentences(path)] == pytest.approx(KENLM[name], abs=1e-4)


@pytest.mark.parametrize(
    "saved",
    [
        SMALL,
        gzip.compress(SMALL.encode()),
        codecs.BOM_UTF8 + SMALL.replace("\n", "\r\n").encode(),
        b"Made by J\xf6rg. Data starts at \\data\\\n\nngram 1=nr\n" + SMALL.encode(),
        SMALL.upper(),
        SMALL.replace("é", "e\u0301"),
        SMALL.replace("ngram 1=", "ngram  1=    ").replace("\n\n", "\n").replace("-99", "-inf").rstrip(),
        SMALL.replace(" café", "\tcafé") + "a trailer",
    ],
    ids=["plain", "gzip", "windows", "preamble", "upper", "decomposed", "spacing", "tabs"],
)
def test_files_as_people_save_them(load, saved):
    lm = load(saved)
    assert log10(lm, "café b") == pytest.approx(-0.3 - 0.05 - 0.1)
    assert log10(lm, "CAFÉ x") == pytest.approx(-0.3 + (-0.4 - 0.2 - 2) - 1)


def test_an_n_gram_whose_start_was_pruned(load):
    lm = load(SMALL.replace("-0.05 <s> café b", "-0.05 b b café"))
    assert log10(lm, "b b café") == pytest.approx((-0.5 - 0.7) + (-0.1 - 0.7) - 0.05 + (-0.2 - 1))


def test_a_sharp_s_is_not_two(load):
    lm = load("\\data\\\nngram 1=2\n\\1-grams:\n-1 dass\n-7 daß\n\\end\\\n").caseless()
    assert [log10(lm, "DASS"), log10(lm, "Daß")] == pytest.approx([-1, -7])


def test_words_in_both_cases(load):
    lm = load("\\data\\\nngram 1=3\n\\1-grams:\n-1 us\n-3 US\n-2 use\n\\end\\\n")
    assert [log10(lm, "US"), log10(lm, "Us"), log10(lm.caseless(), "US")] == pytest.approx([-3, -1, -1])
    assert [lm.guess(letters) / math.log(10) for letters in ("U", "use", "v")] == pytest.approx([-1, -2, -math.inf])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ngram 2=3", "ngram 2=x", "line 3: expected 'ngram 2='"),
        ("ngram 2=3", "ngram 2=999999999999", "line 18: the 2-grams end after 3"),
        ("-0.7 b -0.1", "-0,7 b", "line 10: expected a number"),
        ("-0.7 b -0.1", "nan b", "line 10: a log-probability"),
        ("-0.7 b -0.1", "0.7 b", "line 10: a log-probability"),
        ("-0.7 b -0.1", "-0.7 café", "line 10: 'café' is listed twice"),
        ("-0.2 café b", "-0.2 café", "line 15: expected a probability, 2 word"),
        ("-0.2 café b", "-0.2 café c", "line 15: 'c' is not among the 1-grams"),
        ("\\3-grams:", "\\4-grams:", r"line 18: expected \\3-grams:"),
        ("\\end\\\n", "", r"line 20: expected \\end\\, but the file ends"),
        ("\\data\\", "", "not an ARPA file"),
        ("\\data\\", "mmap lm http://kheafield.com/code format version 5\n\0", "KenLM .* use the ARPA file"),
    ],
)
def test_a_malformed_file(load, old, new, message):
    with pytest.raises(zoo.CheckpointError, match=rf"lm\.arpa.*{message}"):
        load(SMALL.replace(old, new))


@pytest.mark.parametrize(
    ("saved", "message"),
    [(SMALL.encode("latin-1"), "line 9: not UTF-8"), (SMALL.encode("utf-16"), "UTF-8"), (b"", "not an ARPA"),
     (gzip.compress(SMALL.encode())[:-30], "cannot be read")],
    ids=["latin-1", "utf-16", "empty", "cut"],
)  # fmt: skip
def test_bytes_that_are_not_the_text(load, saved, message):
    with pytest.raises(zoo.CheckpointError, match=message):
        load(saved)


def test_it_is_parsed_again_only_if_it_changes_or_the_cache_is_damaged(load, tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "cache"))
    reads, read = [], arpa.read
    monkeypatch.setattr(arpa, "read", lambda path: reads.append(path) or read(path))
    assert load(SMALL).sentence("b") == zoo.load_lm(tmp_path / "lm.arpa").sentence("b") and len(reads) == 1
    assert log10(load(SMALL.replace("-0.1 b </s>", "-0.25 b </s>")), "b") == pytest.approx(-1.45)
    (stored,) = cache.root().glob("*/*/*")
    stored.unlink()
    stored.write_bytes(b"damaged")
    assert log10(zoo.load_lm(tmp_path / "lm.arpa"), "b") == pytest.approx(-1.45) and len(reads) == 3


def test_a_pipe_and_a_missing_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[SMALL, "utf-8"]).start()
    assert len(zoo.load_lm(pipe).tables) == 3
    with pytest.raises(zoo.CheckpointError, match=r"missing\.arpa: cannot be read"):
        zoo.load_lm(tmp_path / "missing.arpa")
