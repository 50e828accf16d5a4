"""What the classes of a CTC head spell."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    """One for each class, in order."""
    blank: int = 0
    delimiter: str = "|"
    """Stands for the space between words."""
    unspoken: tuple[int, ...] = ()
    """Classes that spell nothing although they are not the blank, such as `<s>`."""

    def __post_init__(self) -> None:
        if isinstance(self.tokens, Mapping):
            raise ValueError("tokens are a sequence in the order of the classes, such as sorted(ids, key=ids.get)")
        for index in (self.blank, *self.unspoken):
            if not 0 <= index < len(self):
                raise ValueError(f"class {index} is not among the vocabulary's {len(self)} tokens")
        if not self.delimiter:
            raise ValueError("the word delimiter is empty")

    def __len__(self) -> int:
        return len(self.tokens)

    def spell(self, index: int) -> str:
        """The text that a class adds to a transcript."""
        if index == self.blank or index in self.unspoken:
            return ""
        return self.tokens[index].replace(self.delimiter, " ")

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        """Of every class, with plain spaces."""
        return tuple(re.sub(r"\s", " ", self.spell(index)) for index in range(len(self)))

    @cached_property
    def letters(self) -> frozenset[str]:
        """Those that the classes can spell, folded. Tokens such as `<unk>` are not text."""
        return frozenset(folded("".join(text for text in self.spellings if not is_marker(text))))

    @cached_property
    def is_cased(self) -> bool:
        text = "".join(text for text in self.spellings if not is_marker(text))
        return text not in (text.lower(), text.upper())

    def nearest(self, text: str) -> str:
        """Folded, and without the accents and punctuation that no class spells. Other such characters stay."""
        letters = []
        for letter in folded(text):
            if letter not in self.letters and letter != " ":
                letter = "".join(
                    part for part in unicodedata.normalize("NFKD", letter.casefold()) if not unicodedata.combining(part)
                )
                if letter and unicodedata.category(letter[0])[0] in "PC":
                    letter = "" if letter == "'" else " "
            letters.append(letter)
        return "".join(letters)


def is_marker(spelling: str) -> bool:
    return len(spelling) > 2 and spelling[0] + spelling[-1] in ("<>", "[]")


def folded(text: str) -> str:
    """The same for any letter case, either way to encode an accent, and either apostrophe or sigma."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", text.lower()).replace("\u2019", "'").replace("\u03c2", "\u03c3")


def bare(word: str) -> str:
    """Without the punctuation around it."""
    if word.isalnum():
        return word
    return word.strip("".join(letter for letter in word if unicodedata.category(letter)[0] == "P"))
