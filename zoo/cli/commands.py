"""`zoo identify`, `features` and `convert`. Each returns whether any input failed."""

import sys
from argparse import Namespace
from typing import Any

from safetensors.torch import save_file

from .. import checkpoint
from ..errors import OptionError, ZooError
from ..tasks.features import Features
from ..tasks.inputs import expand
from ..tasks.langid import Identification, LangID
from .output import chosen_format, json_line, writer
from .results import Results, each_recording, free_paths, load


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
    paths = free_paths(args, inputs, ".safetensors")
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
