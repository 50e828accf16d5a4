"""Speech to text."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import catalog, runtime
from ..audio import Audio
from ..audio.windows import Windowing, join
from ..checkpoint.ngram import load_lm
from ..decoding import alignment, ctc
from ..decoding.beam import BeamSearch
from ..decoding.fusion import LanguageModel
from ..errors import AudioError, InputError, OptionError, TextError, ZooError
from ..models.heads import CTC
from ..models.mu2slam import Mu2SLAM
from ..models.whisper import Whisper
from ..transcript import Transcript
from ..vocabulary import Vocabulary
from .languages import Languages, chosen
from .mu2slam_asr import Transcriber
from .task import SpeechTask, is_silent, is_single, load_model, one_or_all
from .whisper_prompts import Prompts
from .whisper_reader import WhisperReader

WHISPER_BATCH_SIZE, WHISPER_BATCH_BYTES = 8, 512 << 20  # on a CPU, and four times as much on a GPU


class ASR(SpeechTask[Transcript]):
    """`ASR.load()("talk.m4a").text`. `ASR(model)` runs a model of yours, as it is at each call."""

    model: CTC | Whisper | Mu2SLAM
    windowing = Windowing(level=True)
    languages: tuple[str, ...] = ()
    """Those that the model transcribes, if Whisper's tokens or the catalog tell."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, CTC | Whisper | Mu2SLAM):
            raise ZooError(f"ASR needs a CTC head, a Whisper or a Mu2SLAM, not {type(model).__name__}; see ASR.load")
        super().__init__(model, model.encoder)
        if isinstance(model, Whisper):
            self.languages = Prompts(model).languages
            self.windowing = Windowing(whole=self.max_seconds, size=self.max_seconds, overlap=0, level=True)
        if isinstance(model, Mu2SLAM):
            self.languages = model.config.languages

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
        asr = cls(runtime.pack(load_model(model, (CTC, Whisper, Mu2SLAM), "transcription", device, precision)))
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
        beam: int | None = None,
        **searching: Any,
    ) -> Iterator[Transcript | AudioError]:
        """A result or an error for each input, in order, in bounded memory however many there are.

        Whisper detects the language, among `languages` if they are given, unless it is told the `language`.
        A CTC model also takes the options of `BeamSearch`, such as `lm`, which may be an ARPA file, and `hotwords`.
        """
        searching = search_options(searching)
        if language is not None and languages is not None:
            raise OptionError("give either the language or the candidate languages, not both")
        if searching and not isinstance(self.model, CTC):
            kind = type(self.model).__name__
            raise OptionError(f"{kind} takes no {' or '.join(searching)}; that is for a model with a CTC head")
        if isinstance(self.model, Whisper):
            candidates = chosen(languages if language is None else [language], self.languages)
            reader = WhisperReader(self.model, candidates, 1 if beam is None else beam)
            return self._run(inputs, reader.read, reader.transcript, sample_rate, batch_size, progress)

        if languages is not None:
            raise OptionError("this model does not detect languages, so it takes no candidates")
        if isinstance(self.model, Mu2SLAM):
            reading: dict[str, Any] = {"sample_rate": sample_rate, "batch_size": batch_size, "progress": progress}
            return Transcriber(self.model).each(inputs, language=language, beam=beam, **reading)  # type: ignore[return-value]
        if language is not None and self.languages:
            (language,) = chosen([language], self.languages)
        decode: Any = partial(ctc.greedy, vocabulary=self.vocabulary, frame_seconds=self.frame_seconds)
        if searching or beam not in (None, 1):
            decode = BeamSearch(self.vocabulary, self.frame_seconds, beam=beam, **searching)

        def transcript(name: str, chunks: Iterator[Tensor]) -> Transcript:
            found = decode(chunks)
            return replace(found, language=language) if found.words else found

        return self._each_ctc(inputs, transcript, sample_rate, batch_size, progress)

    @property
    def vocabulary(self) -> Vocabulary:
        if not isinstance(self.model, CTC):
            raise OptionError(f"this needs a model with a CTC head, not a {type(self.model).__name__}")
        return self.model.vocabulary

    def logits(self, audio: Audio | Iterable[Audio], **options: Any) -> Any:
        """A CTC model's [frames, tokens] for one input, or a list for several, with a long one's windows joined."""
        single = is_single(audio)
        return one_or_all(self.each_logits([audio] if single else audio, **options), single)

    def each_logits(self, inputs: Any, **options: Any) -> Iterator[Tensor | InputError]:
        return self._each_ctc(inputs, lambda name, chunks: torch.cat(list(chunks)), **options)

    def align(self, audio: Audio | Iterable[Audio], text: str | Iterable[str], **options: Any) -> Any:
        """Time the words of a known text, with a CTC model. Several inputs take as many texts, and give a list."""
        single = is_single(audio)
        return one_or_all(self.each_aligned(*(([audio], [text]) if single else (audio, text)), **options), single)

    def each_aligned(self, inputs: Any, texts: Any, **options: Any) -> Iterator[Transcript | InputError]:
        inputs, texts = list(inputs), None if isinstance(texts, str) else list(texts)
        if texts is None or len(texts) != len(inputs) or not all(isinstance(text, str) for text in texts):
            raise OptionError("aligning needs one text, a string, for each recording")
        remaining = iter(texts)  # every input comes to `aligned`, as a bad one fails only when it is read

        def aligned(name: str, chunks: Iterator[Tensor]) -> Transcript | TextError:
            try:
                return alignment.align(chunks, next(remaining), self.vocabulary, self.frame_seconds)
            except TextError as error:
                return TextError(f"{name}: {error}")

        return self._each_ctc(inputs, aligned, **options)

    def _each_ctc(
        self,
        inputs: Iterable[Audio],
        decode: Callable[[str, Iterator[Tensor]], Any],
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
    ) -> Iterator[Any]:
        """`decode` gets each input's name, and its logits in chunks as the model makes them."""

        def result(name: str, windows: Iterator[tuple[int, Tensor]]) -> Any:
            return decode(name, join(windows, ctc.seam))

        _ = self.vocabulary  # a Whisper fails now
        return self._run(inputs, self._frames, result, sample_rate, batch_size, progress)

    def _windowing(self) -> Windowing:
        # Whisper would write what two windows share twice.
        windowing = replace(self.windowing, overlap=0) if isinstance(self.model, Whisper) else self.windowing
        return windowing.within(self.max_seconds)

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


def search_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that are set, in a form that can be used more than once."""
    options = {name: value for name, value in options.items() if value is not None}
    if not isinstance(options.get("hotwords", ""), str | Mapping):
        options["hotwords"] = tuple(options["hotwords"])
    if not options.get("hotwords"):
        options.pop("hotwords", None)
    if "lm" in options and not isinstance(options["lm"], LanguageModel):
        options["lm"] = load_lm(options["lm"])
    return options
