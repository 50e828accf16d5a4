"""CTC beam search, against every path of small cases."""

import math
import pickle
from collections import defaultdict
from itertools import groupby, pairwise, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import REFERENCES
from hypothesis import given
from hypothesis import strategies as st

import zoo
from zoo.decoding import beam, ctc

LETTERS = zoo.Vocabulary(("-", "|", "a", "b"))
PIECES = zoo.Vocabulary(("▁a", "b", "▁ab", "▁", "<blank>"), blank=4, delimiter="▁")
ENGLISH = zoo.Vocabulary(("-", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"))
UNPRUNED = {"beam": 10**6, "n_best": 10**6, "class_margin": math.inf, "margin": math.inf}
seeds = st.integers(0, 10**6)


class Alternating(zoo.LanguageModel):
    """Dislikes a word that is as long as the last."""

    def start(self):
        return 0

    def score(self, state, word):
        return -3.0 if len(word) == state else -1.0, len(word)

    def end(self, state):
        return -0.5 * state


def random_logits(seed, frames, vocabulary):
    """Some frames are in doubt, and some sure."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(frames, len(vocabulary))) * rng.choice([1, 30], (frames, 1))
    return torch.from_numpy(logits).float()


def by_enumeration(log_probs, vocabulary):
    """For each text, its log-probability, and the sequences of labels that spell it."""
    paths, labellings = defaultdict(list), defaultdict(set)
    for path in product(range(len(vocabulary)), repeat=len(log_probs)):
        labels = tuple(token for token, _ in groupby(path) if token != vocabulary.blank)
        text = " ".join("".join(map(vocabulary.spell, labels)).split())
        paths[text].append(sum(row[token] for row, token in zip(log_probs, path, strict=True)))
        labellings[text].add(labels)
    return {text: np.logaddexp.reduce(scores) for text, scores in paths.items()}, labellings


def ranked(found):
    return [found, *found.alternatives]


def said(text, **doubts):
    """Sure logits for a text; `X=("Y", 3)` puts Y 3 nats behind each X."""
    rows = []
    for letter in text.replace(" ", "|"):
        rows += [torch.full((len(ENGLISH),), -30.0) for _ in range(2)]
        rows[-2][ENGLISH.tokens.index(letter)] = rows[-1][0] = 0
        if letter in doubts:
            rows[-2][ENGLISH.tokens.index(doubts[letter][0])] = -doubts[letter][1]
    return torch.stack(rows)


@given(seed=seeds, frames=st.integers(0, 5), vocabulary=st.sampled_from([LETTERS, PIECES]), impossible=st.booleans())
def test_unpruned_scores_are_those_of_enumeration_and_of_the_ctc_loss(seed, frames, vocabulary, impossible):
    logits = random_logits(seed, frames, vocabulary)
    log_probs = (
        logits.masked_fill(logits < logits.amax(1, True) - 4, -math.inf) if impossible else logits
    ).log_softmax(1)
    expected, labellings = by_enumeration(log_probs.tolist(), vocabulary)
    found = ranked(zoo.BeamSearch(vocabulary, 0.02, **UNPRUNED)(log_probs))
    assert {one.text: one.score for one in found} == pytest.approx(
        {text: score for text, score in expected.items() if score > -math.inf}, abs=1e-4
    )
    for one in found[:5] if frames else ():
        losses = [
            F.ctc_loss(
                log_probs, torch.tensor(labels, dtype=torch.long), (frames,), (len(labels),), vocabulary.blank, "sum"
            )
            for labels in labellings[one.text]
        ]
        assert one.log_prob == pytest.approx(torch.stack(losses).neg().logsumexp(0).item(), abs=1e-4)


@given(seed=seeds, vocabulary=st.sampled_from([LETTERS, PIECES]))
def test_unpruned_scores_with_a_language_model_and_hotwords(seed, vocabulary):
    def added(words):
        lengths = [0, *map(len, words)]
        lm = sum(Alternating().score(before, word)[0] for before, word in zip(lengths, words, strict=False))
        hot = 2 * words.count("ab") + 3 * list(pairwise(words)).count(("a", "b"))
        return 0.7 * (lm - 0.5 * lengths[-1]) + 0.4 * len(words) + 0.9 * hot

    log_probs = random_logits(seed, 5, vocabulary).log_softmax(1)
    options = {
        "lm": Alternating(),
        "lm_weight": 0.7,
        "word_bonus": 0.4,
        "hotwords": ["AB", "a b"],
        "hotword_weight": 0.9,
    }
    found = ranked(zoo.BeamSearch(vocabulary, 0.02, **options, **UNPRUNED)(log_probs))
    expected = {text: p + added(text.split()) for text, p in by_enumeration(log_probs.tolist(), vocabulary)[0].items()}
    assert {one.text: one.score for one in found} == pytest.approx(expected, abs=1e-4)
    assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)


@given(
    seed=seeds,
    cuts=st.lists(st.integers(0, 60), max_size=12),
    vocabulary=st.sampled_from([LETTERS, PIECES]),
    options=st.sampled_from([{}, {"beam": 2}, {"n_best": 3}, {"lm": Alternating(), "hotwords": "ab a"}]),
)
def test_any_cuts_give_the_same_and_so_does_each_result_on_the_way(seed, cuts, vocabulary, options, monkeypatch):
    monkeypatch.setattr(beam, "LONGEST_STEP", 7)
    search, logits = zoo.BeamSearch(vocabulary, 0.02, **options), random_logits(seed, 60, vocabulary)
    stream, fed = search.stream(), 0
    for chunk in logits.tensor_split(sorted(cuts)):
        stream.feed(chunk.numpy())
        assert stream.result() == search(logits[: (fed := fed + len(chunk))])


@given(seed=seeds, lengths=st.lists(st.integers(0, 20), min_size=1, max_size=4))
def test_batched_equals_alone(seed, lengths):
    search, logits = zoo.BeamSearch(PIECES, 0.02), random_logits(seed, 20 * len(lengths), PIECES).view(-1, 20, 5)
    rows = [row[:length] for row, length in zip(logits, lengths, strict=True)]
    assert search.batch(logits, torch.tensor(lengths)) == search.batch(rows) == list(map(search, rows))


@given(seed=seeds, vocabulary=st.sampled_from([LETTERS, PIECES]))
def test_greedys_text_has_greedys_times_and_confidences(seed, vocabulary):
    greedy = ctc.greedy(logits := random_logits(seed, 6, vocabulary), vocabulary, 0.02)
    found = ranked(zoo.BeamSearch(vocabulary, 0.02, **UNPRUNED)(logits))
    assert [one.words for one in found if one.text == greedy.text] == [greedy.words]


def test_paths_add_up_to_beat_the_greedy_one():
    log_probs = torch.tensor([[0.6, 0, 0.4, 0]] * 2).log()
    found = zoo.BeamSearch(LETTERS, 0.02)(log_probs)
    assert (ctc.greedy(log_probs, LETTERS, 0.02).text, found.text) == ("", "a")
    assert (math.exp(found.score), found.words[0].confidence) == pytest.approx((0.64, 0.4))


def test_an_n_gram_model_mends_a_word_and_keeps_one_that_it_lacks():
    search = zoo.BeamSearch(ENGLISH, 0.02, lm=zoo.load_lm(REFERENCES / "four.arpa.gz"))
    for one in (search, pickle.loads(pickle.dumps(search))):
        assert one(said("THQ ZYXXY IS", Q=("E", 3))).text == "THE ZYXXY IS"


@pytest.mark.parametrize("size", [2, 32])
def test_a_hotword_survives_pruning(size):
    logits = said("CALL QIOBHAN NOW", Q=("S", 9))
    logits[:8, 5:9] = -1  # other hypotheses, to fill the beam
    assert zoo.BeamSearch(ENGLISH, 0.02, beam=size, hotwords=["Siobhán"])(logits).text.endswith(" SIOBHAN NOW")


@pytest.mark.parametrize("hotword", ["newark", "new york", "ne", "ew"])
def test_a_partial_match_gives_its_bonus_back(hotword):
    logits, margins = said("NEQ YEAR", Q=("W", 1)), {"class_margin": 12, "margin": 14}
    assert zoo.BeamSearch(ENGLISH, 0.02, hotwords=[hotword])(logits) == zoo.BeamSearch(ENGLISH, 0.02, **margins)(logits)


@pytest.mark.parametrize("size", [1, 32])
def test_a_broken_promise_costs_no_word(size):
    logits = said("WAKE ME UP AT SEVEN IN THE MORNING", I=("T", 9), N=("H", 9))
    search = zoo.BeamSearch(ENGLISH, 0.02, beam=size, hotwords="wake me up at seven thirty", hotword_weight=4)
    assert search(logits).text == "WAKE ME UP AT SEVEN IN THE MORNING"


@pytest.mark.parametrize("text", ["GAMEWELL'S HAT", "THE GAMEWELLS", "D'GAMEWELL"])
def test_a_hotword_keeps_what_is_attached_to_it(text):
    logits = said(text, S=("-", 2), **{"'": ("|", 2)})
    assert zoo.BeamSearch(ENGLISH, 0.02, hotwords="Gamewell")(logits).text == text


def test_a_script_with_no_delimiter_keeps_its_hypotheses_short():
    stream = zoo.BeamSearch(vocabulary := zoo.Vocabulary(tuple("-abc")), 0.02, n_best=2).stream()
    stream.feed(random_logits(0, 1000, vocabulary))
    assert len(stream.result().text) > 300 and max(len(hypothesis[6]) for hypothesis in stream.beam) < 64


def test_a_phrase_may_start_within_a_failed_match():
    assert (
        zoo.BeamSearch(ENGLISH, 0.02, hotwords="la-la land")(said("LA LA LA LQND", Q=("A", 8))).text == "LA LA LA LAND"
    )


def test_a_hotword_that_the_language_model_lacks():
    search = zoo.BeamSearch(ENGLISH, 0.02, lm=zoo.load_lm(REFERENCES / "four.arpa.gz"), hotwords=["theodora"])
    assert search(said("THE ODORA", **{"|": ("-", 3)})).text == "THEODORA"


def test_hotwords_with_capitals_punctuation_and_no_spaces():
    vocabulary = zoo.Vocabulary(("-", "▁", "▁Jo", "▁jaw", ",", "北", "背", "京"), delimiter="▁")
    logits = 30.0 * F.one_hot(torch.tensor([3, 4, 1, 6, 7]), 8)
    logits[0, 2] = logits[3, 5] = 28
    assert zoo.BeamSearch(vocabulary, 0.02, hotwords=["JO", "北京"])(logits).text == "Jo, 北京"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"beam": 0}, "beam"), ({"hotwords": {"a": 2}}, "weights"),
     ({"beam": 2, "n_best": 3}, "n_best"), ({"hotwords": ["R2D2"]}, "'R2D2': it has no 2"),
     ({"lm": "lm.arpa"}, "load_lm"), ({"lm_weight": math.nan}, "finite"), ({"margin": -1}, "margins")],
)  # fmt: skip
def test_wrong_options(options, message):
    with pytest.raises(zoo.OptionError, match=message):
        zoo.BeamSearch(ENGLISH, 0.02, **options)


@pytest.mark.parametrize(
    ("scores", "message"),
    [(torch.zeros(3, 5), r"\[frames, 4\].* not \[3, 5\]"), (torch.zeros(1, 3, 4), "shape"), ([[0, 0, 0, 0]], "a list"),
     (torch.full((3, 4), 0.25), "probabilities"), (np.full((3, 4), np.nan), "NaN"), (np.full((1, 4), -np.inf), "-inf")],
)  # fmt: skip
def test_wrong_scores(scores, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.BeamSearch(LETTERS, 0.02)(scores)
