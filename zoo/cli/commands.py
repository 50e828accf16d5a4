"""The commands on speech and checkpoints. Each returns whether any input failed."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from .. import checkpoint
from ..errors import OptionError, ZooError
from ..tasks.features import Features
from ..tasks.inputs import Input, expand, is_collection
from ..tasks.langid import Identification, LangID
from ..text import subtitles
from ..transcript import Transcript
from .output import check_free, chosen_format, is_folder, json_line, paths_in, writer
from .results import Results, each_recording, load
from .routes import asr_options, load_asr


def transcribe(args: Namespace) -> bool:
    form = chosen_format(args.format, args.output, ["jsonl", "srt", "vtt"])
    if form in ("srt", "vtt"):
        return _subtitles(args, form)

    def fields(transcript: Transcript) -> dict[str, Any]:
        return {name: value for name, value in asdict(transcript).items() if value is not None}

    return each_recording(args, lambda: load_asr(args.model, args), asr_options(args), fields, lambda found: found.text)


def _subtitles(args: Namespace, form: str) -> bool:
    several = len(args.inputs) > 1 or is_collection(args.inputs[0])
    inputs, render = list(expand(args.inputs)), subtitles.srt if form == "srt" else subtitles.vtt

    one_stream = args.output in (None, "-") or args.output.lower().endswith(f".{form}")
    if one_stream and len(inputs) > 1:
        raise OptionError(f"subtitles for several inputs need a folder: -o DIR --format {form}")
    if not one_stream and (several or is_folder(args.output)):
        paths = _free_paths(args, inputs, f".{form}")
        results = Results(load_asr(args.model, args), inputs, args, **asr_options(args))
        for _ in results.saved(paths, lambda transcript, path: path.write_text(render(transcript.words), "utf-8")):
            pass
        return results.failed

    check_free(args.output, args.overwrite, [*args.inputs, *(item.source for item in inputs)])
    results = Results(load_asr(args.model, args), inputs, args, **asr_options(args))
    with writer(args.output) as write:
        for _, transcript in results:
            if not isinstance(transcript, ZooError):
                write(render(transcript.words))
    return results.failed


def identify(args: Namespace) -> bool:
    def fields(result: Identification) -> dict[str, Any]:
        row: dict[str, Any] = {"language": result.language, "probabilities": result.probabilities}
        if args.embedding:
            row["embedding"] = None if result.embedding is None else result.embedding.tolist()
        return row

    def line(result: Identification) -> str:
        return f"{result.language}\t{result.probabilities[result.language]:.3f}" if result.language else ""

    if args.embedding and chosen_format(args.format, args.output, ["jsonl"]) != "jsonl":
        raise OptionError("--embedding needs --format jsonl")
    return each_recording(args, lambda: load(LangID, args.model, args), {"languages": args.languages}, fields, line)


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
