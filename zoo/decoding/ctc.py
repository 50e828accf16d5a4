"""Greedy CTC decoding: take each frame's best class, merge repeats, drop blanks."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from ..transcript import Transcript, Word
from ..vocabulary import Vocabulary


def greedy(logits: Tensor | Iterable[Tensor], vocabulary: Vocabulary, frame_seconds: float) -> Transcript:
    """Decode one utterance's logits or log-probabilities [T, V], whole or in consecutive chunks."""
    words = []
    letters = _letters([logits] if isinstance(logits, Tensor) else logits, vocabulary)
    for is_space, group in groupby(letters, lambda letter: letter[0].isspace()):
        if not is_space:
            text, starts, ends, probabilities = zip(*group, strict=True)
            start, end = round(starts[0] * frame_seconds, 3), round(ends[-1] * frame_seconds, 3)
            words.append(Word("".join(text), start, end, round(min(probabilities), 4)))
    return Transcript(" ".join(word.word for word in words), tuple(words))


def _letters(chunks: Iterable[Tensor], vocabulary: Vocabulary) -> Iterator[tuple[str, int, int, float]]:
    """Each letter, with its token's first frame, the frame after its last, and its peak probability."""

    def frames() -> Iterator[tuple[int, float]]:
        for chunk in chunks:
            probabilities, classes = chunk.float().softmax(-1).max(-1)
            yield from zip(classes.tolist(), probabilities.tolist(), strict=True)

    start = 0
    for index, run in groupby(frames(), lambda frame: frame[0]):
        probabilities = [probability for _, probability in run]
        end = start + len(probabilities)
        for letter in vocabulary.spell(index):
            yield letter, start, end, max(probabilities)
        start = end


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
