import itertools
import logging
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zoo
from zoo.decoding.constraint import Quoting
from zoo.decoding.search import Options, Request, search
from zoo.models.t5 import T5, T5Config

END = 1
TINY = T5Config(
    encoder_depth=1, decoder_depth=2, dim=16, heads=2, head_dim=8, inner_dim=16, tied=False, scale_output=False
)
seeds = st.integers(0, 10_000)


class Decoder:
    """A random T5 on random inputs, which notes the shape of each pass."""

    def __init__(self, seed, vocabulary, rows=1):
        torch.manual_seed(seed)
        self.model, self.passes = T5(replace(TINY, vocabulary_size=vocabulary)).eval().requires_grad_(False), []
        self.model.decoder.position.weight.normal_()
        self.source, self.lengths = torch.randint(vocabulary, (rows, 7)), torch.randint(1, 8, (rows,))

    def __call__(self, ids, *others):
        self.passes.append((*ids.shape, others[2].size))
        return self.model.output(self.model.decode(ids, *others))

    def search(self, requests, rows=slice(None), **options):
        return search(
            self, *self.model.encode(self.source[rows], self.lengths[rows]), requests, END, Options(**options)
        )

    def log_prob(self, ids, row=0, prompt=(0,), temperature=1.0):
        """With no cache and no search."""
        logits = self.model(self.source[[row]], torch.tensor([[*prompt, *ids[:-1]]]), self.lengths[[row]])
        return (logits[0, len(prompt) - 1 :] / temperature).log_softmax(-1)[range(len(ids)), list(ids)].sum().item()


@dataclass(frozen=True)
class Arbitrary:
    """Allows a random few tokens at each place, often only one, and guesses among them."""

    seed: int
    left: int

    def allowed(self):
        random = np.random.default_rng(self.seed)
        return np.unique(random.integers(2, 9, random.integers(1, 4))) if self.left else np.array([END])

    def after(self, token):
        assert token in self.allowed()
        return Arbitrary(hash((self.seed, token)) % 2**32, self.left - 1)

    def guess(self):
        return int(self.allowed()[-1]) if self.left and self.seed % 7 else None


def ids_of(found):
    return [[hypothesis.ids for hypothesis in row] for row in found]


@given(seed=seeds, penalty=st.sampled_from([-1, 0, 0.6, 1, 2]), temperature=st.sampled_from([0.5, 1, 1.25]))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty, temperature):
    decoder, limit = Decoder(seed, vocabulary=3), 5
    outputs = [(*ids, END) for size in range(limit) for ids in itertools.product((0, 2), repeat=size)]
    outputs += itertools.product((0, 2), repeat=limit)
    scores = {ids: decoder.log_prob(ids, temperature=temperature) / len(ids) ** penalty for ids in outputs}
    (found,) = decoder.search(
        [Request((0,), limit)], beam=64, n_best=6, length_penalty=penalty, temperature=temperature
    )
    assert [h.score for h in found] == pytest.approx(sorted(scores.values(), reverse=True)[:6], abs=1e-4)
    assert [h.score for h in found] == pytest.approx([scores[h.ids] for h in found], abs=1e-4)
    assert [h.truncated for h in found] == [h.ids[-1] != END for h in found]


@given(seed=seeds, size=st.integers(0, 30))
def test_drafted_equals_plain_greedy(seed, size):
    decoder, place, expected = Decoder(seed, vocabulary=9), Arbitrary(seed, size), ()
    for _ in range(size):
        token = max(place.allowed().tolist(), key=lambda token: decoder.log_prob((*expected, token)))
        expected, place = (*expected, token), place.after(token)
    for pass_size in (0, 3, 48):
        found = decoder.search([Request((0,), 99, Arbitrary(seed, size))], pass_size=pass_size)
        assert ids_of(found) == [[(*expected, END)]]


@given(
    seed=seeds,
    beam=st.sampled_from([1, 2, 5]),
    constrained=st.booleans(),
    sizes=st.lists(st.integers(1, 50), min_size=2, max_size=5),
)
def test_batched_and_drafted_equals_alone_and_scores_are_true(seed, beam, constrained, sizes):
    decoder, options = Decoder(seed, vocabulary=9, rows=len(sizes)), {"beam": beam, "n_best": beam, "length_penalty": 0}
    requests = [
        Request((0, 4, 5)[: 1 + size % 3], size, Arbitrary(seed + size, 40) if constrained else None) for size in sizes
    ]
    together = decoder.search(requests, pass_size=100, **options)
    for row, (request, found) in enumerate(zip(requests, together, strict=True)):
        assert ids_of([found]) == ids_of(decoder.search([request], [row], pass_size=0, **options))
        assert found[-1].score == pytest.approx(decoder.log_prob(found[-1].ids, row, request.prompt), abs=1e-3)


