"""Speech to intent and slots, by way of text."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from ..audio import Audio, name_of
from ..errors import InputError, TextError, ZooError
from .asr import ASR
from .nlu import NLU, Annotation
from .task import AudioCalls, check_call
from .text_task import BATCH_SIZE, chunks


class Cascade(AudioCalls[Annotation]):
    """`Cascade(asr, nlu)("command.wav")` has the transcript's `.text` and `.words`, an `.intent` and timed `.slots`."""

    def __init__(self, asr: ASR, nlu: NLU) -> None:
        if isinstance(asr, NLU) or not hasattr(asr, "each") or not isinstance(nlu, NLU):
            raise ZooError(f"Cascade needs an ASR and then an NLU, not {type(asr).__name__} and {type(nlu).__name__}")
        self.asr, self.nlu = asr, nlu

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
        beam: int = 1,
        unconstrained: bool = False,
    ) -> Iterator[Annotation | InputError]:
        """A result or an error for each input, in order. `beam` and `unconstrained` are the NLU's."""
        check_call(inputs, batch_size)
        names: deque[str] = deque()

        def named(audio: Audio) -> Audio:
            names.append(name_of(audio))
            return audio

        heard = self.asr.each(map(named, inputs), sample_rate=sample_rate, batch_size=batch_size, progress=progress)
        for outcomes in chunks(heard, batch_size or BATCH_SIZE):
            transcripts = [outcome for outcome in outcomes if not isinstance(outcome, InputError)]
            annotations = self.nlu.each(transcripts, batch_size=batch_size, beam=beam, unconstrained=unconstrained)
            for outcome in outcomes:
                name, result = names.popleft(), outcome if isinstance(outcome, InputError) else next(annotations)
                yield TextError(f"{name}: its transcript {result}") if isinstance(result, TextError) else result
