"""Intent and slots as text to text: `Annotate: wake me at five` becomes `Other Other Other time alarm_set`."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

OUTSIDE = "Other"  # the tag of a word that is in no slot
_SIGN = re.compile(r"(?<![\w.-])(-\.?|\.)\d")  # -5 and .5 are not 5


class Part(NamedTuple):
    """A word as the model reads it, and where it stands in the user's text."""

    text: str
    word: int  # which of the user's space-separated words it is, or is cut from
    start: int  # in characters of those words, joined by single spaces
    end: int


@dataclass(frozen=True, kw_only=True)
class Tagging:
    """What a tagger was trained with. By default its labels are unknown and it reads words as they come."""

    prefix: str = "Annotate: "
    slots: tuple[str, ...] = ()  # the tags other than OUTSIDE
    intents: tuple[str, ...] = ()
    transcribes: bool = False  # an end-to-end model writes the words that it hears before their meaning

    lowercase: bool = False
    strip_punctuation: bool = False  # from both ends of a word
    split_after: str = ""  # characters that end a word and stay with it: ' gives l' heure
    split_at: str = ""  # characters that count as a space: - gives puis je

    def __post_init__(self) -> None:
        for name in ("slots", "intents"):
            if isinstance(labels := getattr(self, name), str):
                raise ValueError(f"{name} must be a list of labels, not one string")
            object.__setattr__(self, name, tuple(labels))
        _check_labels(*self.slots, *self.intents)
        if not all(isinstance(value, str) for value in (self.prefix, self.split_after, self.split_at)):
            raise ValueError("prefix, split_after and split_at must each be one string")
        if self.slots and not self.intents:
            raise ValueError("a label set needs its intents as well as its slots")

    def parts(self, words: Sequence[str]) -> list[Part]:
        """The model's words. One of the user's may give several, or none."""
        parts, offset = [], 0
        for number, word in enumerate(words):
            if self.strip_punctuation or "'" in self.split_after:
                word = word.replace("\u2019", "'")  # the apostrophe that phones and word processors type
            for start, end in self._cut(word):
                text = word[start:end].lower() if self.lowercase else word[start:end]
                if any(unicodedata.category(letter) not in ("Cc", "Cf") for letter in text):  # not just invisible
                    parts.append(Part(text, number, offset + start, offset + end))
            offset += len(word) + 1
        return parts

    def prompt(self, parts: Iterable[Part]) -> str:
        return self.prefix + " ".join(part.text for part in parts)

    def example(self, words: Sequence[str], tags: Sequence[str], intent: str) -> tuple[str, str]:
        """The source and target to train on.

        MASSIVE's French has a space after an apostrophe mostly where a slot starts. With `split_after="'"`
        every apostrophe gets one, so the source is the same wherever the slots are.
        """
        if len(words) != len(tags):
            raise ValueError(f"{len(words)} words have {len(tags)} tags")
        _check_labels(*tags, intent)
        parts = self.parts(words)
        return self.prompt(parts), " ".join([*(tags[part.word] for part in parts), intent])

    def _cut(self, word: str) -> Iterator[tuple[int, int]]:
        """Where each part of a word starts and ends."""
        start, last = self._stripped(word, 0, len(word))
        if word[last : last + 1] in tuple(self.split_after) and start == 0 < last:  # l' in "l' heure", not 'a quote'
            last += 1
        for index in range(start, last):
            if word[index] in self.split_after:
                yield self._stripped(word, start, index)[0], index + 1
                start = index + 1
            elif word[index] in self.split_at and not _SIGN.match(word, index):
                yield self._stripped(word, start, index)
                start = index + 1
        yield self._stripped(word, start, last)

    def _stripped(self, word: str, start: int, end: int) -> tuple[int, int]:
        def strippable(letter: str) -> bool:
            return self.strip_punctuation and unicodedata.category(letter)[0] == "P" and letter not in "%&#@"

        while start < end and strippable(word[start]) and not _SIGN.match(word, start):
            start += 1
        while start < end and strippable(word[end - 1]):
            end -= 1
        return start, end


def _check_labels(*labels: str) -> None:
    for label in labels:
        if not isinstance(label, str) or label.split() != [label]:
            raise ValueError(f"the label {label!r} is not one word")


def runs(tags: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """Each slot's tag, its first word, and the word after its last."""
    start = 0
    for tag, run in groupby(tags):
        end = start + len(list(run))
        if tag != OUTSIDE:
            yield tag, start, end
        start = end


def fitted(tags: Sequence[str], count: int) -> list[str]:
    """Cut or padded to one for each word, as Speech-MASSIVE scores them."""
    return [*tags[:count], *[OUTSIDE] * (count - len(tags))]
