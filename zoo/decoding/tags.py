"""Grammars for a tagger's output: a tag for each word, then an intent.

They work on spelling, so a label may be split into pieces in any way, and no output that reads right is ruled out.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import ZooError
from ..tagging import OUTSIDE, Tagging
from ..tokenizer import Tokenizer

MAX_LABEL_BYTES = 64  # with no label set
_OUTSIDE = OUTSIDE.encode()


@dataclass(frozen=True, slots=True)
class Place:
    """A `Constraint`: how far an output has come."""

    grammar: "LabelGrammar | OpenGrammar"
    left: int
    """How many labels are still to start. The current one is the intent if none is."""
    text: bytes = b""
    """The current label so far, with the space before it."""

    def allowed(self) -> np.ndarray:
        return self.grammar.allowed(self.left, self.text)

    def after(self, token: int) -> "Place":
        piece = self.grammar.spellings[token]
        if piece.startswith(b" ") and self.text.strip():
            return Place(self.grammar, self.left - 1, piece)
        return Place(self.grammar, self.left, self.text + piece)

    def guess(self) -> int | None:
        return self.grammar.guess(self.left, self.text)


class _Spelling:
    """Every way to spell one of some labels, piece by piece."""

    def __init__(self, labels: Sequence[str], tokenizer: Tokenizer, ids: dict[bytes, list[int]]) -> None:
        self.complete: set[bytes] = set()
        self.moves: defaultdict[bytes, set[int]] = defaultdict(set)  # from a text to what brings it nearer a label
        self.usual: dict[bytes, int] = {}  # the tokenizer's own next piece, for the first label that starts so
        for label in labels:
            # The first label needs no space before it, and a lone space may come before a piece that has its own.
            forms = [space + label.encode() for space in (b"", b" ", b"  ")]
            _, spelled, _ = [self._add(form, ids) for form in forms]
            if not spelled:
                raise ZooError(f"the tokenizer has no pieces to spell the label {label!r}")
            self.complete.update(forms)
            text = b""
            for token in tokenizer.encode(label):
                if token not in self.moves[text]:
                    break
                self.usual.setdefault(text, token)
                text += tokenizer.spellings[token]
        self.starts = {token for token in self.moves[b""] if tokenizer.spellings[token].startswith(b" ")}

    def _add(self, form: bytes, ids: dict[bytes, list[int]]) -> bool:
        """Working back from the end leaves out the moves that lead nowhere."""
        reachable = [len(form)]
        for start in reversed(range(len(form))):
            if tokens := [token for end in reachable for token in ids.get(form[start:end], ())]:
                self.moves[form[:start]].update(tokens)
                reachable.append(start)
        return reachable[-1] == 0


class LabelGrammar:
    """Exactly one known tag for each word, and then one known intent."""

    def __init__(self, tagging: Tagging, tokenizer: Tokenizer, end: int) -> None:
        self.spellings, self.end = tokenizer.spellings, end
        ids = defaultdict(list)
        for token, spelling in enumerate(self.spellings):
            if token != end and b" " not in spelling[1:]:
                ids[spelling].append(token)
        self.tags = _Spelling((OUTSIDE, *tagging.slots), tokenizer, ids)
        self.intents = _Spelling(tagging.intents, tokenizer, ids)
        self.endings = {end, *ids[b" "]}
        self.longest = max(map(len, self.tags.complete | self.intents.complete))
        self.among = _sorted(self.endings.union(*self.tags.moves.values(), *self.intents.moves.values()))
        self._allowed: dict[tuple[int, bytes], np.ndarray] = {}

    def start(self, words: int) -> Place:
        return Place(self, words)

    def max_tokens(self, words: int) -> int:
        return (words + 1) * self.longest + 2

    def allowed(self, left: int, text: bytes) -> np.ndarray:
        if left < 0:  # a lone space has followed the intent
            return _sorted([self.end])
        key = min(left, 2), text
        if key not in self._allowed:
            current, tokens = self._kind(left), set[int]()
            if text in current.complete:
                tokens = self._kind(left - 1).starts if left else self.endings
            self._allowed[key] = _sorted(tokens.union(current.moves.get(text, ())))
        return self._allowed[key]

    def guess(self, left: int, text: bytes) -> int | None:
        """The rest of this label, and then that no more slots come."""
        if left >= 0 and text not in self._kind(left).complete:
            return self._kind(left).usual.get(text)
        return self.tags.usual.get(b"") if left > 1 else None

    def _kind(self, left: int) -> _Spelling:
        return self.tags if left else self.intents


class OpenGrammar:
    """Well-formed labels, and about as many as are due.

    With no label set, an intent is known only by being last. Forcing the count would turn a tag too many into
    the intent, and an early intent into a tag. So the model ends when it will, and its tags are then fitted.
    """

    SPARE = 32  # labels beyond those due, after which the output must end

    def __init__(self, tokenizer: Tokenizer, end: int) -> None:
        self.spellings = tokenizer.spellings
        wordlike = re.compile(r" ?\S+| ")
        texts = (spelling.decode(errors="replace") for spelling in self.spellings)
        clean = [bool(wordlike.fullmatch(text)) and text.isprintable() and "\ufffd" not in text for text in texts]

        def pieces(test: Callable[[bytes], object]) -> np.ndarray:
            return np.array([ok and bool(test(piece)) for ok, piece in zip(clean, self.spellings, strict=True)])

        self.inside, spaced = pieces(lambda piece: piece[:1] != b" "), pieces(lambda piece: piece[:1] == b" ")
        self.starts = {
            "first": spaced | self.inside,
            "after space": pieces(bytes.strip),
            "next": spaced,
            "none": np.zeros_like(spaced),
        }
        self.towards_outside = pieces(lambda piece: piece.strip() and _OUTSIDE.startswith(piece.strip()))
        self.end = end
        self._selected: dict[object, np.ndarray] = {}

        self.usual, text = {}, b""
        for token in tokenizer.encode(OUTSIDE):
            if clean[token]:
                self.usual[text], text = token, text + self.spellings[token]

    def start(self, words: int) -> Place:
        return Place(self, words)

    def max_tokens(self, words: int) -> int:
        return (words + 1 + self.SPARE) * (MAX_LABEL_BYTES + 2) + 1

    def allowed(self, left: int, text: bytes) -> np.ndarray:
        label = text.strip()
        if not label:  # at the start, or after a lone space
            return self._select("after space" if text else "first", last=left == -self.SPARE, end=left == -1)
        # The intent is not OUTSIDE, unless it comes just when due.
        kind = "next" if left > -self.SPARE else "none"
        may_end, may_grow = label != _OUTSIDE or left == 0, len(label) < MAX_LABEL_BYTES
        return self._select(kind, last=left == 1 - self.SPARE, end=may_end, grow=may_grow)

    def _select(self, starts: str, *, last: bool, end: bool, grow: bool = False) -> np.ndarray:
        """The pieces that start a label, of which the last may not begin as OUTSIDE does; and others as asked."""
        if (key := (starts, last, end, grow)) not in self._selected:
            mask = self.starts[starts] & ~self.towards_outside if last else self.starts[starts].copy()
            if grow:
                mask |= self.inside
            mask[self.end] = end
            self._selected[key] = np.flatnonzero(mask)
        return self._selected[key]

    def guess(self, left: int, text: bytes) -> int | None:
        if text.strip() == _OUTSIDE:
            return self.usual.get(b"") if left > 1 else None
        return self.usual.get(text) if left > 0 else None


def _sorted(tokens: Iterable[int]) -> np.ndarray:
    return np.array(sorted(tokens), np.int64)
