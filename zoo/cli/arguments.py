"""The commands and their options."""

import argparse
from collections.abc import Sequence

from .. import __version__
from ..text.normalize import NORMALIZERS


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="zoo", description="Models for spoken language understanding.")
    parser.add_argument("--version", action="version", version=f"speech-zoo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    transcribe = command("transcribe", "turn speech into text")
    _inputs(transcribe)
    _model(transcribe)
    _output(transcribe, "write here; a folder for the subtitles of several inputs")
    transcribe.add_argument(
        "--format", choices=["text", "jsonl", "srt", "vtt"], help="default: as the extension of -o says, or text"
    )

    features = command("features", "save an encoder's layers as safetensors")
    _inputs(features)
    _model(features)
    _output(features, "a file for each input goes here", metavar="DIR", required=True)
    features.add_argument(
        "--layers", type=_layers, metavar="6,9", help="0 is the Transformer's input; default: the encoder's output"
    )
    features.add_argument("--format", choices=["text", "jsonl"], default="text", help="of the list of files written")

    evaluate = command("evaluate", "score a model, or stored predictions, against a manifest")
    evaluate.add_argument("task", choices=["asr"])
    evaluate.add_argument("manifest", metavar="MANIFEST")
    evaluate.add_argument(
        "--predictions", metavar="FILE", help="score these, as `transcribe --format jsonl` writes them"
    )
    evaluate.add_argument(
        "--normalize", choices=list(NORMALIZERS), default="whisper", help="'case' keeps punctuation; default: whisper"
    )
    _model(evaluate)
    _output(evaluate, "write the scores here")
    evaluate.add_argument("--format", choices=["text", "jsonl"], help="default: as the extension of -o says, or text")

    convert = command("convert", "write a foreign checkpoint in our format")
    convert.add_argument("source", metavar="SOURCE", help="a catalog name, Hub id or folder")
    convert.add_argument("folder", metavar="DIR")

    listing = command("list", "show the catalog: each model's licence and how far it is verified")
    listing.add_argument("--format", choices=["text", "jsonl"], default="text")

    # argparse takes only the first run of INPUTs. Any that follow an option come back as left over.
    args, rest = parser.parse_known_args(argv)
    if rest and ("inputs" not in args or any(word.startswith("-") and word != "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.inputs += rest
    return args


def _inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="an audio or video file, a folder, a manifest, or - for piped audio"
    )


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a catalog name, Hub id or folder; default: facebook/wav2vec2-base-960h")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...; default: a CUDA GPU if there is one")
    parser.add_argument("--precision", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument(
        "--batch-size", type=_positive, metavar="N", help="the most clips in a batch; default: by length"
    )


def _output(parser: argparse.ArgumentParser, help: str, metavar: str = "FILE", required: bool = False) -> None:
    parser.add_argument("-o", "--output", metavar=metavar, required=required, help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _layers(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer numbers, such as 6,9")
    return [int(part) for part in text.split(",")]
