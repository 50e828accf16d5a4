"""Write the manifests of the small Mu2SLAM: the Asterisk prompts in five languages, and MASSIVE in three.

A prompt's English text decides its split in every language, so no translation of a test prompt is learnt.
Texts are in lower case with no punctuation, as the scripts follow no one rule for either.
"""

import argparse
import json
import zlib
from collections import defaultdict
from itertools import permutations
from pathlib import Path

from asterisk import VOICES, prompts

from zoo import audio
from zoo.text import manifest
from zoo.text.normalize import whisper_style

MAX_SECONDS = 10  # the few longer prompts are menus and speeches, which are not translated sentence by sentence
LOCALES = {"en": "en-US", "fr": "fr-FR", "de": "de-DE"}


def split_prompts():
    """Each prompt's split, and its rows by language."""
    by_name = defaultdict(dict)
    for language in VOICES:
        for name, row in prompts(language):
            if len(audio.read(row["audio_filepath"], 16_000)) <= MAX_SECONDS * 16_000:
                by_name[name][language] = row | {"text": whisper_style(row["text"])}
    found = [
        ({0: "test", 1: "dev"}.get(zlib.crc32(rows.get("en", {"text": name})["text"].encode()) % 10, "train"), rows)
        for name, rows in by_name.items()
    ]
    # Two English prompts may have one translation.
    learnt = {(row["lang"], row["text"]) for split, rows in found if split == "train" for row in rows.values()}
    for split, rows in found:
        yield split, {lang: row for lang, row in rows.items() if split == "train" or (lang, row["text"]) not in learnt}


def asterisk_rows():
    for split, rows in split_prompts():
        for row in rows.values():
            yield f"recognition-{split}", row
            yield f"unpaired-{split}", {"audio_filepath": row["audio_filepath"], "lang": row["lang"]}
            yield f"unpaired-{split}", {"text": row["text"], "lang": row["lang"]}
        for source, target in permutations(rows.values(), 2):
            pair = {"lang": source["lang"], "translation": target["text"], "target_lang": target["lang"]}
            yield f"speech-{split}", {"audio_filepath": source["audio_filepath"], **pair}
            yield f"text-{split}", {"text": source["text"], **pair}


def massive_rows(folder):
    by_id = defaultdict(dict)
    for language, locale in LOCALES.items():
        for record in manifest.records(next(folder.glob(f"{locale}.jsonl*")), ["utt"]):
            row = record.fields
            by_id[row["partition"], row["id"]][language] = text = row["utt"]
            yield f"intents-{language}-{row['partition']}", {"text": text, "lang": language, "label": row["intent"]}
            yield f"unpaired-{row['partition']}", {"text": text, "lang": language}
    for (split, _), texts in by_id.items():
        for source, target in permutations(texts, 2):
            pair = {"text": texts[source], "lang": source, "translation": texts[target], "target_lang": target}
            yield f"massive-{split}", pair


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("massive", type=Path, help="the folder with en-US.jsonl, fr-FR.jsonl and de-DE.jsonl")
    parser.add_argument("folder", type=Path)
    args, manifests = parser.parse_args(), defaultdict(list)
    for name, row in (*asterisk_rows(), *massive_rows(args.massive)):
        manifests[name].append(row)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, rows in manifests.items():
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
