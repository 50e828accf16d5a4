"""What the tasks share: calls on one input or many."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor, nn

from .. import checkpoint
from ..audio import Audio
from ..audio.windows import Windowing
from ..errors import AudioError, CheckpointError, InputError, OptionError
from ..layers import centre
from ..models.heads import CTC, Classifier, Seq2Seq, SpeechEncoder
from ..models.mu2slam import Mu2SLAM
from ..models.t5 import T5
from ..models.whisper import Whisper
from .batching import Batcher, Forward

SILENCE = 2.0**-15  # one step of 16-bit audio
MIN_SECONDS = 0.2
KINDS: dict[type, str] = {
    CTC: "a speech model with a CTC head",
    Classifier: "a speech model with a classifier",
    Seq2Seq: "a speech model with a decoder",
    T5: "a T5",
    Whisper: "a Whisper",
    Mu2SLAM: "a Mu2SLAM",
}


class AudioCalls[Result]:
    """Calls on one recording or many, for a subclass that has `each`."""

    @overload
    def __call__(
        self, audio: Audio, *, sample_rate: int | None = ..., batch_size: int | None = ..., **options: Any
    ) -> Result: ...

    @overload
    def __call__(
        self, audio: Iterable[Audio], *, sample_rate: int | None = ..., batch_size: int | None = ..., **options: Any
    ) -> list[Result]: ...

    def __call__(self, audio: Any, **options: Any) -> Result | list[Result]:
        """One result for one input, or a list in the same order for several. An array needs `sample_rate`.

        If an input is bad the others still finish. Then its error is raised, with every outcome in `.results`.
        """
        return one_or_all(self.each([audio] if is_single(audio) else audio, **options), is_single(audio))

    def each(self, inputs: Iterable[Audio]) -> Iterator[Result | InputError]:
        raise NotImplementedError


class SpeechTask[Result](AudioCalls[Result]):
    """A subclass says what to compute for a batch, and how a recording's windows make its result."""

    windowing = Windowing()
    min_fill = 0.97  # on a CPU, how long a clip must be to join a batch, as a share of its longest

    def __init__(self, model: nn.Module, encoder: SpeechEncoder) -> None:
        self.model = model
        self.sample_rate, self.hop = encoder.sample_rate, encoder.hop
        self.frame_seconds = self.hop / self.sample_rate
        self.max_seconds = getattr(encoder, "max_samples", math.inf) / self.sample_rate

    def _batching(self, device: torch.device, batch_size: int | None) -> tuple[float, int | None, float]:
        """`Batcher`'s budget in seconds, its batch size and its least fill."""
        # A CPU is at full speed from a few seconds of audio on, and pays for all padding. A GPU wants much more.
        return (30, batch_size, self.min_fill) if device.type == "cpu" else (120, batch_size, 0 if batch_size else 0.5)

    def _windowing(self) -> Windowing:
        return self.windowing.within(self.max_seconds)

    def _forward(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N] and [B] -> [B, T, ...] and [B]."""
        raise NotImplementedError

    def _frames(self, waveform: Tensor, lengths: Tensor) -> list[Tensor | None]:
        outputs, frames = self._forward(waveform, lengths)
        rows = (output[:count] for output, count in zip(outputs.cpu(), frames.tolist(), strict=True))
        return [None if row.isnan().any() else row for row in rows]

    def _result(self, name: str, windows: Iterator[tuple[int, Tensor]]) -> Result:
        raise NotImplementedError

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
    ) -> Iterator[Result | AudioError]:
        """A result or an error for each input, in order, in bounded memory however many there are."""
        return self._run(inputs, self._frames, self._result, sample_rate, batch_size, progress)

    def _run(
        self,
        inputs: Iterable[Audio],
        forward: Forward,
        result: Callable[[str, Iterator[tuple[int, Any]]], Result],
        sample_rate: int | None,
        batch_size: int | None,
        progress: Callable[[float], object],
    ) -> Iterator[Result | AudioError]:
        check_call(inputs, batch_size)
        device = next(self.model.parameters()).device
        windowing = self._windowing()
        batcher = Batcher(self.sample_rate, self.hop, windowing, *self._batching(device, batch_size), progress)

        def on_device(waveform: Tensor, lengths: Tensor) -> Sequence[Any]:
            with torch.no_grad(), evaluating(self.model):
                return forward(waveform.to(device), lengths.to(device))

        for name, windows in batcher.run(on_device, inputs, sample_rate):
            try:
                yield result(name, windows)
            except AudioError as error:
                yield error


def load_model[Model: nn.Module](
    name: str | os.PathLike[str],
    kind: type[Model] | tuple[type[Model], ...],
    purpose: str,
    device: str | torch.device,
    precision: str,
) -> Model:
    """Load a model, and insist on the kind that a task needs."""
    model = checkpoint.load(name, device=device, precision=precision)
    if not isinstance(model, kind):
        found = KINDS.get(type(model), "a speech encoder with no CTC head or any other")
        needed = " or ".join(KINDS[one] for one in (kind if isinstance(kind, tuple) else [kind]))
        raise CheckpointError(f"{name}: is {found}, and {purpose} needs {needed}")
    if isinstance(model, Whisper) and model.tokenizer is None:
        raise CheckpointError(f"{name}: has no tokenizer.json or vocab.json; save the tokenizer beside the model")
    if isinstance(model, Mu2SLAM) and model.tokenizer is None:
        raise CheckpointError(f"{name}: was saved without its tokenizer")
    return model


def is_silent(waveform: Tensor, lengths: Tensor) -> Tensor:
    """[B]. A model normalises its input, so it would hear speech in rounding noise."""
    return centre(waveform[:, :, None], lengths)[1][:, 0, 0] < SILENCE**2


def is_audible(waveform: Tensor, lengths: Tensor, sample_rate: int) -> Tensor:
    """[B]: whether there is enough to have a language or an intent."""
    return (lengths >= round(MIN_SECONDS * sample_rate)) & ~is_silent(waveform, lengths)


def check_call(inputs: object, batch_size: int | None) -> None:
    if is_single(inputs):
        raise OptionError("each() takes several inputs; put a single one in a list")
    if batch_size is not None and batch_size < 1:
        raise OptionError(f"batch_size must be at least 1, not {batch_size}")


def one_or_all[Result](outcomes: Iterable[Result | InputError], single: bool) -> Result | list[Result]:
    results, finished = list(outcomes), []
    for result in results:
        if isinstance(result, InputError):
            result.results = list(results)
            raise result
        finished.append(result)
    return finished[0] if single else finished


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """A user's model may be in the middle of training, and goes back to it."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def is_single(audio: Any) -> bool:
    if isinstance(audio, list | tuple) and audio and isinstance(audio[0], int | float):
        return True  # samples, to be refused once rather than one by one
    singles = (str, os.PathLike, bytes, bytearray, memoryview, dict, np.ndarray, torch.Tensor)
    return isinstance(audio, singles) or hasattr(audio, "read") or not isinstance(audio, Iterable)
