"""Respell MASSIVE, which has no digits, capitals or punctuation, as people and recognisers write.

    pip install text2num

LOCALE-digits.jsonl    the training rows that have a number, with digits: 7:30 p.m., 19h30
LOCALE-written.jsonl   the dev and test rows with digits, capitals and punctuation, and no space after l'
LOCALE-split.jsonl     the same with a space after each apostrophe and for each hyphen, as CTC models write French
"""

import argparse
import gzip
import json
import random
import re
from pathlib import Path

from text_to_num import alpha2digit

SLOT = re.compile(r"\[(\S+) : ([^\]]*)\]")
SLOT_OR_REST = re.compile(rf"{SLOT.pattern}|[^\[]+")
QUESTION = re.compile(r"(wh|how|is|are|do|can|could|will|qu[ei']|est|comment|combien|où|y a|peux|pouvez)")


def in_parts(annotated, change):
    """Apply `change(words, slot type)` inside each slot and between them."""
    return SLOT_OR_REST.sub(lambda m: f"[{m[1]} : {change(m[2], m[1])}]" if m[1] else change(m[0], ""), annotated)


def with_digits(annotated, language, rng):
    meridiem = rng.choice([r" \2.m.", r" \2.m.", r" \2m", r" \2m", r"\2m"])
    hour, colon = rng.choice(["h", "h", " h ", None]), rng.choice("::.")

    def change(words, kind):
        words = alpha2digit(words, language, 0 if kind in ("time", "date") else 2)  # "one" and "un" are seldom counts
        if kind == "date":
            words = re.sub(r"\b(19|20) ([12]\d)\b", r"\1\2", words)
        if kind == "time":
            words = re.sub(r"\b(\d\d?) ([0-5]\d)\b", rf"\1{colon}\2", words)
        words = re.sub(r"(\d) ([ap])(\. m\.|m\b)", rf"\1{meridiem}", words)
        words = re.sub(r"(\d) (percent|pour ?cent)\b", r"\1%", words)
        if hour:
            words = re.sub(
                r"(\d) heures?(?: (\d\d?)\b(?! heure))?\b", lambda m: f"{m[1]}{hour}{m[2] or ''}".strip(), words
            )
        return words

    return in_parts(annotated, change)


def punctuated(annotated, language):
    """A capital at the start and on names, a comma after a greeting, and a mark at the end."""
    text = in_parts(annotated, lambda words, kind: words.title() if re.search("person|place|artist", kind) else words)
    text = re.sub(r"^(\[\S+ : )?(\w)", lambda m: (m[1] or "") + m[2].upper(), text)
    text = re.sub(r"^(Olly|Alexa|Hey|Hi|Hello|Bonjour|Salut|Hé) ", r"\1, ", text)
    mark = {"en": "?", "fr": " ?"}[language] if QUESTION.match(annotated) else "."
    return text if plain(text).endswith(mark) else text + mark


def split(annotated):
    return in_parts(annotated, lambda words, _: re.sub(r"'(?=\w)", "' ", re.sub(r"(?<=\w)-(?=\w)", " ", words)))


def plain(annotated):
    return SLOT.sub(r"\2", annotated)


def respelled(row):
    language, annotated = row["locale"][:2], row["annot_utt"]
    digits = with_digits(annotated, language, random.Random(row["id"]))
    if row["partition"] == "train":
        return {"digits": digits} if digits != annotated else {}
    written = punctuated(digits.replace("' ", "'") if language == "fr" else digits, language)
    return {"written": written, "split": split(written)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("locales", nargs="+", metavar="FILE", help="MASSIVE's en-US or fr-FR, as .jsonl.gz")
    arguments, files = parser.parse_args(), {}
    for path in arguments.locales:
        with gzip.open(path) as lines:
            for row in map(json.loads, lines):
                for style, text in respelled(row).items():
                    line = json.dumps(row | {"utt": plain(text), "annot_utt": text}, ensure_ascii=False)
                    files.setdefault(f"{row['locale']}-{style}.jsonl", []).append(line + "\n")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (arguments.folder / name).write_text("".join(lines), encoding="utf-8")
