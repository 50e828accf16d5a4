"""The commands on speech and checkpoints. Each returns whether any input failed."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file

from .. import checkpoint
from ..errors import OptionError, ZooError
from ..tasks.asr import ASR
from ..tasks.features import Features
from ..tasks.inputs import Input, expand, is_collection
from ..text import subtitles
from .output import check_free, chosen_format, is_folder, json_line, one_line, paths_in, writer
from .results import Results, load


def transcribe(args: Namespace) -> bool:
    form = chosen_format(args.format, args.output, ["jsonl", "srt", "vtt"])
    several = len(args.inputs) > 1 or is_collection(args.inputs[0])
    inputs = list(expand(args.inputs))
    render = {"srt": subtitles.srt, "vtt": subtitles.vtt}.get(form)

    one_stream = args.output in (None, "-") or args.output.lower().endswith(f".{form}")
    if render and one_stream and len(inputs) > 1:
        raise OptionError(f"subtitles for several inputs need a folder: -o DIR --format {form}")
    if render and not one_stream and (several or is_folder(args.output)):
        paths = _free_paths(args, inputs, f".{form}")
        results = Results(load(ASR, args.model, args), inputs, args)
        for _ in results.saved(paths, lambda transcript, path: path.write_text(render(transcript.words), "utf-8")):
            pass
        return results.failed

    check_free(args.output, args.overwrite, [*args.inputs, *(item.source for item in inputs)])
    results = Results(load(ASR, args.model, args), inputs, args)
    with writer(args.output) as write:
        for source, transcript in results:
            if form == "jsonl":
                fields = {"error": str(transcript)} if isinstance(transcript, ZooError) else asdict(transcript)
                write(json_line({"source": source, **fields}))
            elif not isinstance(transcript, ZooError):
                label = f"{one_line(source)}\t" if several else ""
                write(render(transcript.words) if render else f"{label}{transcript.text}\n")
    return results.failed


def features(args: Namespace) -> bool:
    inputs = list(expand(args.inputs))
    paths = _free_paths(args, inputs, ".safetensors")
    task = load(Features, args.model, args, layers=args.layers)
    results, metadata = Results(task, inputs, args), {"frame_seconds": str(task.frame_seconds)}
    with writer(None) as write:
        for source, path in results.saved(paths, lambda layers, path: save_file(layers, path, metadata)):
            if args.format == "jsonl":
                write(json_line({"source": source, "error" if isinstance(path, ZooError) else "file": str(path)}))
            elif not isinstance(path, ZooError):
                write(f"{path}\n")
    return results.failed


def convert(args: Namespace) -> bool:
    checkpoint.convert(args.source, args.folder)
    print(f"zoo: wrote {args.folder}", file=sys.stderr)
    return False


def _free_paths(args: Namespace, inputs: Sequence[Input], suffix: str) -> dict[str, Path]:
    if args.output == "-" or os.path.isfile(args.output):
        raise OptionError(f"{args.output}: is not a folder, and one is needed")
    paths = paths_in(args.output, [item.source for item in inputs if not isinstance(item.audio, ZooError)], suffix)
    for path in paths.values():
        check_free(path, args.overwrite)
    return paths
