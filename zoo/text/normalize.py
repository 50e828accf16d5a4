"""Making transcripts comparable."""

import re
import unicodedata

_ASIDES = re.compile(r"\[[^\[\]]*\]|<[^<>]*>|\([^()]*\)")


class _Spaces(dict[int, int]):
    """A table for `str.translate`, from symbols and punctuation to a space, that fills as it is used."""

    def __missing__(self, code: int) -> int:
        return self.setdefault(code, ord(" ") if unicodedata.category(chr(code))[0] in "SP" else code)


_SPACES = _Spaces()


def whisper_style(text: str) -> str:
    """Lower case, with no bracketed asides, and spaces for symbols and punctuation (Radford et al., 2022).

    Unlike Whisper's basic normaliser, this keeps combining marks, which are the vowels of Hindi and Thai.
    """
    text = unicodedata.normalize("NFKC", _ASIDES.sub("", text))
    return case_only(text.translate(_SPACES))


def case_only(text: str) -> str:
    """Lower case and single spaces, so that "don't" stays one word, as LibriSpeech is scored."""
    return spacing_only(text).lower()


def spacing_only(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


NORMALIZERS = {"whisper": whisper_style, "case": case_only}
