"""Making transcripts comparable."""

import re
import unicodedata

_ASIDES = re.compile(r"\[[^\[\]]*\]|<[^<>]*>|\([^()]*\)")


def whisper_style(text: str) -> str:
    """Lower case, with no bracketed asides, and spaces for symbols and punctuation (Radford et al., 2022).

    Unlike Whisper's basic normaliser, this keeps combining marks, which are the vowels of Hindi and Thai.
    """
    text = unicodedata.normalize("NFKC", _ASIDES.sub("", text))
    return case_only("".join(" " if unicodedata.category(letter)[0] in "SP" else letter for letter in text))


def case_only(text: str) -> str:
    """Lower case and single spaces, so that "don't" stays one word, as LibriSpeech is scored."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


NORMALIZERS = {"whisper": whisper_style, "case": case_only}
