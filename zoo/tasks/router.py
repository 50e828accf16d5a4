"""Speech to text, with a model for each language."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ..audio import Audio, name_of, stream
from ..audio.spool import Spool
from ..errors import AudioError, OptionError, ZooError, reason
from ..models.heads import CTC
from ..models.mu2slam import Mu2SLAM
from ..models.whisper import Whisper
from ..transcript import Transcript
from . import batching
from .asr import ASR, search_options
from .langid import Identification, LangID
from .languages import OTHERS, Languages, chosen, find, primary
from .task import AudioCalls, check_call

# Below these, for a mapped language and for another, a clip of one window is identified again, thoroughly.
LIKELY, CERTAIN = 0.5, 0.95
POSSIBLE = 0.05  # with no model for the others, a mapped language this probable beats a likelier one
IDENTIFYING = 0.2  # of the work, for the progress bar

Route = tuple[ASR, str | None]
"""A model, and the language to tell it, or None to leave that to it."""


class Router(AudioCalls[Transcript]):
    """`Router({"en": english, "fr": french, "*": whisper})(clips)`. It stands wherever an `ASR` does."""

    def __init__(self, routes: Mapping[str, ASR], identify: LangID | None = None) -> None:
        if not isinstance(routes, Mapping) or not routes or not all(isinstance(asr, ASR) for asr in routes.values()):
            raise ZooError("Router needs a mapping from language codes to ASRs")
        device = next(next(iter(routes.values())).model.parameters()).device
        self.identify = LangID.load(device=device) if identify is None else identify
        self.languages, self.routes = self.identify.languages, dict[str, ASR]()
        for code, asr in routes.items():
            known = code if code == OTHERS else chosen([code], self.languages)[0]
            if known in self.routes:
                raise OptionError(f"{known} is mapped twice")
            if code != OTHERS and not _knows(asr, known):
                raise OptionError(f"the model for {code} knows only {', '.join(asr.languages)}")
            self.routes[known] = asr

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
        """A result or an error for each input, in order. `languages` are the candidates; a `language` skips the ID.

        The options of `BeamSearch` go to the CTC models alone.
        """
        check_call(inputs, batch_size)
        common: dict[str, Any] = {"batch_size": batch_size, "beam": beam}
        if language is not None:
            if (asr := self.routes.get(find(language, self.routes) or OTHERS)) is None:
                raise OptionError(f"no model is mapped to {language!r}, only to {', '.join(self.routes)}")
            given = {"language": language, "languages": languages, **common, **searching}
            return asr.each(inputs, sample_rate=sample_rate, progress=progress, **given)

        candidates, searching = chosen(languages, self.languages), search_options(searching)
        ctc = {asr for asr in self.routes.values() if isinstance(asr.model, CTC)}
        if "lm" in searching and len(ctc) > 1:
            raise OptionError("a language model serves one language, and several CTC models are mapped")
        for asr in ctc or self.routes.values():
            # A wrong option should fail now, whichever languages turn up.
            asr.each([], language=_any_language(asr), **common, **searching)

        def transcribe(route: Route, spools: list[Spool]) -> Iterator[Transcript | AudioError]:
            asr, code = route
            given = {"language": code, **common, **(searching if asr in ctc else {})}
            if code is None and _detects(asr):
                given["languages"] = [code for code in candidates if find(code, asr.languages)] or None
            for spool in spools if searching and asr not in ctc else ():
                _warn(f"{spool.name}: goes to {type(asr.model).__name__}, so {' and '.join(searching)} will not apply")
            return asr.each(spools, progress=lambda seconds: progress((1 - IDENTIFYING) * seconds), **given)

        identify = partial(self.identify.each, batch_size=batch_size, languages=candidates)
        return (
            outcome
            for pool in batching.read_ahead(self._pools(inputs, sample_rate), inputs)
            for outcome in _in_order(pool, self._routes(pool, identify, progress), transcribe)
        )

    def _pools(self, inputs: Iterable[Audio], sample_rate: int | None) -> Iterator[list[Spool | AudioError]]:
        pool, seconds, rate = list[Spool | AudioError](), 0.0, self.identify.sample_rate
        for audio in inputs:
            try:
                pool.append(spool := Spool(name_of(audio), stream(audio, rate, sample_rate=sample_rate), rate))
                seconds += spool.seconds
            except AudioError as error:
                pool.append(error)
            except OSError as error:
                pool.append(AudioError(f"{name_of(audio)}: cannot be kept in a temporary file: {reason(error)}"))
            if seconds >= batching.POOL_SECONDS or len(pool) >= batching.POOL_WINDOWS:
                yield pool
                pool, seconds = [], 0.0
        yield pool

    def _routes(
        self, pool: list[Spool | AudioError], identify: Callable[..., Any], progress: Callable[[float], object]
    ) -> dict[Spool, Route | AudioError]:
        spools = [item for item in pool if isinstance(item, Spool)]
        found = dict(zip(spools, identify(spools, progress=lambda done: progress(IDENTIFYING * done)), strict=True))
        for spool in spools:
            if spool.seconds <= self.identify.windowing.whole and self._is_unclear(found[spool]):
                found[spool] = self._reconsider(spool, found[spool], identify)
        return {spool: f if isinstance(f, AudioError) else self._route(spool.name, f) for spool, f in found.items()}

    def _reconsider(
        self, spool: Spool, found: Identification, identify: Callable[..., Any]
    ) -> Identification | AudioError:
        return next(identify([spool], thorough=True))

    def _is_unclear(self, found: Identification | AudioError) -> bool:
        if isinstance(found, AudioError) or found.language is None or not isinstance(self.identify.model, Whisper):
            return False
        return found.probabilities[found.language] < (LIKELY if found.language in self.routes else CERTAIN)

    def _route(self, name: str, found: Identification) -> Route | AudioError:
        if found.language is None:
            return (asr := next(iter(self.routes.values()))), _any_language(asr)
        others, mapped = self.routes.get(OTHERS), [code for code in found.probabilities if code in self.routes]
        is_mixed = any(code != found.language for code in found.heard)
        if others is not None and _detects(others) and (is_mixed or found.language not in mapped):
            return others, None
        if others is not None and found.language not in mapped and _knows(others, found.language):
            return others, found.language

        if not mapped or found.probabilities[mapped[0]] < POSSIBLE:
            return AudioError(f"{name}: seems to be in {found.language}, and no model is mapped to that language")
        asr = self.routes[mapped[0]]
        if is_mixed and _detects(asr):
            return asr, None
        if is_mixed:
            _warn(f"{name}: has speech in {' and '.join(found.heard)}, and all of it goes to the model for {mapped[0]}")
        return asr, mapped[0]


def _in_order(
    pool: list[Spool | AudioError],
    routes: dict[Spool, Route | AudioError],
    transcribe: Callable[[Route, list[Spool]], Iterator[Transcript | AudioError]],
) -> Iterator[Transcript | AudioError]:
    """Each route's recordings run together."""
    groups = defaultdict[Route, list[Spool]](list)
    for spool, route in routes.items():
        if not isinstance(route, AudioError):
            groups[route].append(spool)
    results = {route: transcribe(route, spools) for route, spools in groups.items()}
    for item in pool:
        route = item if isinstance(item, AudioError) else routes[item]
        yield route if isinstance(route, AudioError) else next(results[route])


def _warn(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


def _detects(asr: ASR) -> bool:
    return isinstance(asr.model, Whisper) and asr.model.config.multilingual


def _any_language(asr: ASR) -> str | None:
    """For a call with no speech. A Mu2SLAM must always be told one."""
    return asr.languages[0] if isinstance(asr.model, Mu2SLAM) and asr.languages else None


def _knows(asr: ASR, language: str) -> bool:
    """A model that does not say is taken at the user's word."""
    return not asr.languages or primary(language) in map(primary, asr.languages)
