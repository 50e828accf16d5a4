"""The commands that run a decoder. Each returns whether any input failed."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import tee
from typing import Any

from tqdm import tqdm

from ..errors import OptionError, ZooError
from ..tasks.cascade import Cascade
from ..tasks.generator import Generation, Generator
from ..tasks.nlu import NLU, Annotation
from ..tasks.slu import SLU, Semantics
from ..tasks.text_task import MAX_CHARACTERS
from .output import check_free, chosen_format, json_line, one_line, writer
from .results import each_recording, load, reported
from .routes import language_options, load_cascade


def annotate(args: Namespace) -> bool:
    return each_text(NLU, args, nlu_options(args), _annotation_fields, _annotation_line)


def generate(args: Namespace) -> bool:
    def line(best: Generation) -> str:
        return "\t".join(one_line(generation.text) for generation in (best, *best.alternatives))

    names = ("beam", "n_best", "length_penalty", "temperature", "max_tokens")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    return each_text(Generator, args, options, asdict, line)


def understand(args: Namespace) -> bool:
    def line(result: Annotation | Semantics) -> str:
        return (f"{result.text}\t" if isinstance(result, Annotation) else "") + _annotation_line(result)

    options = nlu_options(args) | language_options(args)
    return each_recording(args, lambda: load_understanding(args.model, args), options, _annotation_fields, line)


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
    check_free(args.output, args.overwrite, ["-"] if piped else [])
    as_json = chosen_format(args.format, args.output, ["jsonl"]) == "jsonl"
    typed = piped and sys.stdin.isatty()  # someone is waiting for each answer
    places, texts = tee(_texts(args.inputs))
    task = load(kind, args.model, args)
    results = task.each((text for _, text in texts), batch_size=1 if typed else args.batch_size, **options)

    failed, shown = False, tqdm(results, unit=" texts", disable=typed or None, delay=1, leave=False)
    with writer(args.output) as write:
        write("")  # with no input, an old output must still go
        for result, (place, text) in zip(shown, places, strict=True):
            if isinstance(result, ZooError):
                failed, error = True, reported(ZooError(f"{place}{result}"))
                # An empty line keeps the output in step with the input.
                write(json_line({"source": text, "text": text, "error": str(error)}) if as_json else "\n")
            else:
                write(json_line({"source": text, **fields(result)}) if as_json else f"{line(result)}\n")
    return failed


def _texts(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each text, after where it is from if it is a line of standard input."""
    for argument in arguments:
        if argument != "-":
            yield "", argument
            continue
        if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding != "utf-8-sig":
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        for number, line in enumerate(iter(lambda: sys.stdin.readline(MAX_CHARACTERS + 1), ""), start=1):
            rest = line
            while len(rest) > MAX_CHARACTERS and not rest.endswith("\n"):  # to be refused, so it need not be held
                rest = sys.stdin.readline(MAX_CHARACTERS + 1)
            yield f"standard input, line {number}: ", line.removesuffix("\n")


def _annotation_fields(annotation: Annotation | Semantics) -> dict[str, Any]:
    optional = ("truncated", "words", "language", *["text"] * isinstance(annotation, Semantics))
    return {name: value for name, value in asdict(annotation).items() if value or name not in optional}


def _annotation_line(annotation: Annotation | Semantics) -> str:
    slots = " ".join(f"[{slot.type} : {slot.value}]" for slot in annotation.slots)
    return f"{annotation.intent or ''}\t{slots}".removesuffix("\t")
