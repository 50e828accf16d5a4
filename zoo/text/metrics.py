"""Word and character error rates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from ..errors import ZooError
from .normalize import whisper_style


@dataclass(frozen=True)
class ErrorRates:
    """Rates are fractions, over the whole set: all edits divided by all reference words or characters."""

    wer: float
    cer: float
    utterances: int
    words: int
    substitutions: int
    deletions: int
    insertions: int


def error_rates(pairs: Iterable[tuple[str, str]], normalize: Callable[[str], str] = whisper_style) -> ErrorRates:
    """Score (reference, hypothesis) pairs. Spaces between words count as characters."""
    edits = {"replace": 0, "delete": 0, "insert": 0}
    utterances = words = characters = character_edits = 0
    for pair in pairs:
        reference, hypothesis = map(normalize, pair)
        for edit in Levenshtein.editops(reference.split(), hypothesis.split()):
            edits[edit.tag] += 1
        character_edits += Levenshtein.distance(reference, hypothesis)
        utterances, words, characters = utterances + 1, words + len(reference.split()), characters + len(reference)
    if not words:
        raise ZooError("the references hold no words to score against")
    return ErrorRates(sum(edits.values()) / words, character_edits / characters, utterances, words, *edits.values())
