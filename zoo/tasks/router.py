"""Speech to text, with a model for each language."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..audio import Audio, name_of, stream
from ..audio.spool import Spool
from ..errors import AudioError, OptionError, ZooError, reason
from ..models.whisper import Whisper
from ..transcript import Transcript
from . import batching
from .asr import ASR, search_options
from .langid import Identification, LangID
from .languages import OTHERS, Languages, chosen, find, primary
from .task import AudioCalls, check_call

LIKELY = 0.5  # below this, a model that knows many languages gives a second opinion
POSSIBLE = 0.05  # with no such model, a mapped language this probable beats a likelier one that is not mapped
IDENTIFYING = 0.2  # of the work, for the progress bar


@dataclass(frozen=True)
class _Route:
    asr: ASR
    language: str | None  # None leaves it to the model
    unsure: bool = field(default=False, compare=False)


class Router(AudioCalls[Transcript]):
    """`Router({"en": english, "fr": french, "*": whisper})(clips)`. It stands wherever an `ASR` does."""

    def __init__(self, routes: Mapping[str, ASR], identify: LangID | None = None) -> None:
        if not isinstance(routes, Mapping) or not routes or not all(isinstance(asr, ASR) for asr in routes.values()):
            raise ZooError("Router needs a mapping from language codes to ASRs")
        device = next(next(iter(routes.values())).model.parameters()).device
        self.identify = LangID.load(device=device) if identify is None else identify
        self.routes: dict[str, ASR] = {}
        for code, asr in routes.items():
            known = code if code == OTHERS else chosen([code], self.identify.languages)[0]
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
        options: dict[str, Any] = {"batch_size": batch_size, "beam": beam}
        if language is not None:
            if (asr := self.routes.get(find(language, self.routes) or OTHERS)) is None:
                raise OptionError(f"no model is mapped to {language!r}, only to {', '.join(self.routes)}")
            given = {"language": language, "languages": languages, **options, **searching}
            return asr.each(inputs, sample_rate=sample_rate, progress=progress, **given)

        candidates = chosen(languages, self.identify.languages)
        searching, models = search_options(searching), set(self.routes.values())
        ctc = [asr for asr in models if not isinstance(asr.model, Whisper)]
        if "lm" in searching and len(ctc) > 1:
            raise OptionError("a language model serves one language, and several CTC models are mapped")
        own = {asr: options | searching if asr in ctc or not ctc else options for asr in models}
        for asr in models:
            asr.each([], **own[asr])  # a wrong option should fail now, whichever languages turn up
        pools = self._pools(inputs, sample_rate)
        return (result for pool in pools for result in self._transcribe(pool, candidates, progress, own))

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

    def _transcribe(
        self, pool: list[Any], candidates: list[str], progress: Callable[[float], object], options: dict[ASR, Any]
    ) -> list[Transcript | AudioError]:
        outcomes = list(pool)

        def run(task: ASR | LangID, places: list[int], share: float, **given: Any) -> Iterator[tuple[int, Any]]:
            results = task.each([pool[p] for p in places], progress=lambda seconds: progress(share * seconds), **given)
            return zip(places, results, strict=True)

        def transcribe(routes: dict[int, _Route], share: float) -> None:
            for route in dict.fromkeys(routes.values()):
                given: dict[str, Any] = {"language": route.language, **options[route.asr]}
                if route.language is None and _detects(route.asr):
                    given["languages"] = [code for code in candidates if find(code, route.asr.languages)] or None
                for place, result in run(route.asr, [p for p in routes if routes[p] == route], share, **given):
                    outcomes[place] = result

        readable, routes = [place for place, item in enumerate(pool) if isinstance(item, Spool)], {}
        identifying = {"batch_size": next(iter(options.values()))["batch_size"], "languages": candidates}
        for place, found in run(self.identify, readable, IDENTIFYING, **identifying):
            outcomes[place] = found if isinstance(found, AudioError) else self._route(pool[place].name, found)
            if isinstance(outcomes[place], _Route):
                routes[place] = outcomes[place]
        transcribe(routes, 1 - IDENTIFYING)

        # Where the ID was unsure, Whisper may have found a language that has a model of its own.
        heard = {place: getattr(outcomes[place], "language", None) for place in routes if routes[place].unsure}
        own = {place: _Route(self.routes[code], code) for place, code in heard.items() if code in self.routes}
        transcribe({place: route for place, route in own.items() if route.asr is not routes[place].asr}, 0)
        for place, route in (routes | own).items():
            unused = [name for given in options.values() for name in given if name not in options[route.asr]]
            if unused and isinstance(outcomes[place], Transcript) and outcomes[place].text:
                message = "%s: went to Whisper, as speech in %s, so %s did not apply"
                logging.getLogger(__name__).warning(message, pool[place].name, outcomes[place].language, unused[0])
        return outcomes

    def _route(self, name: str, found: Identification) -> _Route | AudioError:
        if found.language is None:
            return _Route(next(iter(self.routes.values())), None)
        others, mapped = self.routes.get(OTHERS), [code for code in found.probabilities if code in self.routes]
        strays = [code for code in found.heard if code != found.language]
        if others is not None and _detects(others):
            if strays or found.language not in mapped or found.probabilities[found.language] < LIKELY:
                return _Route(others, None, unsure=not strays)
        elif others is not None and found.language not in mapped and _knows(others, found.language):
            return _Route(others, found.language)

        if not mapped or found.probabilities[mapped[0]] < POSSIBLE:
            return AudioError(f"{name}: seems to be in {found.language}, and no model is mapped to that language")
        asr = self.routes[mapped[0]]
        if strays and _detects(asr):
            return _Route(asr, None)
        if strays:
            message = "%s: has speech in %s, and all of it goes to the model for %s"
            logging.getLogger(__name__).warning(message, name, " and ".join(found.heard), mapped[0])
        return _Route(asr, mapped[0])


def _detects(asr: ASR) -> bool:
    return isinstance(asr.model, Whisper) and asr.model.config.multilingual


def _knows(asr: ASR, language: str) -> bool:
    """A model that does not say is taken at the user's word."""
    return not asr.languages or primary(language) in map(primary, asr.languages)
