"""Print the tables of docs/performance.md: every task on its own, and then each beside its peers.

A part whose data is not given is left out. Each part is a script of its own, which may have more options.
"""

import argparse
import subprocess
import sys
from pathlib import Path

DATA = {
    "speech": "a manifest of English clips with transcripts",
    "french": "the same in French",
    "languages": "a manifest of clips with a lang",
    "commands": "a manifest of spoken commands, some with an intent",
    "massive": "one of MASSIVE's files",
    "noise": "a recording of noise",
}
PARTS = {
    "tasks": "tasks.py {speech} {languages} {commands} {massive}",
    "wav2vec2": "wav2vec2.py {speech}",
    "noise": "int8_noise.py {speech} {noise}",
    "whisper": "multilingual.py asr {french} --language fr",
    "langid": "multilingual.py langid {languages}",
    "conformer": "conformer.py",
    "tagging": "tagging.py {massive}",
    "mt5": "tagging.py {massive} --mt5-size",
    "generation": "generation.py",
    "bulk": "bulk.py",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, meaning in DATA.items():
        parser.add_argument(f"--{name}", metavar="FILE", help=meaning)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    args = parser.parse_args()
    given = {name: path for name in DATA if (path := getattr(args, name))}
    for part in args.only:
        print(f"\n## {part}\n", flush=True)
        try:
            script, *words = (word.format(**given) for word in PARTS[part].split())
        except KeyError as missing:
            print(f"Needs --{missing.args[0]}.")
            continue
        subprocess.run([sys.executable, Path(__file__).with_name(script), *words], check=True)
