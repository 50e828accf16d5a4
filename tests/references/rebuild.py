"""Make the stored references again, in place, with the original libraries. Each gets an environment in .envs.

python tests/references/rebuild.py [--only PART...]
"""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent.resolve()
TORCH = f"torch=={version('torch').partition('+')[0]}"
TRANSFORMERS = f"{TORCH} transformers==5.27.1 sentencepiece protobuf av"
NEMO = "torch==2.13.0 nemo_toolkit[asr]==2.7.3 sentencepiece==0.2.1"  # NeMo needs torch.jit.script, which 2.16 lacks
OLD_NEMO = "torch==2.13.0 -r old_nemo.txt; --no-build-isolation youtokentome"  # which does not say that it needs Cython
# Each part's packages, in which ; starts another call of pip, and its scripts.
PARTS = {
    "transformers": (TRANSFORMERS, ["make_hubert.py", "make_t5.py", "make_whisper.py", "make_fitted.py transformers"]),
    "real": (TRANSFORMERS, ["make_t5.py --real", "make_whisper.py --real {data}/multilingual/fleurs"]),
    "nemo": (NEMO, ["make_nemo.py", "make_fitted.py nemo"]),
    "old-nemo": (OLD_NEMO, ["make_nemo.py", "make_fitted.py nemo"]),
    "kenlm": ("kenlm==0.3.0", ["make_ngram.py {data}/arpa"]),
}


def rebuild(part, data):
    packages, scripts = PARTS[part]
    python = HERE / ".envs" / ("transformers" if packages == TRANSFORMERS else part) / "bin" / "python"
    base = sys.executable if packages == TRANSFORMERS else "python3.12"  # the others do not install on ours
    subprocess.run([base, "-m", "venv", python.parents[1]], check=True)
    for words in map(str.split, packages.split(";")):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *words], check=True, cwd=HERE)
    paths = os.pathsep.join(map(str, HERE.parents[:2]))  # for the tests' helpers, and our reader of audio
    for script in scripts:
        words = [word.format(data=data) for word in script.split()]
        subprocess.run([python, *words], check=True, cwd=HERE, env=os.environ | {"PYTHONPATH": paths})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    for part in parser.parse_args().only:
        print(f"## {part}", flush=True)
        rebuild(part, Path(os.environ.get("ZOO_TEST_DATA", "absent")).resolve())
