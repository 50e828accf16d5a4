"""When each token was spoken, from a decoder's cross-attention (as in Radford et al.'s release of Whisper)."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..transcript import UNSPACED

MEDIAN_FRAMES = 7


def token_frames(weights: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Attention [heads, N, T] of the steps that gave N tokens -> each token's first frame, and its most attended."""
    deviation, mean = (weights.std(1, keepdim=True, correction=0), weights.mean(1, keepdim=True))
    scores = (weights - mean) / (deviation + 1e-12)  # which tokens stand out at each frame
    scores = F.pad(scores, (MEDIAN_FRAMES // 2,) * 2, mode="replicate").unfold(2, MEDIAN_FRAMES, 1).median(-1).values
    starts, attention = warp(scores.mean(0).double().numpy()), weights.mean(0).numpy()
    ends = [*starts[1:], attention.shape[1]]
    peaks = [start + row[start : end + 1].argmax() for row, start, end in zip(attention, starts, ends, strict=True)]
    return starts, np.array(peaks)


def warp(scores: np.ndarray) -> np.ndarray:
    """[N, T] -> [N]: the column at which the best path from corner to corner enters each row (dynamic time warping).

    A path steps right, down, or both. Staying in a row adds up a stretch of it, so a running sum does a row at once.
    """
    best, entries = np.full(scores.shape[1], -np.inf), []
    best[0] = 0
    for number, row in enumerate(scores):
        diagonal = np.concatenate([[-np.inf], best[:-1]]) if number else best
        running = row.cumsum()
        entry = np.maximum(best, diagonal) + row - running
        entries.append((entry, diagonal > best))
        best = np.maximum.accumulate(entry) + running

    starts, column = [], scores.shape[1] - 1
    for entry, came_diagonally in reversed(entries):
        starts.append(column := int(entry[: column + 1].argmax()))
        column -= int(came_diagonally[column])
    return np.array(starts[::-1])


def words(spellings: Sequence[bytes]) -> Iterator[tuple[str, int, int]]:
    """Each word, after its space if it has one, with its first token and the last that is not punctuation.

    In a script without spaces, each token that starts on a letter starts a word.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    characters: list[tuple[int, str, int, int]] = []  # a word's number, a character, and its first and last token
    number, first, previous = 0, 0, " "
    for last, spelling in enumerate(spellings):
        for place, character in enumerate(text := decoder.decode(spelling)):
            unspaced = not place and character.isalnum() and UNSPACED.match(character) and UNSPACED.match(previous)
            number += bool(unspaced or (character.isspace() and not previous.isspace()))
            characters.append((number, previous := character, last if place else first, last))
        if text:
            first = last if decoder.getstate()[0] else last + 1  # a token may end within a character

    for _, group in groupby(characters, lambda entry: entry[0]):
        entries = list(group)
        if visible := [entry for entry in entries if not entry[1].isspace()]:
            spoken = [entry for entry in visible if entry[1].isalnum()] or visible
            space = " " if entries[0][1].isspace() else ""
            yield space + "".join(entry[1] for entry in visible), visible[0][2], spoken[-1][3]
