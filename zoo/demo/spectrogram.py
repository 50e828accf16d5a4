"""A recording's spectrogram, with its words where they are said."""

from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from ..models.whisper import BASE, LogMel
from ..transcript import Word

RATE = BASE.sample_rate


def spectrogram(samples: Tensor, words: Sequence[Word]) -> np.ndarray:
    """Samples at `RATE` -> an image [height, width, 4]."""
    canvas = FigureCanvasAgg(Figure((14, 2.6), dpi=120, layout="constrained"))  # pyplot's state is shared by threads
    axes = canvas.figure.subplots()
    mels, extent = LogMel(BASE)(samples[None])[0].T, (0, len(samples) / RATE, 0, BASE.mels)
    axes.imshow(mels.numpy(), "magma", origin="lower", aspect="auto", extent=extent)
    axes.set(xlabel="Seconds", ylabel="Mel bin")
    for word in words:
        axes.axvspan(word.start, word.end, fill=False, edgecolor="white", linewidth=0.6)
        middle, turn = (word.start + word.end) / 2, 90 if len(words) > 16 else 0
        axes.text(middle, BASE.mels + 2, word.word, ha="center", va="bottom", rotation=turn, parse_math=False)
    canvas.draw()
    return np.array(canvas.buffer_rgba())
