"""`zoo transcribe` and `zoo align`. Each returns whether any input failed."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import checkpoint
from ..errors import OptionError, TextError, ZooError, reason
from ..tasks.asr import ASR
from ..tasks.inputs import Input, expand
from ..text import subtitles
from ..transcript import Transcript
from .output import check_free, chosen_format, is_folder
from .results import Each, Recordings, load
from .routes import asr_options, load_asr


def transcribe(args: Namespace) -> bool:
    def line(found: Transcript) -> str:
        return "\t".join(one.text for one in (found, *found.alternatives))

    return _write(Recordings(args, lambda: load_asr(args.model, args).each, asr_options(args)), line)


def align(args: Namespace) -> bool:
    def lines(found: Transcript) -> str:
        return "\n".join(f"{word.start:.3f}\t{word.end:.3f}\t{word.word}" for word in found.words)

    def task() -> Each:
        return load(ASR, args.model or checkpoint.DEFAULT_MODEL, args).each_aligned

    recordings = Recordings(args, task, {"with_texts": True}, (_with_text(item, args) for item in expand(args.inputs)))
    if len(recordings.inputs) > 1 and (args.text is not None or args.transcript):
        raise OptionError("one text is for one recording; for several, use a manifest or a .txt file beside each")
    return _write(recordings, lines)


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


def _write(recordings: Recordings, line: Callable[[Transcript], str]) -> bool:
    output = recordings.args.output
    form = chosen_format(recordings.args.format, output, ["jsonl", "srt", "vtt"])
    if form not in ("srt", "vtt"):
        return recordings.to_lines(_fields, line)

    render = subtitles.srt if form == "srt" else subtitles.vtt
    one_stream = output in (None, "-") or output.lower().endswith(f".{form}")
    if one_stream and len(recordings.inputs) > 1:
        raise OptionError(f"subtitles for several inputs need a folder: -o DIR --format {form}")
    if not one_stream and (recordings.several or is_folder(output)):
        return recordings.to_folder(f".{form}", lambda found, path: path.write_text(render(found.words), "utf-8"))
    return recordings.to_file(lambda _, found: "" if isinstance(found, ZooError) else render(found.words))


def _fields(transcript: Transcript) -> dict[str, Any]:
    row = vars(transcript) | {"words": list(map(vars, transcript.words))}
    row["alternatives"] = list(map(_fields, transcript.alternatives)) or None
    return {name: value for name, value in row.items() if value is not None}
