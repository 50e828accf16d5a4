"""Write manifests for Debian's Asterisk prompts: `LANG-train.jsonl`, `LANG-dev.jsonl` and `LANG-test.jsonl`.

    apt-get install asterisk-core-sounds-{en,es,fr,it,ru}{,-g722}

A prompt's text decides its split, so no text is in two. Prompts with digits or notes in their text are left out.
"""

import argparse
import gzip
import json
import re
import zlib
from collections import defaultdict
from pathlib import Path

from zoo.text.normalize import whisper_style

VOICES = {
    "en": "en_US_f_Allison",
    "es": "es_MX_f_Allison",
    "fr": "fr_CA_f_June",
    "it": "it_IT_m_Carlo",
    "ru": "ru_RU_f_IvrvoiceRU",
}


def prompts(language):
    """Each prompt's name, which is the same in all languages, and its row."""
    script = f"/usr/share/doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
    with gzip.open(script, "rt", encoding="utf-8-sig") as lines:
        for name, _, text in (line.partition(":") for line in lines if not line.startswith(";")):
            file = Path("/usr/share/asterisk/sounds", VOICES[language], f"{name.strip()}.g722")
            if whisper_style(text) and not re.search(r"[\d\[(<]", text) and file.exists():
                yield name.strip(), {"audio_filepath": str(file), "text": text.strip(), "lang": language}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder, manifests = parser.parse_args().folder, defaultdict(list)
    for row in (row for language in VOICES for _, row in prompts(language)):
        split = {0: "test", 1: "dev"}.get(zlib.crc32(whisper_style(row["text"]).encode()) % 10, "train")
        manifests[f"{row['lang']}-{split}"].append(row)
    manifests["fr-few"] = manifests["fr-train"][::3]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in manifests.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
