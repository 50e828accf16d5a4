"""Speech to intent and slots, end to end."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .. import runtime, semantics
from ..audio import Audio
from ..audio.windows import Windowing
from ..decoding.entities import EntityGrammar
from ..decoding.search import Options, Request, search
from ..errors import AudioError, CheckpointError, OptionError, ZooError
from ..models.heads import Seq2Seq
from .nlu import RESCUE_BEAM, Slot
from .task import SpeechTask, is_audible, load_model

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


class SLU(SpeechTask[Semantics]):
    """`SLU.load("model.nemo")("command.wav").intent`."""

    model: Seq2Seq
    windowing = Windowing(whole=MAX_SECONDS, longer="refuse")
    min_fill = 0.7  # the decoder gains more from a batch than the encoder loses to padding

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, Seq2Seq) or model.tokenizer is None:
            raise ZooError(f"SLU needs a Seq2Seq model that has its tokenizer, not this {type(model).__name__}")
        super().__init__(model, model.encoder)
        self._built: tuple[object, EntityGrammar] | None = None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
    ) -> "SLU":
        """Load a catalog name, Hub id, folder or .nemo file, and pack it for inference."""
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
        # NeMo's greedy search counts the start token, and its beam search does not.
        limit = min(config.search_limit, config.max_tokens) - (beam == 1) if max_tokens is None else max_tokens
        request = Request((config.start_id,), limit)
        if limit > config.max_tokens:
            raise OptionError(f"max_tokens is {limit}, and this model has positions for {config.max_tokens}")
        if unconstrained:
            grammar, options = None, Options(beam=beam, length_penalty=0, finished_compete=True)
        else:
            grammar, options = self._grammar(), Options(beam=beam, length_penalty=0, rescue_beam=RESCUE_BEAM)
            request = Request(request.prompt, limit, grammar.start(limit))
        forward, result = partial(self._ids, request, options), partial(self._semantics, grammar, limit)
        return self._run(inputs, forward, result, sample_rate, batch_size, progress)

    def _grammar(self) -> EntityGrammar:
        tagging, tokenizer, end = key = self.model.tagging, self.model.tokenizer, self.model.config.end_id
        assert tokenizer is not None
        if self._built is None or self._built[0] != key:
            self._built = key, EntityGrammar(tagging, tokenizer, end)
        return self._built[1]

    def _ends(self, beam: int) -> set[int]:
        """NeMo's beam search also stops at padding."""
        assert self.model.tokenizer is not None
        return {self.model.config.end_id, *([self.model.tokenizer.processor.pad_id()] if beam > 1 else [])} - {-1}

    @torch.inference_mode()
    def _ids(self, request: Request, options: Options, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's ids and their number: none for silence, and a NaN if the model gives NaN."""

        def decode(*inputs: Any) -> Tensor:
            return self.model.output(self.model.decoder(*inputs))

        rows = is_audible(waveform, lengths, self.sample_rate).nonzero()[:, 0]
        outputs = [torch.zeros(0)] * len(waveform)
        if len(rows):
            memory, mask = self.model.encode(waveform[rows], lengths[rows])
            found = search(decode, memory, mask, [request] * len(rows), self._ends(options.beam), options)
            for row, best in zip(rows.tolist(), found, strict=True):
                outputs[row] = torch.tensor(best[0].ids if best else [torch.nan], dtype=torch.float32)
        return pad_sequence(outputs, batch_first=True), torch.tensor([len(ids) for ids in outputs])

    def _semantics(
        self, grammar: EntityGrammar | None, limit: int, name: str, windows: Iterator[tuple[int, Tensor]]
    ) -> Semantics:
        ((_, output),) = windows
        if not (ids := output.long().tolist()):
            return Semantics()
        assert self.model.tokenizer is not None
        raw = self.model.tokenizer.processor.DecodeIds([i for i in ids if i < len(self.model.tokenizer.processor)])
        truncated = (
            grammar.was_hurried(ids, limit) if grammar else len(ids) == limit and ids[-1] != self.model.config.end_id
        )
        if truncated:
            logging.getLogger(__name__).warning("%s: the output reached the limit of %d tokens", name, limit)
        scenario, action, slots = semantics.parse(raw)
        intent = f"{scenario}_{action}" if action else scenario
        return Semantics(
            intent, tuple(Slot(kind, value.strip()) for kind, value in slots), raw, scenario, action, truncated
        )
