"""Where a recording is quiet, from its loudness alone. Places are in frames of `hop` samples."""

import torch
import torch.nn.functional as F
from torch import Tensor

PAUSE_SECONDS = 0.3  # longer than the closure of a consonant
PHRASE_SECONDS = 1.5, 6.0
REACH_SECONDS, ABOVE_FLOOR_DB, BELOW_PEAK_DB = 1.0, 8, 35


def quietest(samples: Tensor, rate: int, hop: int, first: int, last: int) -> int:
    """The best frame to cut before, from `first` to `last`: the middle of a pause, and the latest of equal ones."""
    half = max(round(PAUSE_SECONDS * rate / hop / 2), 1)
    # Averaging decibels finds the pause, and each frame's own finds the dip where speech has no pause.
    loudness = _decibels(samples, hop)
    cost = F.avg_pool1d(loudness, 2 * half + 1, 1, half, count_include_pad=False) + 0.2 * loudness
    cost = cost[0, first : last + 1]
    return first + len(cost) - 1 - int(cost.flip(0).argmin())


def sounding(samples: Tensor, rate: int, hop: int) -> Tensor:
    """[T]: whether each frame stands out from the background around it, as speech does and steady noise does not."""
    loudness, reach = _decibels(samples, hop), round(REACH_SECONDS * rate / hop)
    smooth = F.avg_pool1d(loudness, 3, 1, 1, count_include_pad=False)
    peak, floor = (sign * F.max_pool1d(sign * smooth, 2 * reach + 1, 1, reach) for sign in (1, -1))
    return (loudness > torch.maximum(floor + ABOVE_FLOOR_DB, peak - BELOW_PEAK_DB))[0]


def phrases(samples: Tensor, rate: int, hop: int, first: int, last: int) -> list[tuple[int, int]]:
    """These frames, split at the best pause again and again until no part is long."""
    least, most = (round(seconds * rate / hop) for seconds in PHRASE_SECONDS)
    if last - first <= most:
        return [(first, last)]
    middle = quietest(samples, rate, hop, first + least, last - least)
    return phrases(samples, rate, hop, first, middle) + phrases(samples, rate, hop, middle, last)


def near(sound: Tensor, reach: int) -> Tensor:
    """From `sounding`, whether each frame is within this many of a sound."""
    return F.max_pool1d(sound[None].float(), 2 * reach + 1, 1, reach)[0] > 0


def _decibels(samples: Tensor, hop: int) -> Tensor:
    """[N] -> [1, T]. Differences of samples leave out an offset, and play down hum and rumble."""
    power = F.avg_pool1d(samples.diff(prepend=samples[:1]).square()[None], hop, ceil_mode=True)
    return 10 * power.add(1e-11).log10()
