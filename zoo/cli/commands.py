"""`zoo identify`, `features`, `convert` and `export`. Each returns whether any input failed."""

import functools
import logging
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from .. import checkpoint
from ..errors import OptionError, ZooError
from ..tasks.features import Features
from ..tasks.langid import Identification, LangID
from .output import chosen_format, json_line
from .results import Recordings, load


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
    recordings = Recordings(args, lambda: load(LangID, args.model, args).each, {"languages": args.languages})
    return recordings.to_lines(fields, line)


def features(args: Namespace) -> bool:
    @functools.cache
    def task() -> Features:
        return load(Features, args.model, args, layers=args.layers)

    def save(layers: dict[str, Any], path: Path) -> None:
        save_file(layers, path, {"frame_seconds": str(task().frame_seconds)})

    def text(source: str, path: Path | ZooError) -> str:
        if args.format == "jsonl":
            return json_line({"source": source, "error" if isinstance(path, ZooError) else "file": str(path)})
        return "" if isinstance(path, ZooError) else f"{path}\n"

    return Recordings(args, lambda: task().each, {}).to_folder(".safetensors", save, text)


def export(args: Namespace) -> bool:
    from ..export import to_onnx

    # The exporter's remarks are about its own workings.
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        to_onnx(checkpoint.load(args.model), args.folder, task=args.task, layers=args.layers)
    print(f"zoo: wrote {args.folder}", file=sys.stderr)
    return False


def convert(args: Namespace) -> bool:
    checkpoint.convert(args.source, args.folder)
    print(f"zoo: wrote {args.folder}", file=sys.stderr)
    return False
