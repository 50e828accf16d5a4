"""The one autoregressive search, for any decoder. Greedy search is a beam of one.

Beams are ranked, finished and stopped by the rules of the transformers library, so its results carry over.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from ..errors import OptionError
from ..key_values import Cache
from .constraint import Constraint
from .hypotheses import Decode, Path, Scorer

MAX_BEAM, MAX_TOKENS = 1024, 1_000_000


@dataclass(frozen=True, kw_only=True)
class Options:
    beam: int = 1
    n_best: int = 1
    length_penalty: float = 1.0  # a score is the log-probability over length ** length_penalty
    temperature: float = 1.0  # divides the logits. Nothing is sampled, so it changes scores and beams only.
    finished_compete: bool = False  # as in NeMo, a beam of better paths displaces a finished one; for no penalty
    rescue_beam: int = 0  # where a constraint overrules greedy search, start again with this beam; 0 to go on
    pass_size: int = 48  # a constraint's guesses fill a pass up to this many tokens, in all; 0 for no drafts

    def __post_init__(self) -> None:
        _check_count("beam", self.beam, MAX_BEAM)
        _check_count("n_best", self.n_best, MAX_BEAM)
        if self.n_best > self.beam:
            raise OptionError(f"n_best {self.n_best} needs a beam at least as wide, not {self.beam}")
        if not isinstance(self.temperature, int | float) or not 1e-3 <= self.temperature <= 1e3:
            raise OptionError(f"temperature must be from 0.001 to 1000, not {self.temperature}")
        if not isinstance(self.length_penalty, int | float) or not abs(self.length_penalty) <= 10:
            raise OptionError(f"length_penalty must be from -10 to 10, not {self.length_penalty}")


@dataclass(frozen=True)
class Request:
    """What to search for in one row."""

    prompt: tuple[int, ...]
    max_tokens: int
    """After the prompt. The end token counts."""
    constraint: Constraint | None = None

    def __post_init__(self) -> None:
        _check_count("max_tokens", self.max_tokens, MAX_TOKENS)


@dataclass(frozen=True)
class Hypothesis:
    ids: tuple[int, ...]
    """After the prompt, with the end token if it was reached."""
    score: float
    truncated: bool
    """It was stopped by `max_tokens`."""


@torch.no_grad()
def search(
    decode: Decode,
    memory: Tensor,
    memory_mask: Tensor,
    requests: Sequence[Request],
    end: int | Collection[int],
    options: Options,
    among: np.ndarray | None = None,
    cache: Cache | None = None,
) -> list[list[Hypothesis]]:
    """The best continuations of each row's prompt, best first; none if the decoder gives NaN.

    `among` has the ids, in rising order, that the logits stand for, if `decode` leaves out those never allowed.
    A `cache` that already has the memory's keys saves computing them again. It is left as it is.
    """
    ends = end if isinstance(end, Collection) else [end]
    beams = [_Beam(request, ends, options, among) for request in requests]
    scorer = Scorer(decode, memory, memory_mask, (cache or Cache()).afresh(), options.temperature, options.pass_size)

    active = beams
    while active:
        scorer.score([beam.paths for beam in active])
        for beam in active:
            while beam.paths and all(path.log_probs is not None for path in beam.paths):
                beam.step()
        if not all(beam.paths for beam in active):
            rows = _close_up([bool(beam.paths) for beam in active])
            scorer.keep(rows)
            active = [active[row] for row in rows]
    found = [beam.finished[: options.n_best] for beam in beams]

    if rows := [row for row, beam in enumerate(beams) if beam.overruled]:
        wider = replace(options, beam=options.rescue_beam, rescue_beam=0)
        again = search(decode, memory[rows], memory_mask[rows], [requests[row] for row in rows], end, wider, among)
        for row, hypotheses in zip(rows, again, strict=True):
            found[row] = hypotheses
    return found


class _Beam:
    """The search for one input."""

    def __init__(self, request: Request, ends: Collection[int], options: Options, among: np.ndarray | None) -> None:
        self.ends, self.options, self.among = ends, options, among
        self.start, self.max_tokens = len(request.prompt), request.max_tokens
        self.paths = [Path(tuple(request.prompt), 0.0, request.constraint)]  # best first, and all of one length
        self.finished: list[Hypothesis] = []  # best first
        self.overruled = False

    def step(self) -> None:
        width, length = self.options.beam, len(self.paths[0].ids) + 1 - self.start
        candidates = self._candidates()
        if width == 1 and self.options.rescue_beam and candidates:
            score, path, _ = candidates[0]
            if score < path.score + float(path.next_log_probs().max()):
                self.overruled, candidates = True, []
        if self.options.finished_compete and len(candidates) >= width:
            self.finished = [hypothesis for hypothesis in self.finished if hypothesis.score >= candidates[width - 1][0]]

        self.paths = []
        for rank, (score, path, token) in enumerate(candidates):
            if token in self.ends or length == self.max_tokens:
                if rank < width:
                    ids = (*path.ids[self.start :], token)
                    self.finished.append(Hypothesis(ids, self._penalised(score, length), token not in self.ends))
            elif len(self.paths) < width:
                self.paths.append(path.then(token, score))
        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[:width]
        self.paths = self._promising(length)

    def _candidates(self) -> list[tuple[float, Path, int]]:
        """The best paths one token on, with their scores: enough to fill the beam whichever of them end."""
        allowed = [path.constraint.allowed() if path.constraint else None for path in self.paths]
        rows = [self._log_probs(path, ids) for path, ids in zip(self.paths, allowed, strict=True)]
        if self.options.beam == 1:
            best, starts = np.array([rows[0].argmax()]), np.zeros(1, int)
            scores = self.paths[0].score + rows[0][best].astype(float)
        else:
            sizes = np.array([len(row) for row in rows])
            every = np.concatenate(rows) + np.repeat([path.score for path in self.paths], sizes)
            count, starts = min(self.options.beam * (1 + len(self.ends)), len(every)), sizes.cumsum() - sizes
            best = np.sort(every.argpartition(-count)[-count:])
            best = best[np.argsort(-every[best], kind="stable")]
            scores = every[best]

        parents = starts.searchsorted(best, "right") - 1
        found = []
        for score, parent, column in zip(
            scores.tolist(), parents.tolist(), (best - starts[parents]).tolist(), strict=True
        ):
            ids = self.among if allowed[parent] is None else allowed[parent]
            if math.isfinite(score):
                found.append((score, self.paths[parent], column if ids is None else int(ids[column])))
        return found

    def _log_probs(self, path: Path, allowed: np.ndarray | None) -> np.ndarray:
        if allowed is None:
            return path.next_log_probs()
        return path.next_log_probs()[allowed if self.among is None else self.among.searchsorted(allowed)]

    def _promising(self, length: int) -> list[Path]:
        """The paths that are worth another step."""
        paths, finished, options = self.paths, self.finished, self.options
        if not paths or len(finished) < options.n_best:
            return paths
        to_beat = finished[options.n_best - 1].score
        if options.length_penalty <= 0:  # scores can only fall
            return [path for path in paths if self._penalised(path.score, length) > to_beat]
        hopeless = self._penalised(paths[0].score, self.max_tokens) <= to_beat
        # A longer path might yet gain from the penalty, but like transformers we stop when a full beam has finished.
        behind = len(finished) == options.beam and self._penalised(paths[0].score, length) <= finished[-1].score
        return [] if hopeless or behind else paths

    def _penalised(self, score: float, length: int) -> float:
        return float(score / length**self.options.length_penalty)


def _check_count(name: str, value: int, most: int) -> None:
    if not isinstance(value, Integral) or not 1 <= value <= most:
        raise OptionError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")


def _close_up(alive: list[bool]) -> list[int]:
    """The rows that are alive, with the last ones moved into the gaps, so that the fewest move."""
    count = sum(alive)
    spare = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(spare) for row in range(count)]
