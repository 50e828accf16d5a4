"""Between text and the ids of a byte-level BPE vocabulary, such as Whisper's."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

# A piece is written with one printable character for each byte: the byte's own if it has one, or else from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CHARACTERS = {byte: 256 + place for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTES = {character: byte for byte, character in _CHARACTERS.items()}
# Merges stay within these runs. `re` has no Unicode categories, so it sees a text with ASCII stand-ins.
_RUNS = re.compile(r"'(?:s|t|re|ve|m|ll|d)| ?[A-Za-z]+| ?\d+| ?[^\sA-Za-z\d]+|\s+(?!\S)|\s+")


@dataclass(frozen=True, repr=False)
class BytePairTokenizer:
    pieces: tuple[str, ...]
    """By id, which is also the order of the merges."""
    special: tuple[str, ...] = ()
    """The tokens after them, such as `<|fr|>`. They are not text, so `encode` never gives them."""

    def __post_init__(self) -> None:
        if not {ord(character) for character in set("".join(self.pieces))} <= {*_PRINTABLE, *_BYTES}:
            raise ValueError("the pieces are not those of a byte-level vocabulary")

    def __len__(self) -> int:
        return len(self.pieces) + len(self.special)

    @cached_property
    def ids(self) -> dict[str, int]:
        """Of every piece and special token."""
        return {piece: token for token, piece in enumerate(self.pieces + self.special)}

    @cached_property
    def spellings(self) -> list[bytes]:
        return list(map(self.spell, range(len(self))))

    def encode(self, text: str) -> list[int]:
        """Whisper's transcripts start with a space, so give one."""
        return [self.ids[piece] for run in _runs(text) for piece in self._merged(run)]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.spell, ids)).decode(errors="replace")

    def spell(self, token: int) -> bytes:
        """The UTF-8 that a token adds to a text, which may be part of a character."""
        return self.pieces[token].translate(_BYTES).encode("latin-1") if token < len(self.pieces) else b""

    def _merged(self, run: str) -> list[str]:
        parts, never = list(run.encode().decode("latin-1").translate(_CHARACTERS)), len(self.pieces)
        while len(parts) > 1:
            rank, place = min((self.ids.get(a + b, never), place) for place, (a, b) in enumerate(pairwise(parts)))
            if rank >= never:
                break
            parts[place : place + 2] = [self.pieces[rank]]
        return parts


def _runs(text: str) -> Iterator[str]:
    def stand_in(character: str) -> str:
        if character.isascii() or character.isspace():
            return character
        return {"L": "x", "N": "0"}.get(unicodedata.category(character)[0], "#")

    return (text[run.start() : run.end()] for run in _RUNS.finditer("".join(map(stand_in, text))))
