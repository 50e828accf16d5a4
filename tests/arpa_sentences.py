"""Sentences to score an ARPA file on. They are drawn from it, so only their scores need storing."""

import gzip
import random
import re


def text_of(path):
    return (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode()


def sentences(path):
    """Runs of the model's own n-grams of every order, with unknown words among them."""
    entries = [
        line.split() for line in text_of(path).rpartition("\\data\\\n")[2].splitlines() if re.match(r"-\d", line)
    ]
    grams = [[word for word in entry if not re.fullmatch(r"-?\d+\.\d+|-99|<.*>", word)] for entry in entries]
    rng = random.Random(0)
    return [" ".join(word for _ in range(n % 6) for word in rng.choice([*grams, *[["zzz"]] * 40])) for n in range(120)]
