"""Evening out loudness within a window of a long recording."""

import torch
import torch.nn.functional as F
from torch import Tensor

STEP_SECONDS = 0.1
REACH = 7  # steps to each side: longer than a syllable, so that speech keeps its own dynamics
SPEECH_BELOW_DB, NOISE_BELOW_DB, MAX_GAIN_DB = 6, 30, 40


def level(samples: Tensor, rate: int) -> Tensor:
    """Raise quiet stretches of [N] towards the loudest, but not so far that their background gets loud.

    A model trained on one voice at a time normalises a window as a whole, and then takes a quiet
    speaker beside a loud one for silence.
    """
    centred = (samples - samples.mean())[None]  # [1, N]
    power = 10 * F.avg_pool1d(centred.square(), round(STEP_SECONDS * rate), ceil_mode=True).add(1e-12).log10()
    speech, noise = (sign * F.max_pool1d(sign * power, 2 * REACH + 1, 1, REACH) for sign in (1, -1))  # [1, steps]
    gain = torch.minimum(power.max() - SPEECH_BELOW_DB - speech, power.max() - NOISE_BELOW_DB - noise)
    gain = F.avg_pool1d(gain.clamp(0, MAX_GAIN_DB), REACH, 1, REACH // 2, count_include_pad=False)
    return centred[0] * 10 ** (F.interpolate(gain[None], len(samples), mode="linear")[0, 0] / 20)
