"""Timed words as SubRip and WebVTT subtitles."""

import html
import textwrap
from collections.abc import Iterable, Iterator

from ..transcript import UNSPACED, Word, joined

LINE_WIDTH, CUE_SECONDS, PAUSE_SECONDS = 42, 7.0, 0.7
# SubRip has no escapes, and players read <...> and {...} as markup. These characters look alike and are inert.
_SRT_INERT = str.maketrans("<>{}", "\u2039\u203a\uff5b\uff5d")


def srt(words: Iterable[Word]) -> str:
    return "".join(
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text.translate(_SRT_INERT)}\n\n"
        for number, (start, end, text) in enumerate(_cues(words), start=1)
    )


def vtt(words: Iterable[Word]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}\n\n"
        for start, end, text in _cues(words)
    )


def _cues(words: Iterable[Word]) -> Iterator[tuple[float, float, str]]:
    """Start, end and text of each cue: up to two lines, and never across a pause."""
    cue: list[Word] = []
    for word in words:
        closing = not word.word.strip("?!;:»")  # French sets these apart, and they must not start a cue
        if (
            cue
            and not closing
            and (
                word.start - cue[-1].end > PAUSE_SECONDS
                or word.end - cue[0].start > CUE_SECONDS
                or len(_lines([*cue, word])) > 2
            )
        ):
            yield cue[0].start, cue[-1].end, "\n".join(_lines(cue))
            cue = []
        cue.append(word)
    if cue:
        yield cue[0].start, cue[-1].end, "\n".join(_lines(cue))


def _lines(cue: list[Word]) -> list[str]:
    text = joined(word.word for word in cue)
    return textwrap.wrap(text, LINE_WIDTH, break_long_words=bool(UNSPACED.search(text)), break_on_hyphens=False)


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
