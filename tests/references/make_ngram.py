"""Store KenLM's scores for a 4-gram that IRSTLM builds, and for a folder's ARPA files. Needs kenlm and `irstlm`.

PYTHONPATH=tests python tests/references/make_ngram.py [FOLDER]
"""

import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import kenlm
from arpa_sentences import sentences, text_of

HERE = Path(__file__).parent


def build(scratch):
    lines = (HERE / "sentences.txt").read_text("utf-8").lower().splitlines()
    text, arpa = scratch / "text", scratch / "four.arpa"
    text.write_text("".join(f"<s> {' '.join(re.findall(r'[a-z]+', line))} </s>\n" for line in lines))
    subprocess.run(["irstlm", "tlm", f"-tr={text}", "-n=4", "-lm=wb", "-bo=yes", "-ps=no", f"-o={arpa}"], check=True)
    (HERE / "four.arpa.gz").write_bytes(gzip.compress(arpa.read_bytes(), mtime=0))
    return HERE / "four.arpa.gz"


def scores(path, scratch):
    """KenLM takes no text before the data, and only tabs around the words."""
    lines, order = ["\\data\\"], 0
    for line in text_of(path).rpartition("\\data\\\n")[2].splitlines():
        order += line.endswith("-grams:")
        if order and len(fields := line.split()) > order:
            line = "\t".join([fields[0], " ".join(fields[1 : order + 1]), *fields[order + 1 :]])
        lines.append(line)
    (scratch / "plain.arpa").write_text("\n".join([*lines, ""]))
    model = kenlm.Model(str(scratch / "plain.arpa"))
    return [round(model.score(sentence), 5) for sentence in sentences(path)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        stored = json.loads((output := HERE / "ngram_scores.json").read_bytes())
        others = [path for name in sys.argv[1:] for path in Path(name).glob("*") if path.name in stored]
        stored |= {path.name: scores(path, Path(folder)) for path in [build(Path(folder)), *others]}
        output.write_text(json.dumps(stored) + "\n")
