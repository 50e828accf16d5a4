"""Finding the language model's weight and the word bonus that suit some speech."""

from collections.abc import Callable
from itertools import product

from ..decoding.fusion import LM_WEIGHT, WORD_BONUS

WEIGHTS, BONUSES = (0.25, 0.5, 1.0, 1.5, 2.0), (-2.0, 0.0, 2.0, 4.0)
STEPS = (0.25, 1.0), (0.125, 0.5)
TRIALS = len(WEIGHTS) * len(BONUSES) + 8 * len(STEPS) + 2  # at most


def tune(error_rate: Callable[[float, float], float]) -> tuple[float, float, float]:
    """The best weight and bonus, and their error rate: from a grid, and then from ever closer around the best.

    A small set gives many ties, which go to the settings nearest the defaults.
    """
    rates: dict[tuple[float, float], float] = {}

    def best_with(points: list[tuple[float, float]]) -> tuple[float, float]:
        rates.update({point: error_rate(*point) for point in dict.fromkeys(points) if point not in rates})
        return min(rates, key=lambda point: (rates[point], 4 * abs(point[0] - LM_WEIGHT) + abs(point[1] - WORD_BONUS)))

    weight, bonus = best_with([(LM_WEIGHT, WORD_BONUS), (0.0, 0.0), *product(WEIGHTS, BONUSES)])
    for across, up in STEPS:
        weights, bonuses = (max(weight - across, 0.0), weight, weight + across), (bonus - up, bonus, bonus + up)
        weight, bonus = best_with(list(product(weights, bonuses)))
    return weight, bonus, rates[weight, bonus]
