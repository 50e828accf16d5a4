"""From a CTC model's scores to timed words. Greedy decoding takes each frame's best class, and merges repeats."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from ..errors import ZooError
from ..transcript import Transcript, Word
from ..vocabulary import Vocabulary

Scores = Tensor | np.ndarray
"""Logits or log-probabilities."""

BLOCK = 4096  # frames at a time, which bounds the memory that copies take


def greedy(logits: Scores | Iterable[Scores], vocabulary: Vocabulary, frame_seconds: float) -> Transcript:
    """Decode one utterance's logits or log-probabilities [T, V], whole or in consecutive chunks."""
    path = Path(vocabulary, frame_seconds)
    for chunk in chunks(logits):
        for block in log_probs(chunk, vocabulary):
            path.extend(block)
    return path.transcript()


def chunks(scores: Scores | Iterable[Scores]) -> Iterable[Scores]:
    return [scores] if isinstance(scores, Tensor | np.ndarray) else scores


def log_probs(scores: Scores, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Checked and normalised, in blocks of float32."""
    if not isinstance(scores, Tensor | np.ndarray) or scores.ndim != 2 or scores.shape[1] != len(vocabulary):
        found = list(scores.shape) if hasattr(scores, "shape") else f"a {type(scores).__name__}"
        raise ZooError(f"expected scores of shape [frames, {len(vocabulary)}], a column for each token, not {found}")
    for start in range(0, len(scores), BLOCK):
        block = scores[start : start + BLOCK] if len(scores) > BLOCK else scores
        block = block.detach().cpu().float() if isinstance(block, Tensor) else torch.from_numpy(np.array(block, "f"))
        if (given := block.numpy()).min() >= 0 and np.allclose(given.sum(1), 1, atol=1e-2):
            raise ZooError("these scores are probabilities; pass their logarithms, or the logits")
        if math.isnan((normalised := block.log_softmax(1).numpy()).max()):
            raise ZooError("these scores hold NaN or +inf, or a frame that is all -inf")
        yield normalised


class Path:
    """The greedy path: each frame's best class and its log-probability. Any other path is a list of changes to it."""

    def __init__(self, vocabulary: Vocabulary, frame_seconds: float) -> None:
        self.spellings, self.frame_seconds = vocabulary.spellings, frame_seconds
        self.classes, self.values = array("q"), array("f")
        # The last path that was spelled, its words, and some words' first frames and numbers.
        self._last = np.zeros(0, np.int64), list[Word](), list[tuple[int, int]]()

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def log_prob(self) -> float:
        return float(np.asarray(self.values).sum(dtype=np.float64))

    def extend(self, log_probs: np.ndarray) -> None:
        classes = log_probs.argmax(1)
        self.classes.frombytes(classes.tobytes())
        self.values.frombytes(log_probs[np.arange(len(classes)), classes].tobytes())

    def transcript(self, changes: Sequence[tuple[int, int, float]] = ()) -> Transcript:
        """A change is a frame, its class and the log-probability of that."""
        classes, values = np.array(self.classes), np.array(self.values)
        for frame, token, value in changes:
            classes[frame], values[frame] = token, value

        # A stream is asked again and again, so spell only from the word in which the path is new.
        (old_classes, words, marks), first = self._last, 0
        if marks:
            same = np.append(classes[: len(old_classes)] == old_classes, False).argmin()
            kept = max(bisect_left(marks, (same, 0)) - 1, 0)
            first, count = marks[kept] if kept else (0, 0)
            del words[count:], marks[kept:]
        self._spell(classes[first:], values[first:], first, words, marks)
        self._last = classes, words, marks
        return Transcript(" ".join([word.word for word in words]), tuple(words))

    def _spell(
        self, classes: np.ndarray, values: np.ndarray, offset: int, words: list[Word], marks: list[tuple[int, int]]
    ) -> None:
        changes = np.ones(len(classes) + 1, bool)
        changes[1:-1] = classes[1:] != classes[:-1]
        edges = changes.nonzero()[0]
        peaks, frames = np.maximum.reduceat(values, edges[:-1]).tolist(), (edges + offset).tolist()
        runs = zip(
            map(self.spellings.__getitem__, classes[edges[:-1]].tolist()), frames, frames[1:], peaks, strict=False
        )

        letters, first, last, least = "", 0, 0, 0.0
        for spelling, start, end, peak in [*filter(itemgetter(0), runs), (" ", 0, 0, 0.0)]:
            for letter in spelling:
                if letter != " ":
                    if not letters:
                        marks += [(start, len(words))] if start >= last else []
                        first, least = start, peak
                    letters, last, least = letters + letter, end, peak if peak < least else least
                elif letters:
                    words.append(timed(letters, first, last, least, self.frame_seconds))
                    letters = ""


def timed(text: str, start: int, end: int, log_prob: float, frame_seconds: float) -> Word:
    return Word(text, round(start * frame_seconds, 3), round(end * frame_seconds, 3), round(math.exp(log_prob), 4))


def seam(earlier: Tensor, later: Tensor) -> int:
    """Where to pass from one window's logits [T, V] to another's for the same frames.

    Two windows may place a letter a frame apart, and a cut between the two would lose or double it. So cut
    as far as can be from any frame on which they disagree, within the middle half, where both have context.
    """
    frames = torch.arange(len(earlier))
    margin = len(frames) // 4
    unsafe = (earlier.argmax(-1) != later.argmax(-1)) | (frames <= margin) | (frames >= len(frames) - 1 - margin)
    if unsafe.all():
        return len(frames) // 2
    return int((frames[:, None] - frames[unsafe]).abs().amin(1).argmax())