@given(seed=seeds, sizes=st.lists(st.integers(0, 3), min_size=2, max_size=4))
def test_only_rows_that_the_constraint_overrules_are_searched_again(seed, sizes):
    decoder = Decoder(seed, vocabulary=9, rows=len(sizes) + 1)
    free = ids_of(decoder.search([Request((0,), 6)] * (len(sizes) + 1)))
    requests = [*(Request((0,), 6, Arbitrary(seed, size)) for size in sizes), Request((0,), 6, Quoting((2, 3, 3, 5)))]
    greedy, wide, rescued = (ids_of(decoder.search(requests, **o)) for o in ({}, {"beam": 3}, {"rescue_beam": 3}))
    assert greedy[-1] == free[-1]
    assert rescued == [ours if ours == own else wider for ours, own, wider in zip(greedy, free, wide, strict=True)]


def test_finished_rows_leave_the_batch():
    decoder = Decoder(0, vocabulary=9, rows=3)
    decoder.search([Request((0,), 99, Arbitrary(0, size)) for size in (1, 5, 3)], pass_size=0)
    assert [rows for rows, _, _ in decoder.passes] == [3, 3, 2, 2, 1, 1]


def test_forced_tokens_are_fed_together():
    @dataclass
    class Fixed:
        ids: tuple

        def allowed(self):
            return np.array(self.ids[:1] or [END])

        def after(self, token):
            return Fixed(self.ids[1:])

        def guess(self):
            return self.ids[0] if self.ids else None

    decoder = Decoder(0, vocabulary=9)
    assert ids_of(decoder.search([Request((0,), 99, Fixed((3, 4, 5, 6)))], beam=4)) == [[(3, 4, 5, 6, END)]]
    assert decoder.passes == [(1, 5, 0)]


def test_the_cache_forgets_abandoned_hypotheses():
    decoder = Decoder(0, vocabulary=9)
    ((best,),) = decoder.search([Request((0,), 999, Arbitrary(0, 300))], beam=8, length_penalty=0)
    assert max(slots for _, _, slots in decoder.passes) < 4 * 300
    assert best.score == pytest.approx(decoder.log_prob(best.ids), abs=1e-2)


class TestGenerator:
    TEXT = "Annotate: mets l'alarme à sept heures"

    def test_a_cut_output_is_flagged_and_warned_of(self, t5, caplog):
        with caplog.at_level(logging.WARNING):
            assert not zoo.Generator(t5)(self.TEXT, max_tokens=17).truncated and not caplog.text
            assert zoo.Generator(t5)(self.TEXT, max_tokens=16).truncated
        assert 'sept heures": the output is cut off at the limit of 16 tokens' in caplog.text

    def test_n_best_come_in_order(self, t5):
        best = zoo.Generator(t5)(self.TEXT, beam=4, n_best=3)
        scores = [generation.score for generation in (best, *best.alternatives)]
        assert len(set(scores)) == 3 and scores == sorted(scores, reverse=True)

    def test_bad_texts_are_named_and_the_others_finish(self, t5):
        with pytest.raises(zoo.TextError, match="None: is NoneType, not text") as raised:
            zoo.Generator(t5)([None, self.TEXT, " \n", "caf\udce9", "☃" * 2000, "a" * 100_001])
        _, good, empty, *errors = raised.value.results
        assert (good.text, empty) == ("Other Other Other time time alarm_set", zoo.Generation())
        for error, cause in zip(errors, ["not UTF-8", "the limit is 4,096", "100,000 characters"], strict=True):
            assert cause in str(error)

    def test_nan_is_an_error(self, t5):
        t5.decoder.norm.weight.data.fill_(torch.nan)
        for task, beam in itertools.product((zoo.Generator, zoo.NLU), (1, 3)):
            with pytest.raises(zoo.TextError, match="gives NaN"):
                task(t5)(self.TEXT, beam=beam)

    @pytest.mark.parametrize(
        "options",
        [
            {"beam": 0},
            {"beam": 1.5},
            {"n_best": 2},
            {"temperature": 0},
            {"length_penalty": torch.nan},
            {"max_tokens": 0},
            {"batch_size": 0},
        ],
    )
    def test_bad_options_are_refused(self, t5, options):
        with pytest.raises(zoo.OptionError, match=next(iter(options))):
            zoo.Generator(t5)(self.TEXT, **options)
