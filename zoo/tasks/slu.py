"""Speech to intent and slots, end to end."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import runtime, semantics
from ..audio import Audio
from ..audio.windows import Windowing
from ..decoding.entities import EntityGrammar
from ..decoding.search import Hypothesis, Options, Request, search
from ..errors import AudioError, CheckpointError, OptionError, ZooError
from ..models.heads import Seq2Seq
from ..tokenizer import Tokenizer
from .batching import encode_clips
from .nlu import RESCUE_BEAM, Slot
from .task import SpeechTask, is_audible, load_model

DEFAULT_MODEL = "slu-en"
MAX_SECONDS = 60  # of one command


@dataclass(frozen=True)
class Semantics:
    intent: str | None = None
    """`scenario_action`, or None for silence."""
    slots: tuple[Slot, ...] = ()
    raw: str = ""
    """The decoder's string."""
    scenario: str | None = None
    action: str | None = None
    truncated: bool = False
    """The length limit cut the output short, or made the grammar close it."""
    text: str | None = None
    """The words, from a model that writes them before their meaning."""


class SLU(SpeechTask[Semantics]):
    """`SLU.load()("command.wav").intent`."""

    model: Seq2Seq
    windowing = Windowing(whole=MAX_SECONDS, longer="refuse")
    min_fill = 0  # the decoder gains from any batch, and the encoder skips the padding

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, Seq2Seq) or model.tokenizer is None:
            raise ZooError(f"SLU needs a Seq2Seq model that has its tokenizer, not this {type(model).__name__}")
        if len(model.tokenizer) > getattr(model.output, "out_features", len(model.tokenizer)):
            raise ZooError(
                f"the tokenizer has {len(model.tokenizer)} tokens, and the model {model.output.out_features}"
            )
        super().__init__(model, model.encoder)
        self._built: tuple[object, EntityGrammar] | None = None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> Self:
        """Load the default model, or a catalog name, Hub id, folder or .nemo file, and pack it for inference."""
        model = DEFAULT_MODEL if model is None else model
        loaded = load_model(model, Seq2Seq, "end-to-end SLU", device, precision)
        if loaded.tokenizer is None:
            raise CheckpointError(f"{model}: was saved without its tokenizer")
        return cls(runtime.pack(loaded))

    def each(
        self,
        inputs: Iterable[Audio],
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        progress: Callable[[float], object] = lambda seconds: None,
        beam: int = 1,
        unconstrained: bool = False,
        max_tokens: int | None = None,
    ) -> Iterator[Semantics | AudioError]:
        """A result or an error for each input, in order. `unconstrained` decodes as NeMo does."""
        config = self.model.config
        if max_tokens is None:
            max_tokens = min(config.search_limit, config.max_tokens)
            max_tokens -= beam == 1  # NeMo's greedy search counts the start token, and its beam search does not
        request = Request((config.start_id,), max_tokens)
        if max_tokens > config.max_tokens:
            raise OptionError(f"max_tokens is {max_tokens}, and this model has positions for {config.max_tokens}")

        if unconstrained:
            options, attempts = Options(beam=beam, length_penalty=0, finished_compete=True), [request]
        else:
            # The grammar minds the limit only in a second attempt, so we know whether the limit changed anything.
            options, grammar = Options(beam=beam, length_penalty=0, rescue_beam=RESCUE_BEAM), self._grammar()
            attempts = [replace(request, constraint=grammar.start(limit)) for limit in (None, max_tokens)]
        forward = partial(self._search, attempts, options)
        return self._run(inputs, forward, self._semantics, sample_rate, batch_size, progress)

    def _grammar(self) -> EntityGrammar:
        tagging, tokenizer, end = key = self.model.tagging, self.model.tokenizer, self.model.config.end_id
        assert tokenizer is not None
        if self._built is None or self._built[0] != key:
            self._built = key, EntityGrammar(tagging, tokenizer, end)
        return self._built[1]

    @torch.inference_mode()
    def _search(
        self, attempts: list[Request], options: Options, waveform: Tensor, lengths: Tensor
    ) -> list[Hypothesis | None]:
        """Each row's best output, which is empty for silence. One that is cut off gets the next attempt."""

        def decode(*inputs: Any) -> Tensor:
            return self.model.output(self.model.decoder(*inputs))

        ends = {self.model.config.end_id}
        if options.beam > 1 and isinstance(self.model.tokenizer, Tokenizer):  # NeMo's also stops at padding
            ends.add(self.model.tokenizer.processor.pad_id())
        best: list[Hypothesis | None] = [Hypothesis((), 0.0, truncated=False)] * len(waveform)
        rows = is_audible(waveform, lengths, self.sample_rate).nonzero()[:, 0].tolist()
        memory, mask = encode_clips(self.model.encode, waveform, lengths)
        for number, request in enumerate(attempts):
            found = search(decode, memory[rows], mask[rows], [request] * len(rows), ends, options)
            for row, ranked in zip(rows, found, strict=True):
                best[row] = replace(ranked[0], truncated=ranked[0].truncated or number > 0) if ranked else None
            rows = [row for row, ranked in zip(rows, found, strict=True) if ranked and ranked[0].truncated]
        return best

    def _semantics(self, name: str, windows: Iterator[tuple[int, Hypothesis]]) -> Semantics:
        ((_, best),) = windows
        if not best.ids:
            return Semantics()
        if best.truncated:
            logging.getLogger(__name__).warning("%s: the output reached the length limit", name)
        raw = self._decoded(best.ids)
        words = raw.partition("{")[0] if self.model.tagging.transcribes else ""
        scenario, action, pairs = semantics.parse(raw.removeprefix(words))
        slots = tuple(Slot(kind, value.strip()) for kind, value in pairs)
        intent = semantics.intent(scenario, action)
        return Semantics(intent, slots, raw, scenario, action, best.truncated, words.strip() or None)

    def _decoded(self, ids: tuple[int, ...]) -> str:
        tokenizer = self.model.tokenizer
        assert tokenizer is not None
        if not isinstance(tokenizer, Tokenizer):
            return tokenizer.decode(ids).strip()
        return tokenizer.processor.DecodeIds([token for token in ids if token < len(tokenizer.processor)])
