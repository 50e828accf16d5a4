"""Between text and the ids of a SentencePiece vocabulary."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

_RESERVED = re.compile(r"▁?<(pad|unk|/?s|extra_id_\d+)>")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """A SentencePiece model, as the bytes of its file, and added tokens, which are never split.

    The added tokens in `whole_words` are not looked for inside other words. To change a tokenizer, make a new one.
    """

    def __init__(self, model: bytes, added: Mapping[str, int] | None = None, whole_words: Iterable[str] = ()) -> None:
        from sentencepiece import SentencePieceProcessor  # here, so that a model without a tokenizer needs only torch

        self.model, self.added, self.whole_words = model, dict(added or {}), tuple(whole_words)
        self.processor = SentencePieceProcessor()
        self.processor.LoadFromSerializedProto(model)

    def __len__(self) -> int:
        return max(len(self.processor), max(self.added.values(), default=0) + 1)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no end token."""
        ids: list[int] = []
        for index, part in enumerate(self._added_pattern.split(text)):
            ids += [self.added[part]] if index % 2 else self.processor.Encode(part)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Sentinels and `<unk>` are spelled out. Padding, the end token and ids that have no piece are not."""
        pieces = (piece for piece in map(self.piece, ids) if piece.lstrip("▁") not in ("<pad>", "</s>"))
        return b"".join(map(_spelling, pieces)).decode(errors="replace").strip(" ")

    def piece(self, token: int) -> str:
        """With ▁ for a space. An added token starts a word, as `encode` drops the space before it."""
        if token in self._added_pieces:
            return self._added_pieces[token]
        return self.processor.IdToPiece(token) if 0 <= token < len(self.processor) else ""

    @cached_property
    def spellings(self) -> list[bytes]:
        """By id, the UTF-8 that a token adds to a text. Empty for those that are not text, such as sentinels."""
        pieces = self.processor.IdToPiece(list(range(len(self.processor)))) + [""] * (len(self) - len(self.processor))
        for token, piece in self._added_pieces.items():
            pieces[token] = piece
        return [b"" if _RESERVED.fullmatch(piece) else _spelling(piece) for piece in pieces]

    @cached_property
    def _added_pieces(self) -> dict[int, str]:
        return {token: text if text == "<unk>" else f"▁{text.lstrip('▁')}" for text, token in self.added.items()}

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        patterns = (
            rf"(?<!\w){re.escape(text)}(?!\w)" if text in self.whole_words else re.escape(text)
            for text in sorted(self.added, key=len, reverse=True)
        )
        return re.compile(f"({'|'.join(patterns) or '(?!)'})")


def _spelling(piece: str) -> bytes:
    byte = _BYTE.fullmatch(piece)  # a character that has no piece may be spelled byte by byte
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
