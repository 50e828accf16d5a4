"""`zoo transcribe` and `zoo align`. Each returns whether any input failed."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .. import checkpoint
from ..errors import OptionError, TextError, ZooError, reason
from ..tasks.asr import ASR
from ..tasks.inputs import Input, expand, is_collection
from ..text import subtitles
from ..transcript import Transcript
from .output import check_free, chosen_format, is_folder, writer
from .results import Results, check_output, each_recording, free_paths, load
from .routes import asr_options, load_asr


def transcribe(args: Namespace) -> bool:
    def line(found: Transcript) -> str:
        return "\t".join(one.text for one in (found, *found.alternatives))

    return _write(args, list(expand(args.inputs)), lambda: load_asr(args.model, args), asr_options(args), line)


def align(args: Namespace) -> bool:
    def lines(found: Transcript) -> str:
        return "\n".join(f"{word.start:.3f}\t{word.end:.3f}\t{word.word}" for word in found.words)

    def task() -> SimpleNamespace:
        return SimpleNamespace(each=load(ASR, args.model or checkpoint.DEFAULT_MODEL, args).each_aligned)

    inputs = list(expand(args.inputs))
    if len(inputs) > 1 and (args.text is not None or args.transcript):
        raise OptionError("one text is for one recording; for several, use a manifest or a .txt file beside each")
    inputs = [_with_text(item, args) for item in inputs]
    return _write(args, inputs, task, {"texts": [i.text for i in inputs if not isinstance(i.audio, ZooError)]}, lines)


def _with_text(item: Input, args: Namespace) -> Input:
    if isinstance(item.audio, ZooError) or (item.text is not None and args.text is None and not args.transcript):
        return item
    if args.text is not None:
        return replace(item, text=args.text)
    path = args.transcript or f"{os.path.splitext(item.source)[0]}.txt"
    check_free(args.output, True, [path])
    try:
        return replace(item, text=Path(path).read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        cause = reason(error) if isinstance(error, OSError) else "not UTF-8"
        return replace(item, audio=TextError(f"{item.source}: needs its transcript, {path}: {cause}"))


def _write(
    args: Namespace,
    inputs: Sequence[Input],
    task: Callable[[], Any],
    options: dict[str, Any],
    line: Callable[[Transcript], str],
) -> bool:
    form = chosen_format(args.format, args.output, ["jsonl", "srt", "vtt"])
    if form not in ("srt", "vtt"):
        return each_recording(args, task, options, _fields, line, inputs)

    several = len(args.inputs) > 1 or is_collection(args.inputs[0])
    render = subtitles.srt if form == "srt" else subtitles.vtt
    one_stream = args.output in (None, "-") or args.output.lower().endswith(f".{form}")
    if one_stream and len(inputs) > 1:
        raise OptionError(f"subtitles for several inputs need a folder: -o DIR --format {form}")
    if not one_stream and (several or is_folder(args.output)):
        paths = free_paths(args, inputs, f".{form}")
        results = Results(task(), inputs, args, **options)
        for _ in results.saved(paths, lambda transcript, path: path.write_text(render(transcript.words), "utf-8")):
            pass
        return results.failed

    check_output(args, inputs)
    results = Results(task(), inputs, args, **options)
    with writer(args.output) as write:
        for _, transcript in results:
            if not isinstance(transcript, ZooError):
                write(render(transcript.words))
    return results.failed


def _fields(transcript: Transcript) -> dict[str, Any]:
    row = vars(transcript) | {"words": list(map(vars, transcript.words))}
    row["alternatives"] = list(map(_fields, transcript.alternatives)) or None
    return {name: value for name, value in row.items() if value is not None}
