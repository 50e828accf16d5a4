"""Options that name a model for each language, as in `--model fr=whisper-small`."""

import os
import re
from argparse import Namespace
from typing import Any

from ..errors import OptionError
from ..tasks.asr import ASR
from ..tasks.cascade import Cascade
from ..tasks.langid import LangID
from ..tasks.languages import OTHERS
from ..tasks.nlu import NLU
from ..tasks.router import Router
from .arguments import SEARCH_OPTIONS, given
from .results import load


def load_asr(models: list[str] | None, args: Namespace, *, identified: bool = False) -> ASR | Router:
    """`identified` asks for transcripts that have a language, whatever the model."""
    routes = _load_each(ASR, models or [None], args)
    asr = routes.get(OTHERS)
    alone = len(routes) == 1 and not args.langid
    if asr is not None and alone and (not identified or args.language or len(asr.languages) > 1):
        return asr
    return Router(routes, load(LangID, args.langid, args))


def load_cascade(args: Namespace) -> Cascade:
    if not (args.asr or args.nlu or args.langid):
        return Cascade.load(device=args.device, precision=args.precision)
    taggers = _load_each(NLU, args.nlu or [None], args)
    by_language = taggers.keys() != {OTHERS}
    return Cascade(load_asr(args.asr, args, identified=by_language), taggers if by_language else taggers[OTHERS])


def language_options(args: Namespace) -> dict[str, Any]:
    return given(args, "language", "languages")


def asr_options(args: Namespace) -> dict[str, Any]:
    return given(args, "language", "languages", "beam", "n_best", *SEARCH_OPTIONS)


def one_model(models: list[str] | None) -> str | None:
    """For a task that is not routed."""
    if (names := _by_language(models or [None])).keys() != {OTHERS}:
        raise OptionError("only transcription and the cascade take a model for each language")
    return names[OTHERS]


def _load_each(task: Any, models: list[Any], args: Namespace) -> dict[str, Any]:
    names = _by_language(models)
    loaded = {name: load(task, name, args) for name in dict.fromkeys(names.values())}
    return {code: loaded[name] for code, name in names.items()}


def _by_language(models: list[Any]) -> dict[str, Any]:
    """A model with no code is for all other languages. A folder may have = in its name."""
    names = {}
    for model in models:
        match = re.fullmatch(r"(\*|[A-Za-z]{2,3}(?:[-_]\w+)?)=(.+)", model or "")
        code, name = match.groups() if match and not os.path.exists(model) else (OTHERS, model)
        if code != OTHERS and code in names:
            raise OptionError(f"{code} is mapped twice")
        names[code] = name
    return names
