"""The commands and their options."""

import argparse
from collections.abc import Sequence
from typing import Any

from .. import __version__
from ..text.normalize import NORMALIZERS

MODEL = "a catalog name, Hub id, folder or .nemo file"
ROUTED = "repeat it as CODE=MODEL for a model for each language"
ASR_MODEL = f"{MODEL}; {ROUTED}; default: wav2vec2-base-960h for English and whisper-small for the rest"
CTC_MODEL = f"with a CTC head: {MODEL}; default: facebook/wav2vec2-base-960h"
NLU_MODEL = "a T5 that was trained to tag; default: nlu-en-fr"
SEARCH_OPTIONS = ("lm", "lm_weight", "word_bonus", "hotwords", "hotword_weight")
# The options of `zoo evaluate` that only some tasks have.
TASK_OPTIONS = {
    "asr": {"normalize", "beam", "language", "languages", "langid", *SEARCH_OPTIONS},
    "nlu": {"split", "beam", "unconstrained"},
    "slu": {"split", "beam", "unconstrained", "audio", "asr", "nlu", "language", "languages", "langid"},
    "langid": {"languages"},
    "translation": {"split", "beam", "audio", "language", "to", "text"},
    "labels": {"split", "beam", "language"},
}
# These are for running a model, so only the pairs below them go with --predictions.
MODEL_OPTIONS = ("model", "asr", "nlu", "beam", "unconstrained", "language", "languages", "langid", *SEARCH_OPTIONS)
WITH_PREDICTIONS = {("asr", "model"), ("translation", "language"), ("labels", "language")}


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these options that are set, so that a task's own defaults hold for the rest."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="zoo", description="Models for spoken language understanding.")
    parser.add_argument("--version", action="version", version=f"speech-zoo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    transcribe = command("transcribe", "turn speech into text")
    _inputs(transcribe)
    _model(transcribe, ASR_MODEL, action="append")
    _routing(transcribe)
    _beam(transcribe, "1, greedy; 32 with --lm, --hotword or --n-best")
    transcribe.add_argument("--n-best", type=_positive, metavar="N", help="give up to this many texts; default: 1")
    _fusion(transcribe)
    _transcripts(transcribe)

    align = command("align", "time the words of a known transcript")
    _inputs(align)
    given = align.add_mutually_exclusive_group()
    given.add_argument("--text", help="what is said; default: a manifest's text, or the .txt file beside a recording")
    given.add_argument("--transcript", metavar="FILE", help="the same, from a file of plain text")
    _model(align, CTC_MODEL)
    _transcripts(align)

    tune = command("tune", "find the best --lm-weight and --word-bonus on a development set")
    tune.add_argument("manifest", metavar="MANIFEST")
    _fusion(tune, tuned=True)
    _beam(tune, "32")
    _normalize(tune, "")
    _model(tune, CTC_MODEL)
    _lines(tune)

    features = command("features", "save an encoder's layers as safetensors")
    _inputs(features)
    _model(features, f"{MODEL}; default: facebook/wav2vec2-base-960h")
    _output(features, "a file for each input goes here", metavar="DIR", required=True)
    features.add_argument(
        "--layers", type=_layers, metavar="6,9", help="0 is the Transformer's input; default: the encoder's output"
    )
    features.add_argument("--format", choices=["text", "jsonl"], default="text", help="of the list of files written")

    annotate = command("annotate", "find the intent and slots of a text")
    _texts(annotate)
    _model(annotate, NLU_MODEL)
    _tagging(annotate)
    _lines(annotate)

    understand = command("understand", "find the intent and slots of speech")
    _inputs(understand)
    _cascade(understand)
    _model(understand, f"an end-to-end model, such as slu-en, in place of the cascade: {MODEL}")
    _tagging(understand)
    _lines(understand)

    identify = command("identify", "find the language of speech")
    _inputs(identify)
    _model(identify, f"{MODEL}; default: openai/whisper-base")
    _languages(identify)
    identify.add_argument("--embedding", action="store_true", help="add each recording's embedding to its jsonl row")
    _lines(identify)

    generate = command("generate", "turn text into text with a T5")
    _texts(generate)
    _model(generate, f"{MODEL}; default: google/flan-t5-base")
    _beam(generate)
    generate.add_argument("--n-best", type=_positive, metavar="N", help="give this many of the beam; default: 1")
    generate.add_argument("--length-penalty", type=float, metavar="X", help="higher favours long outputs; default: 1")
    generate.add_argument("--temperature", type=float, metavar="X", help="divides the logits; default: 1")
    generate.add_argument("--max-tokens", type=_positive, metavar="N", help="the longest output; default: 512")
    _lines(generate)

    translate = command("translate", "turn speech or text into another language, or text into a label, with a Mu2SLAM")
    _inputs(translate)
    translate.add_argument("--text", action="store_true", help="each INPUT is a text, or - for lines of standard input")
    translate.add_argument("--language", metavar="CODE", help="that of the inputs")
    translate.add_argument("--to", metavar="CODE", required=True, help="the language to write, or 'label'")
    _model(translate, "a folder from `zoo-train mu2slam`, or its Hub id", required=True)
    _beam(translate)
    _lines(translate)

    evaluate = command("evaluate", "score a model, or stored predictions, against a manifest")
    evaluate.add_argument("task", choices=list(TASK_OPTIONS))
    evaluate.add_argument("manifest", metavar="MANIFEST")
    evaluate.add_argument("--predictions", metavar="FILE", help="score these, as `--format jsonl` writes them")
    _normalize(evaluate, "for asr: ")
    _fusion(evaluate)
    evaluate.add_argument("--split", help="but for asr and langid: which of the rows' partitions; default: test")
    evaluate.add_argument("--audio", metavar="DIR", help="for slu and translation: where the recordings are")
    evaluate.add_argument("--to", metavar="CODE", help="for translation: the language of references that name none")
    evaluate.add_argument("--text", action="store_true", help="for translation: from the rows' texts, not their speech")
    _cascade(evaluate)
    _model(evaluate, f"{MODEL}; for slu, an end-to-end model; for asr, {ROUTED}", action="append")
    _tagging(evaluate)
    _lines(evaluate)

    convert = command("convert", "write a foreign checkpoint in our format")
    convert.add_argument("source", metavar="SOURCE", help=MODEL)
    convert.add_argument("folder", metavar="DIR")

    export = command("export", "write a model as an ONNX graph, from the waveform to its output")
    export.add_argument("model", metavar="MODEL", help=MODEL)
    export.add_argument("folder", metavar="DIR")
    export.add_argument("--task", choices=["asr", "langid", "features"], help="default: what the model's head does")
    export.add_argument("--layers", type=_layers, metavar="6,9", help="for features; default: the encoder's output")

    demo = command("demo", "show the models on a web page")
    demo.add_argument("--host", default="127.0.0.1", help="where to listen; default: for this machine only")
    demo.add_argument("--port", type=_port, metavar="N", help="default: the first that is free, from 7860 on")
    _cascade(demo, languages=False)
    demo.set_defaults(language=None)
    _model(demo, f"the end-to-end model: {MODEL}; default: slu-en", batches=False)

    listing = command("list", "show the catalog: each model's licence and how far it is verified")
    listing.add_argument("--format", choices=["text", "jsonl"], default="text")

    # argparse takes only the first run of INPUTs. Any that follow an option come back as left over.
    args, rest = parser.parse_known_args(argv)
    if rest and ("inputs" not in args or any(word.startswith("-") and word != "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.inputs += rest
    if args.command == "evaluate":
        for option in sorted(set.union(*TASK_OPTIONS.values()) - TASK_OPTIONS[args.task]):
            if getattr(args, option):
                evaluate.error(f"{_flag(option)} does not apply to {args.task}")
        for option in MODEL_OPTIONS:
            if args.predictions and (args.task, option) not in WITH_PREDICTIONS and getattr(args, option):
                evaluate.error(f"{_flag(option)} does not apply to stored predictions")
    for weight, weighed in (("lm_weight", "lm"), ("hotword_weight", "hotwords")):
        if getattr(args, weight, None) is not None and not getattr(args, weighed):
            parser.error(f"{_flag(weight)} needs {_flag(weighed)}")
    return args


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-").replace("hotwords", "hotword")


def _inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="an audio or video file, a folder, a manifest, or - for piped audio"
    )


def _texts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="TEXT", help="a text in quotes, or - for lines of standard input")


def _cascade(parser: argparse.ArgumentParser, languages: bool = True) -> None:
    default = "default: Whisper, for English and French; with --nlu or --langid, as for transcribe"
    parser.add_argument(
        "--asr", action="append", metavar="MODEL", help=f"for speech to text: {MODEL}; {ROUTED}; {default}"
    )
    parser.add_argument("--nlu", action="append", metavar="MODEL", help=f"{NLU_MODEL}; {ROUTED}")
    _routing(parser, languages)


def _routing(parser: argparse.ArgumentParser, languages: bool = True) -> None:
    if languages:
        parser.add_argument("--language", metavar="CODE", help="the spoken language; default: detected")
        _languages(parser)
    parser.add_argument("--langid", metavar="MODEL", help="chooses each input's model; default: openai/whisper-base")


def _languages(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--languages", metavar="en,fr", help="the candidates; default: all that the model knows")


def _beam(parser: argparse.ArgumentParser, default: str = "1, greedy") -> None:
    parser.add_argument("--beam", type=_positive, metavar="N", help=f"how many hypotheses to keep; default: {default}")


def _fusion(parser: argparse.ArgumentParser, tuned: bool = False) -> None:
    add = parser.add_argument_group("for a model with a CTC head").add_argument
    add("--lm", metavar="FILE", required=tuned, help="a word n-gram model in ARPA format, plain or gzip")
    if not tuned:
        add("--lm-weight", type=float, metavar="X", help="default: 0.6; see `zoo tune`")
        add("--word-bonus", type=float, metavar="X", help="added for each word; default: 0.5 with --lm")
    add("--hotword", dest="hotwords", action="append", metavar="WORD", help="a word or phrase to favour; repeat it")
    add("--hotword-weight", type=float, metavar="X", help="a hotword's bonus for each letter; default: 1.5")


def _normalize(parser: argparse.ArgumentParser, scope: str) -> None:
    parser.add_argument(
        "--normalize", choices=list(NORMALIZERS), help=f"{scope}'case' keeps punctuation; default: whisper"
    )


def _transcripts(parser: argparse.ArgumentParser) -> None:
    _output(parser, "write here; a folder for the subtitles of several inputs")
    parser.add_argument(
        "--format", choices=["text", "jsonl", "srt", "vtt"], help="default: as the extension of -o says, or text"
    )


def _tagging(parser: argparse.ArgumentParser) -> None:
    _beam(parser)
    parser.add_argument("--unconstrained", action="store_true", help="decode as the original does, valid or not")


def _lines(parser: argparse.ArgumentParser) -> None:
    _output(parser, "write here")
    parser.add_argument("--format", choices=["text", "jsonl"], help="default: as the extension of -o says, or text")


def _model(
    parser: argparse.ArgumentParser, help: str, action: str = "store", required: bool = False, batches: bool = True
) -> None:
    parser.add_argument("--model", action=action, required=required, help=help)
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...; default: a CUDA GPU if there is one")
    parser.add_argument("--precision", choices=["float32", "float16", "bfloat16", "int8"], default="float32")
    if batches:
        parser.add_argument("--batch-size", type=_positive, metavar="N", help="at most; default: by the inputs' length")


def _output(parser: argparse.ArgumentParser, help: str, metavar: str = "FILE", required: bool = False) -> None:
    parser.add_argument("-o", "--output", metavar=metavar, required=required, help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _port(text: str) -> int:
    if _positive(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port, from 1 to 65535")
    return int(text)


def _layers(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer numbers, such as 6,9")
    return [int(part) for part in text.split(",")]
