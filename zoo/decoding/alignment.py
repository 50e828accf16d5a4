"""Forced alignment: the likeliest CTC path that spells a known text, for its words' times.

The path may spell a word with any tokens, in any letter case. At a price, it may pass over speech that the text
lacks, and text that the speech lacks. What no token can spell, such as a number in digits, stands for any speech.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np

from ..errors import TextError
from ..transcript import Transcript, Word
from ..vocabulary import Vocabulary, bare, folded, is_marker
from . import ctc
from .fusion import apart

UNWRITTEN, WILDCARD = 2.0, 0.2  # in nats a frame, below the best class
UNSPOKEN, UNSPOKEN_LETTER = 40.0, 3.0  # for leaving out a passage, and for each of its letters
PIECE_FRAMES, ANCHOR_WORDS = 1000, 4  # a long recording is cut amid this many words that the model hears as written
MAX_CELLS = 1 << 29  # frames times states in one piece, at under two bytes each
GAP, ANY = -2, -1  # two more columns, after the classes'

Span = tuple[int, int, float]
"""A word's first frame, the frame after its last, and the peak log-probability of its least certain token."""


def align(
    scores: ctc.Scores | Iterable[ctc.Scores], text: str, vocabulary: Vocabulary, frame_seconds: float
) -> Transcript:
    """The text's words as written, timed by one utterance's logits or log-probabilities [T, V], whole or in chunks."""
    blocks = [block for chunk in ctc.chunks(scores) for block in ctc.log_probs(chunk, vocabulary)]
    log_probs = np.concatenate([np.zeros((0, len(vocabulary)), np.float32), *blocks])
    written = [part for word in text.split() for part in _characters(word)]
    words = [" ".join(filter(None, map(bare, vocabulary.nearest(word).split()))) for word in written]
    spoken = [word for word in words if word]

    spans: list[Span | None] = []
    cuts = [(0, 0), *_anchors(log_probs, spoken, vocabulary), (len(log_probs), len(spoken))]
    for (start, first), (end, last) in pairwise(cuts):
        spans += _Lattice(spoken[first:last], vocabulary).spans(log_probs[start:end], start)
    if 2 * spans.count(None) > len(spans):
        raise TextError("most of its text is not spoken in it")

    timed, remaining = list[Word](), iter(spans)
    for word, letters in zip(written, words, strict=True):
        if letters and (span := next(remaining)):
            timed.append(ctc.timed(word, *span, frame_seconds))
        else:
            at = timed[-1].end if timed else 0.0
            timed.append(Word(word, at, at, 0.0))  # mere punctuation, or not spoken
    return Transcript(" ".join(text.split()), tuple(timed))


def _characters(word: str) -> list[str]:
    """A word; or in a script without spaces its characters, each with the punctuation that follows it."""
    parts: list[str] = []
    for part in apart(word).split():
        parts.append(parts.pop() + part if parts and not bare(part) else part)
    return parts


