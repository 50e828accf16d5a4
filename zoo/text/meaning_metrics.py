"""Scores for intent and slots: MASSIVE's (FitzGerald et al., 2022) and SLURP's (Bastianelli et al., 2020)."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from ..tagging import fitted, runs


@dataclass(frozen=True)
class Meaning:
    """A reference or a prediction. The default is a failure, which is wrong on every count."""

    intent: str | None = None
    slots: tuple[tuple[str, str], ...] | None = None
    """Types and values; None where slots are not labelled."""
    tags: tuple[str, ...] | None = None
    tagged: str | None = None
    """The words that the tags belong to, if known."""
    scenario: str | None = None
    action: str | None = None

    def labels(self) -> dict[str, str | None]:
        scenario, _, action = self.intent.partition("_") if self.intent else (None, None, None)
        return {"scenario": self.scenario or scenario, "action": self.action or action, "intent": self.intent}


Pairs = Sequence[tuple[Meaning, Meaning]]  # reference, prediction


@dataclass(frozen=True)
class Counts:
    tp: float = 0
    fp: float = 0
    fn: float = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.tp + other.tp, self.fp + other.fp, self.fn + other.fn)

    def scores(self) -> dict[str, float]:
        tp, fp, fn = self.tp, self.fp, self.fn
        precision, recall, f1 = (tp / (tp + wrong) if tp else 0.0 for wrong in (fp, fn, (fp + fn) / 2))
        return {"precision": precision, "recall": recall, "f1": f1, "tp": tp, "fp": fp, "fn": fn}


def tags_line_up(pairs: Pairs) -> bool:
    """Whether every prediction but the failures has tags for its reference's own words."""
    return all(
        gold.tags is not None
        and (predicted == Meaning() or (predicted.tags is not None and predicted.tagged in (None, gold.tagged)))
        for gold, predicted in _with_slots(pairs)
    )


def massive_scores(pairs: Pairs, *, by_position: bool) -> dict[str, float]:
    """Intent accuracy, micro slot F1 and exact match. A slot needs the right type, and the right place or value."""

    def slots(gold: Meaning, predicted: Meaning) -> Counts:
        if by_position:
            return _overlap(runs(gold.tags or ()), runs(fitted(predicted.tags or (), len(gold.tags or ()))))
        return _overlap(gold.slots or (), predicted.slots or ())

    scores = {"intent_accuracy": sum(gold.intent == predicted.intent for gold, predicted in pairs) / len(pairs)}
    if rows := [(slots(*pair), pair[0].intent == pair[1].intent) for pair in _with_slots(pairs)]:
        scores["slot_f1"] = sum((counts for counts, _ in rows), Counts()).scores()["f1"]
        scores["exact_match"] = sum(right and not (counts.fp or counts.fn) for counts, right in rows) / len(rows)
    return scores


def slurp_scores(pairs: Pairs) -> dict[str, dict[str, float]]:
    """Precision, recall and F1, with their counts, for each of the authors' measures."""
    counts = {
        name: sum((_overlap([gold.labels()[name]], [predicted.labels()[name]]) for gold, predicted in pairs), Counts())
        for name in ("scenario", "action", "intent")
    }
    if slots := [(gold.slots or (), predicted.slots or ()) for gold, predicted in _with_slots(pairs)]:
        counts["span"] = sum((_overlap(*pair) for pair in slots), Counts())
        counts["word_distance"] = sum((_nearest(*pair, _word_distance) for pair in slots), Counts())
        counts["char_distance"] = sum((_nearest(*pair, Levenshtein.normalized_distance) for pair in slots), Counts())
        counts["slu_f1"] = counts["word_distance"] + counts["char_distance"]
    return {name: found.scores() for name, found in counts.items()}


def _with_slots(pairs: Pairs) -> Pairs:
    return [(gold, predicted) for gold, predicted in pairs if gold.slots is not None]


def _overlap(gold: Iterable[object], predicted: Iterable[object]) -> Counts:
    due, given = Counter(gold), Counter(predicted)
    return Counts((due & given).total(), (given - due).total(), (due - given).total())


def _nearest(
    gold: Iterable[tuple[str, str]], predicted: Iterable[tuple[str, str]], distance: Callable[[str, str], float]
) -> Counts:
    """Each prediction uses up the nearest reference of its type: a hit, and its distance as both kinds of error."""
    counts, unused = Counts(), list(gold)
    for kind, value in predicted:
        if near := [(distance(due, value), index) for index, (other, due) in enumerate(unused) if other == kind]:
            error, index = min(near)
            counts += Counts(1, error, error)
            del unused[index]
        else:
            counts += Counts(fp=1)
    return counts + Counts(fn=len(unused))


def _word_distance(gold: str, predicted: str) -> float:
    return Levenshtein.distance(gold.split(), predicted.split()) / max(len(gold.split()), 1)
