"""Print the sentences of some text files in lower case, less any that overlaps a manifest's references.

python benchmarks/lm_text.py MANIFEST... -- FILE... | lmplz -o 4 --prune 0 0 0 1 > lm.arpa
"""

import re
import sys
from pathlib import Path

from zoo.tasks.evaluation import references

RUN = 5  # words in common. A shorter reference must not be a whole sentence.


def runs(text):
    words = re.findall(r"[a-z]+(?:'[a-z]+)*", text.lower())
    return words, {tuple(words[start : start + RUN]) for start in range(max(len(words) - RUN + 1, 1))}


if __name__ == "__main__":
    split = sys.argv.index("--")
    held_out = {run for path in sys.argv[1:split] for row in references(path) for run in runs(row.text)[1]}
    for path in sys.argv[split + 1 :]:
        for sentence in re.split(r"(?<!Mr)(?<!Mrs)[.!?;]\W|\n\s*\n", Path(path).read_text("latin-1")):
            words, own = runs(sentence)
            if words and held_out.isdisjoint(own):
                print(*words)
