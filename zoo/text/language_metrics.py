"""Scores for language ID."""

from collections import Counter
from collections.abc import Sequence
from typing import Any


def is_same(reference: str, predicted: str) -> bool:
    """A code with no region matches every region: `en` is `en-US`, but `zh-CN` is not `zh-TW`."""
    first, second = (folded(code).split("-") for code in (reference, predicted))
    return all(a == b for a, b in zip(first, second, strict=False))


def language_scores(pairs: Sequence[tuple[str, str | None]]) -> dict[str, Any]:
    """Of (reference, prediction) pairs. No answer is a wrong one. The macro accuracy weighs all languages alike."""
    pairs = [(folded(gold), found) for gold, found in pairs]
    wrong = Counter((gold, found) for gold, found in pairs if found is None or not is_same(gold, found))
    clips, errors = Counter(gold for gold, _ in pairs), Counter(gold for gold, _ in wrong.elements())
    languages = {code: {"accuracy": 1 - errors[code] / clips[code], "clips": clips[code]} for code in sorted(clips)}
    return {
        "accuracy": 1 - wrong.total() / len(pairs),
        "macro_accuracy": sum(row["accuracy"] for row in languages.values()) / len(languages),
        "clips": len(pairs),
        "languages": languages,
        "confusions": [{"reference": gold, "predicted": found, "clips": n} for (gold, found), n in wrong.most_common()],
    }


def folded(code: str) -> str:
    return code.lower().replace("_", "-")
