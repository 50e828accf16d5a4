"""Forced alignment."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from test_beam import ENGLISH, LETTERS, PIECES, random_logits, said, seeds

import zoo
from zoo.decoding import alignment, ctc


def spans(text, logits):
    return [(word.word, word.start, word.end) for word in zoo.align(logits, text, ENGLISH, 1).words]


@given(classes=st.lists(st.integers(0, 3), max_size=30), vocabulary=st.sampled_from([LETTERS, PIECES]))
def test_what_the_model_is_sure_of_gets_greedys_words(classes, vocabulary):
    logits = 20.0 * F.one_hot(torch.tensor(classes, dtype=torch.long), len(vocabulary))
    greedy = ctc.greedy(logits, vocabulary, 0.02)
    assert zoo.align(logits.split(7), greedy.text, vocabulary, 0.02) == greedy


@given(seed=seeds, word=st.sampled_from(["a", "ab", "aa", "aba"]))
def test_the_path_is_the_likeliest_that_spells_the_word(seed, word, monkeypatch):
    monkeypatch.setattr(alignment, "UNWRITTEN", 1e9)
    monkeypatch.setattr(alignment, "UNSPOKEN", 1e9)
    log_probs, paths = random_logits(seed, 5, LETTERS).log_softmax(1), torch.tensor(list(product(range(4), repeat=5)))
    for path in paths[log_probs[torch.arange(5), paths].sum(1).argsort(descending=True)]:
        if (best := ctc.greedy(20.0 * F.one_hot(path, 4), LETTERS, 1)).text == word:
            break
    (found,) = zoo.align(log_probs, word, LETTERS, 1).words
    assert (found.start, found.end) == (best.words[0].start, best.words[0].end)


def test_text_as_people_write_it():
    assert spans("“Café, — Wi-Fi\n at 7 o\u2019clock.”", said("CAFE WI FI AT SEVEN O'CLOCK")) == [
        ("“Café,", 0, 7), ("—", 7, 7), ("Wi-Fi", 10, 19), ("at", 22, 25), ("7", 28, 37), ("o\u2019clock.”", 40, 53),
    ]  # fmt: skip


def test_speech_that_the_text_lacks_is_passed_over():
    assert spans("the cat", said("THIS IS CHAPTER ONE THE CAT UM")) == [("the", 40, 45), ("cat", 48, 53)]


@pytest.mark.parametrize("unspoken", [0, 5, 40])
def test_a_long_recording_in_pieces(unspoken, monkeypatch):
    monkeypatch.setattr(alignment, "PIECE_FRAMES", 50)
    words = ["".join(letters) for letters in product("ABC", "DEF", "GHI", "JKL")]
    logits, written = said(" ".join(words)), [*words[:40], *["zz"] * unspoken, *words[40:]]
    found = spans(" ".join(written), logits)
    assert [word for word, _, _ in found] == written
    assert [start for _, start, _ in found] == sorted(start for _, start, _ in found)
    exact = [(word, 10 * place, 10 * place + 7) for place, word in enumerate(words)]
    assert [span for span in found if span[0] != "zz"] == exact
    assert [span[1:] for span in found if span[0] == "zz"] == [(397, 397)] * unspoken


def test_too_much_text_and_none():
    with pytest.raises(zoo.TextError, match="not spoken"):
        spans("far too many words", said("NO"))
    assert spans(" ", said("NO")) == []
