"""Speech to intent and slots, by way of text."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched
from typing import Any, Self

import torch

from ..audio import Audio, name_of
from ..errors import InputError, TextError, ZooError
from ..transcript import Transcript
from .asr import ASR
from .default_asr import CommandASR
from .languages import OTHERS, chosen, find, primary
from .nlu import NLU, Annotation
from .router import Router
from .task import AudioCalls, check_call
from .text_task import BATCH_SIZE


class Cascade(AudioCalls[Annotation]):
    """`Cascade.load()("command.wav")` has the transcript's `.text` and `.words`, an `.intent` and timed `.slots`.

    `Cascade(asr, nlu)` joins models of your choice.
    `nlu` may be a mapping, such as `{"en": english, "fr": french}`, from which the transcript's language chooses.
    """

    def __init__(self, asr: ASR | Router, nlu: NLU | Mapping[str, NLU]) -> None:
        taggers = list(nlu.values()) if isinstance(nlu, Mapping) else [nlu]
        if isinstance(asr, NLU) or not hasattr(asr, "each") or {isinstance(one, NLU) for one in taggers} != {True}:
            raise ZooError(f"Cascade needs an ASR and then an NLU, not {type(asr).__name__} and {type(nlu).__name__}")
        if isinstance(nlu, Mapping) and len(known := getattr(asr, "languages", ())) > 1:
            for code in nlu.keys() - {OTHERS}:
                chosen([code], known)  # a mistyped code would never match
        self.asr, self.nlu = asr, nlu

    @classmethod
    def load(cls, *, device: str | torch.device = "auto", precision: str = "float32") -> Self:
        """The default models, for English and French commands."""
        return cls(CommandASR(device, precision), NLU.load(device=device, precision=precision))

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
        beam: int = 1,
        unconstrained: bool = False,
        **hearing: Any,
    ) -> Iterator[Annotation | InputError]:
        """A result or an error for each input, in order.

        `beam` and `unconstrained` are the NLU's. Other options, such as `language`, are the ASR's.
        """
        check_call(inputs, batch_size)
        names: deque[str] = deque()

        def named(audio: Audio) -> Audio:
            names.append(name_of(audio))
            return audio

        # A list stays one, so that it can be read ahead.
        recordings = list(map(named, inputs)) if isinstance(inputs, list | tuple) else map(named, inputs)
        hearing |= {"sample_rate": sample_rate, "batch_size": batch_size, "progress": progress}
        for outcomes in batched(self.asr.each(recordings, **hearing), batch_size or BATCH_SIZE):
            for result in self._annotated(outcomes, batch_size=batch_size, beam=beam, unconstrained=unconstrained):
                name = names.popleft()
                yield TextError(f"{name}: its transcript {result}") if isinstance(result, TextError) else result

    def _annotated(self, outcomes: tuple[Any, ...], **options: Any) -> Iterator[Annotation | InputError]:
        taggers = [outcome if isinstance(outcome, InputError) else self._tagger(outcome) for outcome in outcomes]
        annotations = {
            nlu: nlu.each([outcome for outcome, own in zip(outcomes, taggers, strict=True) if own is nlu], **options)
            for nlu in set(taggers)
            if isinstance(nlu, NLU)
        }
        return (next(annotations[nlu]) if isinstance(nlu, NLU) else nlu for nlu in taggers)

    def _tagger(self, transcript: Transcript) -> NLU | TextError:
        if isinstance(self.nlu, NLU):
            return self.nlu
        language, taggers = transcript.language, {primary(code): nlu for code, nlu in self.nlu.items()} | dict(self.nlu)
        if nlu := taggers.get((language and find(language, taggers)) or OTHERS):
            return nlu
        if not transcript.text:
            return next(iter(taggers.values()))  # any gives the same for silence
        if language is None:
            return TextError("has no language to choose an NLU by; give the language, or put the ASR in a Router")
        return TextError(f"is in {language}, and no NLU is mapped to that language")
