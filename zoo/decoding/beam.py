"""CTC prefix beam search (Hannun et al., 2014), with a language model and hotwords.

A hypothesis is a text and the class of its last frame. The blank is merely a class that spells nothing, so the paper's
two probabilities of a prefix are two hypotheses here. Paths that reach the same hypothesis add up.

Two things make it fast in Python. In most frames only one class is in the running, so such frames all join the step
before them. And once hypotheses differ only in words that can no longer matter, just the `n_best` go on.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from operator import itemgetter
from typing import Any

import numpy as np

from ..errors import OptionError
from ..transcript import Transcript
from ..vocabulary import Vocabulary
from . import ctc
from .fusion import HOTWORD_WEIGHT, LM_WEIGHT, WORD_BONUS, Fusion, LanguageModel, apart

BEAM = 32
# In nats, for classes and for hypotheses. Adding up paths makes good only a small deficit, a language model more, and
# a confident model leaves hotwords and alternatives far behind.
PLAIN_MARGINS, FUSED_MARGINS, WIDE_MARGINS = (3.0, 4.0), (7.0, 7.0), (12.0, 14.0)
MIN_CLASSES = 16  # a frame offers up to `beam` classes, or this many
LONGEST_STEP = 256  # frames
LONGEST_WORD = 64  # letters. Where a script has no spaces, a hypothesis would grow without end.
_TOO_LONG = re.compile(rf"[^ ]{{{LONGEST_WORD}}}")

# Plain tuples, as there are thousands a second.
# A class that a step's first frame may have: the class; its log-probability, less the frame's best; the text of the
# step, after another class and after the same; the class of the step's last frame; and the frame and the probability.
Arc = tuple[int, float, str, str, int, int, float]
# Where a hypothesis's likeliest path leaves the greedy one: what it has lost by that, the earlier trail, and an arc.
Trail = tuple[float, Any, Any]
# Its rank; the part of that which unfinished hotwords promise; the log-probability, less the greedy path's; what fusion
# has added for finished words, and its state; a hash of those words; the letters since; the last class; the trail.
Hypothesis = tuple[float, float, float, float, Any, int, str, int, Trail]
_rank, _future = itemgetter(0), itemgetter(4, 6, 7)


class BeamSearch:
    """`BeamSearch(vocabulary, 0.02, lm=lm)(log_probs).text`. It holds only settings, so threads can share it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        frame_seconds: float,
        *,
        beam: int | None = None,
        n_best: int = 1,
        lm: LanguageModel | None = None,
        lm_weight: float = LM_WEIGHT,
        word_bonus: float | None = None,
        hotwords: Iterable[str] | str | None = None,
        hotword_weight: float = HOTWORD_WEIGHT,
        class_margin: float | None = None,
        margin: float | None = None,
    ) -> None:
        """A class this far below its frame's best is not tried, and a hypothesis this far below the best is dropped."""
        if not all(isinstance(size, Integral) for size in (n_best, beam or 1)):
            raise OptionError(f"n_best and beam must be whole numbers, not {n_best!r} and {beam!r}")
        self.beam, self.n_best = max(BEAM, n_best) if beam is None else beam, n_best
        if not 1 <= n_best <= self.beam:
            raise OptionError(f"n_best must be from 1 to the beam, not {n_best} with a beam of {self.beam}")
        self.vocabulary, self.frame_seconds = vocabulary, frame_seconds
        self.spellings = np.array([apart(text) for text in vocabulary.spellings], object)
        if word_bonus is None:
            word_bonus = 0 if lm is None else WORD_BONUS
        hotwords = () if hotwords is None else hotwords
        self.fusion = Fusion(vocabulary, lm, lm_weight, word_bonus, hotwords, hotword_weight)

        margins = FUSED_MARGINS if self.fusion.active else PLAIN_MARGINS
        margins = WIDE_MARGINS if self.fusion.hotwords or n_best > 1 else margins
        self.class_margin = margins[0] if class_margin is None else class_margin
        self.margin = margins[1] if margin is None else margin
        if not (self.class_margin >= 0 and self.margin >= 0):
            raise OptionError(f"margins must be 0 or more, not {self.class_margin} and {self.margin}")

    def __call__(self, scores: ctc.Scores | Iterable[ctc.Scores]) -> Transcript:
        """Decode one utterance's logits or log-probabilities [T, V], whole or in consecutive chunks."""
        stream = self.stream()
        for chunk in ctc.chunks(scores):
            stream.feed(chunk)
        return stream.result()

    def batch(
        self, scores: Sequence[ctc.Scores] | ctc.Scores, lengths: Iterable[int] | None = None
    ) -> list[Transcript]:
        """Decode a list of [T, V], or [B, T, V] with each row's number of frames."""
        lengths = [len(row) for row in scores] if lengths is None else [int(length) for length in lengths]
        if len(lengths) != len(scores) or not all(0 <= n <= len(row) for n, row in zip(lengths, scores, strict=True)):
            raise OptionError("lengths needs a number of frames for each row, and none beyond the row's own")
        return [self(row[:length]) for row, length in zip(scores, lengths, strict=True)]

    def stream(self) -> "Stream":
        return Stream(self)

    def steps(self, log_probs: np.ndarray, starts: list[int], running: np.ndarray, offset: int) -> Iterator[list[Arc]]:
        """For the frames from each start to the next, an arc for each class that is `running` in the first."""
        best = log_probs.argmax(1)
        spelled = np.where(best[1:] == best[:-1], "", self.spellings[best[1:]]).tolist()  # what frame t + 1 adds
        best, spellings, most = best.tolist(), self.spellings, max(self.beam, MIN_CLASSES)
        rows, classes = running[starts[:-1]].nonzero()
        values = log_probs[np.array(starts)[rows], classes]
        order = np.lexsort((-values, rows))
        classes, values, bounds = classes[order].tolist(), values[order].tolist(), np.bincount(rows).cumsum().tolist()

        for (start, end), (first, last) in zip(pairwise(starts), pairwise([0, *bounds]), strict=True):
            arcs, second = [], best[start + 1] if end > start + 1 else None
            rest = "".join(spelled[start + 1 : end - 1])
            for place in range(first, min(last, first + most)):
                token, value = classes[place], values[place]
                after = rest if second is None or second == token else spellings[second] + rest
                final = token if second is None else best[end - 1]
                loss = value - values[first]
                arcs.append((token, loss, spellings[token] + after, after, final, offset + start, value))
            yield arcs

    def advance(self, beam: list[Hypothesis], arcs: list[Arc]) -> list[Hypothesis]:
        """Extend each hypothesis by each arc, merge those that meet, and prune. The best of each list is its first."""
        fusion, promised = self.fusion if self.fusion.active else None, bool(self.fusion.hotwords.phrases)
        floor = (max(map(_earned, beam)) if promised else _rank(beam[0])) - self.margin
        grown: dict[tuple[int, str, int], Hypothesis] = {}
        for rank, _, old_log_prob, old_bonus, old_state, old_past, old_letters, last, old_trail in beam:
            for arc in arcs:
                token, loss, fresh, repeated, final, _, _ = arc
                if rank + loss < floor:
                    break
                letters = old_letters + (repeated if token == last else fresh)
                bonus, state, past = old_bonus, old_state, old_past
                if len(letters) >= LONGEST_WORD:
                    letters = _TOO_LONG.sub(r"\g<0> ", letters)
                if " " in letters:
                    *words, letters = letters.split(" ")
                    for word in filter(None, words):
                        past = hash((past, word))
                        if fusion:
                            gain, state = fusion.finish(state, word)
                            bonus += gain

                log_prob = old_log_prob + loss
                trail = old_trail if arc is arcs[0] else (old_trail[0] + loss, old_trail, arc)
                if same := grown.get(key := (past, letters, final)):
                    log_prob, trail = _merged(same[2], same[-1], log_prob, trail)
                guess, promise = fusion.guess(state[1], letters) if fusion else (0.0, 0.0)
                grown[key] = (log_prob + bonus + guess, promise, log_prob, bonus, state, past, letters, final, trail)

        if len(grown) == 1:
            return [*grown.values()]
        if not promised:
            return self._best(grown.values(), _rank, self.beam)
        # A promise may be broken, so it must not push out the hypotheses that would then be the best.
        safe = self._best(grown.values(), _earned, self.beam // 2 + 1)
        hopeful = self._best(grown.values(), _rank, self.beam)
        return [*{id(hypothesis): hypothesis for hypothesis in hopeful + safe}.values()]

    def _best(self, hypotheses: Iterable[Hypothesis], by: Callable[[Hypothesis], float], most: int) -> list[Hypothesis]:
        ranked, kept = sorted(hypotheses, key=by, reverse=True), list[Hypothesis]()
        floor, rivals = by(ranked[0]) - self.margin, dict[object, int]()
        for hypothesis in ranked:
            if by(hypothesis) < floor or len(kept) == most:
                break
            # With the same state, letters and last class, the same lies ahead, so none can overtake another.
            rivals[future] = place = rivals.get(future := _future(hypothesis), 0) + 1
            if place <= self.n_best:
                kept.append(hypothesis)
        return kept

    def close(self, beam: list[Hypothesis]) -> list[tuple[float, float, Trail]]:
        """End the text. For each of the n best: its score, its log-probability and its trail."""
        texts: dict[int, tuple[float, float, Trail]] = {}
        for _, _, log_prob, bonus, state, past, letters, _, trail in beam:
            if letters:
                gain, state = self.fusion.finish(state, letters)
                bonus, past = bonus + gain, hash((past, letters))
            if same := texts.get(past):
                log_prob, trail = _merged(*same[1:], log_prob, trail)
            texts[past] = log_prob + bonus + self.fusion.end(state), log_prob, trail
        return sorted(texts.values(), key=_rank, reverse=True)[: self.n_best]


class Stream:
    """One utterance's state: `feed` it frames, and ask for the `result` whenever you like."""

    def __init__(self, search: BeamSearch) -> None:
        self.search, self.path = search, ctc.Path(search.vocabulary, search.frame_seconds)
        self.beam: list[Hypothesis] = [(0.0, 0.0, 0.0, 0.0, search.fusion.start, 0, "", -1, (0.0, None, None))]
        # The last step waits, as later frames may join it. So the steps are the same however the input is cut.
        self.waiting: list[Arc] = []
        self.unfinished = np.zeros((0, len(search.vocabulary)), np.float32)

    def feed(self, scores: ctc.Scores) -> None:
        """Take the next frames' logits or log-probabilities [T, V]."""
        for log_probs in ctc.log_probs(scores, self.search.vocabulary):
            offset = len(self.path) - len(self.unfinished)
            self.path.extend(log_probs)
            log_probs = np.concatenate([self.unfinished, log_probs])
            margin = min(self.search.class_margin, 1e30)  # an impossible class never runs
            running = log_probs >= log_probs.max(1, keepdims=True) - margin
            is_start = np.count_nonzero(running, 1) > 1
            is_start[0] = is_start[-offset % LONGEST_STEP :: LONGEST_STEP] = True
            starts = [*is_start.nonzero()[0].tolist(), len(log_probs)]

            *steps, self.waiting = self.search.steps(log_probs, starts, running, offset)
            self.unfinished = log_probs[starts[-2] :]
            for arcs in steps:
                self.beam = self.search.advance(self.beam, arcs)

    def result(self) -> Transcript:
        """The best transcript if the speech ended here, with the others of the n best as its `alternatives`."""
        found = []
        beam = self.search.advance(self.beam, self.waiting) if self.waiting else self.beam
        for score, log_prob, trail in self.search.close(beam):
            changes = []
            while trail[1] is not None:
                _, trail, (token, _, _, _, _, frame, value) = trail
                changes.append((frame, token, value))
            greedy = self.path.log_prob
            found.append(replace(self.path.transcript(changes), score=greedy + score, log_prob=greedy + log_prob))
        return replace(found[0], alternatives=tuple(found[1:])) if found[1:] else found[0]


def _earned(hypothesis: Hypothesis) -> float:
    return hypothesis[0] - hypothesis[1]


def _merged(a: float, a_trail: Trail, b: float, b_trail: Trail) -> tuple[float, Trail]:
    """Two sets of paths: their probabilities add up, and the likeliest path stays."""
    total = a + math.log1p(math.exp(b - a)) if a > b else b + math.log1p(math.exp(a - b))
    return total, b_trail if b_trail[0] > a_trail[0] else a_trail
