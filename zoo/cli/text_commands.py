"""The commands that run a decoder. Each returns whether any input failed."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import tee
from typing import Any, NamedTuple

from tqdm import tqdm

from ..errors import OptionError, ZooError
from ..tasks.cascade import Cascade
from ..tasks.generator import Generation, Generator
from ..tasks.nlu import NLU, Annotation
from ..tasks.slu import SLU, Semantics
from ..tasks.text_task import MAX_CHARACTERS
from .arguments import given
from .jobs import Job
from .journal import Row
from .output import check_free, chosen_format, json_line, one_line
from .progress import is_hidden
from .results import Recordings, load, reported
from .routes import language_options, load_cascade


def annotate(args: Namespace) -> bool:
    return each_text(NLU, args, nlu_options(args), _annotation_fields, _annotation_line)


def generate(args: Namespace) -> bool:
    def line(best: Generation) -> str:
        return "\t".join(one_line(generation.text) for generation in (best, *best.alternatives))

    options = given(args, "beam", "n_best", "length_penalty", "temperature", "max_tokens")
    return each_text(Generator, args, options, asdict, line)


def understand(args: Namespace) -> bool:
    def line(result: Annotation | Semantics) -> str:
        return (f"{result.text}\t" if isinstance(result, Annotation) else "") + _annotation_line(result)

    options = nlu_options(args) | language_options(args)
    recordings = Recordings(args, lambda: load_understanding(args.model, args).each, options)
    return recordings.to_lines(_annotation_fields, line)


def load_understanding(model: str | None, args: Namespace) -> Cascade | SLU:
    if model is not None:
        if args.asr or args.nlu:
            raise OptionError("give either --model, for an end-to-end model, or --asr and --nlu")
        if args.langid or language_options(args):
            raise OptionError("an end-to-end model takes no --language, --languages or --langid")
        return load(SLU, model, args)
    return load_cascade(args)


def nlu_options(args: Namespace) -> dict[str, Any]:
    return {"beam": args.beam or 1, "unconstrained": args.unconstrained}


def each_text(
    kind: Any, args: Namespace, options: dict[str, Any], fields: Callable[[Any], Any], line: Callable[[Any], str]
) -> bool:
    piped = "-" in args.inputs
    if piped and sys.stdin is None:
        raise ZooError("-: standard input is closed")
    check_free(args.output, True, ["-"] if piped else [])
    as_json = chosen_format(args.format, args.output, ["jsonl"]) == "jsonl"
    typed = piped and sys.stdin.isatty()  # someone is waiting for each answer

    def work(items: Iterator[_Text]) -> Iterator[Row]:
        items, ahead = tee(items)
        task, batch_size = load(kind, args.model, args), 1 if typed else args.batch_size
        found = task.each((item.source for item in ahead), batch_size=batch_size, **options)
        shown = tqdm(found, unit=" texts", disable=typed or is_hidden(), delay=1, leave=False)
        for result, (text, place) in zip(shown, items, strict=True):
            if isinstance(result, ZooError):
                row = {"source": text, "text": text, "error": str(reported(ZooError(f"{place}{result}")))}
                yield Row(text, json_line(row) if as_json else "\n", True)  # the output stays in step with the input
            else:
                yield Row(
                    text, json_line({"source": text, **fields(result)}) if as_json else f"{line(result)}\n", False
                )

    job, texts = Job[_Text](args), _texts(args.inputs)
    if job.team.size > 1:  # standard input can be read only once
        shared = job.team.hear("texts") if job.team.rank else job.team.tell("texts", list(texts))
        return job.to_file(map(_Text._make, shared), work)
    return job.to_file(texts, work)


class _Text(NamedTuple):
    source: str
    place: str  # for messages, if it is a line of standard input


def _texts(arguments: Iterable[str]) -> Iterator[_Text]:
    for argument in arguments:
        if argument != "-":
            yield _Text(argument, "")
            continue
        if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding != "utf-8-sig":
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        for number, line in enumerate(iter(lambda: sys.stdin.readline(MAX_CHARACTERS + 1), ""), start=1):
            rest = line
            while len(rest) > MAX_CHARACTERS and not rest.endswith("\n"):  # to be refused, so it need not be held
                rest = sys.stdin.readline(MAX_CHARACTERS + 1)
            yield _Text(line.removesuffix("\n"), f"standard input, line {number}: ")


def _annotation_fields(annotation: Annotation | Semantics) -> dict[str, Any]:
    optional = ("truncated", "words", "language", *["text"] * isinstance(annotation, Semantics))
    return {name: value for name, value in asdict(annotation).items() if value or name not in optional}


def _annotation_line(annotation: Annotation | Semantics) -> str:
    slots = " ".join(f"[{slot.type} : {slot.value}]" for slot in annotation.slots)
    return f"{annotation.intent or ''}\t{slots}".removesuffix("\t")
