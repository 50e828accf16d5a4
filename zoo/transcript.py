"""What every recogniser gives."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese, with their punctuation, put no spaces between words.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff00-\uffef]")


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    """Seconds from the start of the recording."""
    end: float
    confidence: float
    """The probability of the word's least certain token."""


@dataclass(frozen=True)
class Transcript:
    text: str
    words: tuple[Word, ...]
    language: str | None = None
    """That of most of the speech, if it was given or identified."""
    score: float | None = None
    """From a CTC beam search: `log_prob`, plus what the language model and hotwords add."""
    log_prob: float | None = None
    """From a CTC beam search: of the text, over all the alignments that the search kept."""
    alternatives: tuple["Transcript", ...] = ()
    """The others of the `n_best`, best first."""

    def spaced_words(self) -> tuple[Word, ...]:
        """One for each of `text.split()`. In a script without spaces, that may join several of `words`."""
        spaced, found = self.text.split(), list[Word]()
        for word in self.words:
            if 0 < len(found) <= len(spaced) and found[-1].word != spaced[len(found) - 1]:
                last = found.pop()
                confidence = min(last.confidence, word.confidence)
                word = replace(last, word=last.word + word.word, end=word.end, confidence=confidence)
            found.append(word)
        return tuple(found)


def joined(texts: Iterable[str]) -> str:
    """With a space between each two, but for the scripts that have none."""
    parts: list[str] = []
    for text in filter(None, texts):
        close = not parts or (UNSPACED.match(parts[-1][-1]) and UNSPACED.match(text))
        parts.append(text if close else f" {text}")
    return "".join(parts)