def _anchors(log_probs: np.ndarray, words: list[str], vocabulary: Vocabulary) -> Iterator[tuple[int, int]]:
    """A frame, and the number of words before it. Aligning piece by piece makes time and memory linear."""
    if len(log_probs) < 2 * PIECE_FRAMES:
        return
    from rapidfuzz.distance import Levenshtein

    heard = ctc.greedy(log_probs, vocabulary, 1).words
    units = [(folded(bare(part)), word) for word in heard for part in apart(word.word).split()]
    last = 0
    for match in Levenshtein.opcodes([text for text, _ in units], words, score_hint=64):
        if match.tag == "equal":
            for place in range(match.src_start + ANCHOR_WORDS // 2, match.src_end - ANCHOR_WORDS // 2 + 1):
                before, after = units[place - 1][1], units[place][1]
                if before is not after and (frame := int(before.end + after.start) // 2) >= last + PIECE_FRAMES:
                    yield (last := frame), match.dest_start + place - match.src_start


class _Lattice:
    """Every way to spell some words. A state is a token at a place in the text, a blank within a word, or a gap."""

    def __init__(self, words: list[str], vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.tokens = defaultdict[str, list[int]](list)
        for token, spelling in enumerate(vocabulary.spellings):
            if not is_marker(spelling) and (letters := folded(spelling).strip()):
                self.tokens[letters].append(token)
        self.longest = max(map(len, self.tokens), default=0)

        self.columns, self.words, self.sources = [GAP], [-1], [[0]]
        self.ends, self.gaps = [0], [0]  # the states that have spelled all the text so far, and the gaps between words
        for number, word in enumerate(words):
            for part in word.split():
                self.ends = self._add_word(part, number, self.ends)
            self.gaps.append(self.ends[-1])
        self.prices = UNSPOKEN_LETTER * np.cumsum([0, *map(len, words)])  # of leaving out the text up to each gap

    def _add_word(self, word: str, number: int, before: list[int]) -> list[int]:
        arrived = defaultdict[int, list[int]](list, {0: before})
        for place in range(len(word)):
            if place and arrived[place]:
                arrived[place].append(self._add_state(self.vocabulary.blank, -1, arrived[place]))
            for end, token in self._continuations(word, place) if arrived[place] else ():
                # The same token twice in a row would be heard as one.
                sources = [state for state in arrived[place] if self.columns[state] != token or token == ANY]
                arrived[end].append(self._add_state(token, number, sources))
        return [*arrived[len(word)], self._add_state(GAP, -1, arrived[len(word)])]

    def _continuations(self, word: str, place: int) -> list[tuple[int, int]]:
        """The tokens that can come next, and the place after each."""
        ends, spellings = range(place + 1, min(place + self.longest, len(word)) + 1), self.vocabulary.spellings
        found = [(end, token) for end in ends for token in self.tokens.get(word[place:end], ())]
        found = [(end, token) for end, token in found if not place or spellings[token][0] != " "]
        if any(end == place + 1 for end, _ in found):
            return found
        return [
            *found,
            (next((end for end in range(place + 1, len(word)) if word[end] in self.tokens), len(word)), ANY),
        ]

    def _add_state(self, column: int, word: int, sources: list[int]) -> int:
        self.sources.append([len(self.columns), *sources])
        self.columns.append(column)
        self.words.append(word)
        return len(self.columns) - 1

    def spans(self, log_probs: np.ndarray, start: int) -> list[Span | None]:
        """For each word, or None if it is left out."""
        if len(log_probs) * len(self.columns) > MAX_CELLS:
            raise TextError("its text differs too much from the speech, for too long, to be aligned")
        spans: list[Span | None] = [None] * (len(self.gaps) - 1)
        for state, run in groupby(enumerate(self._viterbi(self._with_gaps(log_probs))), itemgetter(1)):
            frames, word, column = [frame for frame, _ in run], self.words[state], self.columns[state]
            if word >= 0:
                peak = -np.inf if column == ANY else float(log_probs[frames, column].max())
                first, _, least = spans[word] or (start + frames[0], 0, peak)
                spans[word] = first, start + frames[-1] + 1, min(least, peak)
        return spans

    def _with_gaps(self, log_probs: np.ndarray) -> np.ndarray:
        """[T, V] -> [T, V + 2]."""
        silent = [token for token, spelling in enumerate(self.vocabulary.spellings) if not spelling.strip()]
        best = log_probs.max(1, keepdims=True)
        gap = np.maximum(log_probs[:, silent].max(1, keepdims=True), best - UNWRITTEN)
        return np.concatenate([np.maximum(log_probs, -1e4), gap, best - WILDCARD], 1)

    def _viterbi(self, log_probs: np.ndarray) -> list[int]:
        """Each frame's state. After a frame in a gap, the path may leap to any later gap."""
        width, columns, gaps = max(map(len, self.sources)), np.array(self.columns), np.array(self.gaps)
        sources = np.array([row + row[:1] * (width - len(row)) for row in self.sources])  # [S, width]
        scores, choices = np.full(len(columns), -np.inf), np.empty((len(log_probs), len(columns)), np.uint8)
        scores[0], states, in_gaps = 0, np.arange(len(columns)), np.empty((len(log_probs), len(gaps)))
        for frame, row in enumerate(log_probs):
            offers = scores[sources]
            choices[frame] = chosen = offers.argmax(1)
            scores = offers[states, chosen] + row[columns]
            in_gaps[frame] = own = scores[gaps] + self.prices
            scores[gaps] = np.maximum(own, np.maximum.accumulate(own) - UNSPOKEN) - self.prices

        state, path = max(self.ends, key=scores.__getitem__), []
        for chosen, own in zip(choices[::-1], in_gaps[::-1], strict=True):
            if self.gaps[place := bisect_right(self.gaps, state) - 1] == state:
                origin = int(own[: place + 1].argmax())
                state = self.gaps[origin] if own[origin] - UNSPOKEN > own[place] else state
            path.append(state)
            state = self.sources[state][chosen[state]]
        return path[::-1]
