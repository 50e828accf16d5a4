"""The commands that need a model. Each returns whether any input failed."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tqdm import tqdm

from .. import checkpoint
from ..errors import ZooError
from ..tasks import evaluation
from ..tasks.asr import ASR
from ..tasks.features import Features
from ..tasks.inputs import Input, expand, is_collection
from ..tasks.task import Result, SpeechTask
from ..text import subtitles
from ..text.normalize import NORMALIZERS
from .arguments import WrongCall
from .output import check_free, chosen_format, json_line, opened, paths_in, replacing
from .progress import progress_bar


def transcribe(args: Namespace) -> bool:
    form = chosen_format(args.format, args.output, ["jsonl", "srt", "vtt"])
    several = len(args.inputs) > 1 or is_collection(args.inputs[0])
    inputs = list(expand(args.inputs))
    render = {"srt": subtitles.srt, "vtt": subtitles.vtt}.get(form)

    if render and (len(inputs) > 1 or os.path.isdir(args.output or "")):
        if args.output in (None, "-") or args.output.lower().endswith(f".{form}"):
            raise WrongCall(f"subtitles for several inputs need a folder: -o DIR --format {form}")
        paths = _free_paths(args, inputs, f".{form}")
        results = _Results(_load(ASR, args), inputs, args)
        for source, transcript in results:
            if not isinstance(transcript, ZooError):
                with replacing(paths[source]) as partial:
                    partial.write_text(render(transcript.words), encoding="utf-8")
        return results.failed

    check_free(args.output, args.overwrite, [*args.inputs, *(item.source for item in inputs)])
    results = _Results(_load(ASR, args), inputs, args)
    with opened(args.output) as file:
        for source, transcript in results:
            if form == "jsonl":
                fields = {"error": str(transcript)} if isinstance(transcript, ZooError) else asdict(transcript)
                tqdm.write(json_line({"source": source, **fields}), file)
            elif isinstance(transcript, ZooError):
                continue
            elif render:
                tqdm.write(render(transcript.words), file, end="")
            else:
                tqdm.write(f"{' '.join(source.splitlines())}\t{transcript.text}" if several else transcript.text, file)
    return results.failed


def features(args: Namespace) -> bool:
    inputs = list(expand(args.inputs))
    paths = _free_paths(args, inputs, ".safetensors")
    task = _load(Features, args, layers=args.layers)
    results = _Results(task, inputs, args)
    with opened(None) as file:
        for source, layers in results:
            if isinstance(layers, ZooError):
                fields = {"error": str(layers)}
            else:
                with replacing(paths[source]) as partial:
                    save_file(layers, partial, {"frame_seconds": str(task.frame_seconds)})
                fields = {"file": str(paths[source])}
            if args.format == "jsonl" or "file" in fields:
                tqdm.write(json_line({"source": source, **fields}) if args.format == "jsonl" else fields["file"], file)
    return results.failed


def evaluate(args: Namespace) -> bool:
    from ..text.metrics import error_rates

    check_free(args.output, args.overwrite, [args.manifest, args.predictions])
    rows = evaluation.references(args.manifest)
    if args.predictions:
        outcomes: list[str | ZooError] = [
            _reported(text) for text in evaluation.stored_predictions(rows, args.predictions)
        ]
    else:
        results = _Results(_load(ASR, args), [Input(str(row.audio), row.audio) for row in rows], args)
        outcomes = [result if isinstance(result, ZooError) else result.text for _, result in results]

    # Leaving a failed recording out would flatter the score, so it counts as an empty transcript.
    failed = sum(isinstance(outcome, ZooError) for outcome in outcomes)
    pairs = [(row.text or "", text if isinstance(text, str) else "") for row, text in zip(rows, outcomes, strict=True)]
    scores = error_rates(pairs, NORMALIZERS[args.normalize])
    with opened(args.output) as file:
        if chosen_format(args.format, args.output, ["jsonl"]) == "jsonl":
            print(json_line({**asdict(scores), "failed": failed}), file=file)
        else:
            print(
                f"WER {scores.wer:.2%}  CER {scores.cer:.2%}\n"
                f"{scores.utterances} utterances, {scores.words} words: {scores.substitutions} substituted, "
                f"{scores.deletions} deleted, {scores.insertions} inserted"
                + (f"\n{failed} failed, scored as empty" if failed else ""),
                file=file,
            )
    return failed > 0


def convert(args: Namespace) -> bool:
    checkpoint.convert(args.source, args.folder)
    print(f"zoo: wrote {args.folder}", file=sys.stderr)
    return False


def _load(task: Any, args: Namespace, **options: Any) -> Any:
    return task.load(args.model, device=args.device, precision=args.precision, **options)


def _free_paths(args: Namespace, inputs: Sequence[Input], suffix: str) -> dict[str, Path]:
    if os.path.isfile(args.output):
        raise WrongCall(f"{args.output}: is a file, and a folder is needed")
    paths = paths_in(args.output, [item.source for item in inputs if not isinstance(item.audio, ZooError)], suffix)
    for path in paths.values():
        check_free(path, args.overwrite)
    return paths


def _reported(outcome: Result) -> Result:
    if isinstance(outcome, ZooError):
        tqdm.write(f"zoo: {outcome}", sys.stderr)
    return outcome


class _Results:
    """Each input's source and its result or error, with errors and a progress bar on standard error."""

    def __init__(self, task: SpeechTask[Any], inputs: Sequence[Input], args: Namespace) -> None:
        self.task, self.inputs, self.batch_size, self.failed = task, inputs, args.batch_size, False

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        recordings = [item.audio for item in self.inputs if not isinstance(item.audio, ZooError)]
        with progress_bar(recordings) as advance:
            results = self.task.each(recordings, batch_size=self.batch_size, progress=advance)
            for item in self.inputs:
                result = item.audio if isinstance(item.audio, ZooError) else next(results)
                self.failed |= isinstance(result, ZooError)
                yield item.source, _reported(result)
