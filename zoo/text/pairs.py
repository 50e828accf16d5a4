"""What a row says of a text or a recording: its language, its words, their translation and its label."""

import os
import re
from typing import NamedTuple

from ..errors import ManifestError
from . import manifest
from .manifest import Record
from .normalize import spacing_only

# In order of preference. The short ones are fairseq's.
TEXT_FIELDS = (*manifest.TEXT_FIELDS, "src_text", "utt")
TRANSLATION_FIELDS = ("translation", "target_text", "tgt_text")
LABEL_FIELDS = ("label", "intent")
LANGUAGE_FIELDS = ("source_lang", "src_lang", "lang", "language", "locale")
TARGET_LANGUAGE_FIELDS = ("target_lang", "tgt_lang", "target_language")
COLUMNS = (*manifest.AUDIO_FIELDS, *TEXT_FIELDS)

_CODE = "[a-z]{2,3}(?:-[A-Za-z]+)?"
_COVOST = re.compile(rf"covost_v2\.({_CODE})_({_CODE})\.")


class Pair(NamedTuple):
    """Whatever the row lacks is empty."""

    language: str
    text: str = ""
    target_language: str = ""
    translation: str = ""
    label: str = ""


def has_audio(record: Record) -> bool:
    """Beside a text, `source` is more often its origin than its recording."""
    names = [name for name in manifest.AUDIO_FIELDS if name != "source" or record.first(TEXT_FIELDS) is None]
    return record.first([*names, "recordings"]) is not None


def read(record: Record, language: str | None = None, target_language: str | None = None) -> Pair:
    """A row's own languages come first, then those in the name of a CoVoST 2 file, and then the given ones."""
    covost = _COVOST.search(os.path.basename(record.where))
    if covost:
        language, target_language = covost.groups()

    def field(names: tuple[str, ...]) -> str:
        value = record.first(names)
        if value is not None and type(value) not in (str, int):
            raise ManifestError(f"{record.where}: its {names[0]} is {value!r:.40}, not text")
        text = "" if value is None else str(value)
        return spacing_only(re.sub(r"\\(.)", r"\1", text) if covost else text)  # its script writes \" for "

    text, label = field(TEXT_FIELDS), field(LABEL_FIELDS)
    # The label of a recording with no text is its language, as the folder that holds it gives that.
    if not (language := field(LANGUAGE_FIELDS) or language or ("" if text else label)):
        raise ManifestError(f"{record.where}: has no language in any of {', '.join(LANGUAGE_FIELDS)}; give --language")
    translation, target_language = field(TRANSLATION_FIELDS), field(TARGET_LANGUAGE_FIELDS) or target_language or ""
    if translation and not target_language:
        listed = ", ".join(TARGET_LANGUAGE_FIELDS)
        raise ManifestError(f"{record.where}: has no language for its translation in any of {listed}; give --to")
    return Pair(language, text, target_language if translation else "", translation, label)
