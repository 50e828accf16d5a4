"""Speech to text."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from .. import catalog, runtime
from ..audio import Audio
from ..audio.windows import Windowing, join
from ..decoding import ctc
from ..errors import AudioError, OptionError, ZooError
from ..models.heads import CTC
from ..models.whisper import Whisper
from ..transcript import Transcript
from .languages import Languages, chosen
from .task import SpeechTask, is_silent, load_model
from .whisper_prompts import Prompts
from .whisper_reader import WhisperReader

WHISPER_BATCH_SIZE, WHISPER_BATCH_BYTES = 8, 512 << 20  # on a CPU, and four times as much on a GPU


class ASR(SpeechTask[Transcript]):
    """`ASR.load()("talk.m4a").text`. `ASR(model)` runs a model of yours, as it is at each call."""

    model: CTC | Whisper
    windowing = Windowing(level=True)
    languages: tuple[str, ...] = ()
    """Those that the model transcribes, if Whisper's tokens or the catalog tell."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, CTC | Whisper):
            raise ZooError(f"ASR needs a Whisper or a model with a CTC head, not {type(model).__name__}; see ASR.load")
        super().__init__(model, model.encoder)
        if isinstance(model, Whisper):
            self.languages = Prompts(model).languages
            self.windowing = Windowing(whole=self.max_seconds, size=self.max_seconds, overlap=0, level=True)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> "ASR":
        """Load the default, or a catalog name, Hub id, folder or .nemo file, and pack it for inference."""
        if model is None:
            from .default_asr import DefaultASR

            return DefaultASR(device, precision)
        asr = cls(runtime.pack(load_model(model, (CTC, Whisper), "transcription", device, precision)))
        entries = (entry for entry in catalog.entries() if entry.task == "asr")
        listed = (entry.languages for entry in entries if model in (entry.name, entry.source))
        asr.languages = asr.languages or tuple(next(listed, ()))
        return asr

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
        language: str | None = None,
        languages: Languages | None = None,
        beam: int = 1,
    ) -> Iterator[Transcript | AudioError]:
        """A result or an error for each input, in order, in bounded memory however many there are.

        Whisper detects the language, among `languages` if they are given, unless it is told the `language`.
        """
        if language is not None and languages is not None:
            raise OptionError("give either the language or the candidate languages, not both")
        if isinstance(self.model, Whisper):
            candidates = chosen(languages if language is None else [language], self.languages)
            reader = WhisperReader(self.model, candidates, beam)
            return self._run(inputs, reader.read, reader.transcript, sample_rate, batch_size, progress)

        if languages is not None:
            raise OptionError("this model does not detect languages, so it takes no candidates")
        if language is not None and self.languages:
            (language,) = chosen([language], self.languages)
        if beam != 1:
            raise OptionError("CTC decoding is greedy; a beam needs a Whisper")
        return self._run(inputs, self._frames, partial(self._spelled, language), sample_rate, batch_size, progress)

    def _batching(self, device: torch.device, batch_size: int | None) -> tuple[float, int | None, float]:
        if not isinstance(self.model, Whisper):
            return super()._batching(device, batch_size)
        # A window costs the same at any length. Most of its memory is each decoder layer's keys and values.
        config, scale = self.model.config, 1 if device.type == "cpu" else 4
        fitting = scale * WHISPER_BATCH_BYTES // (8 * config.decoder_depth * config.max_frames * config.dim)
        size = max(min(batch_size or scale * WHISPER_BATCH_SIZE, fitting), 1)
        return size * self.max_seconds, size, 0

    def _forward(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.model, CTC)
        logits, frames = self.model(waveform, lengths)
        silent = is_silent(waveform, lengths)[:, None, None]
        is_blank = torch.arange(logits.shape[-1], device=logits.device) == self.model.vocabulary.blank
        return logits.masked_fill(silent & ~is_blank, -torch.inf), frames

    def _spelled(self, language: str | None, name: str, windows: Iterator[tuple[int, Tensor]]) -> Transcript:
        assert isinstance(self.model, CTC)
        found = ctc.greedy(join(windows, ctc.seam), self.model.vocabulary, self.frame_seconds)
        return replace(found, language=language) if found.words else found
