"""The commands that need a model. Each returns whether any input failed."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from .. import checkpoint
from ..errors import OptionError, ZooError, reason
from ..tasks import evaluation
from ..tasks.asr import ASR
from ..tasks.features import Features
from ..tasks.inputs import Input, expand, is_collection
from ..tasks.task import Result, SpeechTask
from ..text import subtitles
from ..text.normalize import NORMALIZERS
from .output import check_free, chosen_format, is_folder, json_line, paths_in, replacing, writer
from .progress import progress_bar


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
        results = _Results(_load(ASR, args), inputs, args)
        for _ in results.saved(paths, lambda transcript, path: path.write_text(render(transcript.words), "utf-8")):
            pass
        return results.failed

    check_free(args.output, args.overwrite, [*args.inputs, *(item.source for item in inputs)])
    results = _Results(_load(ASR, args), inputs, args)
    with writer(args.output) as write:
        for source, transcript in results:
            if form == "jsonl":
                fields = {"error": str(transcript)} if isinstance(transcript, ZooError) else asdict(transcript)
                write(json_line({"source": source, **fields}))
            elif not isinstance(transcript, ZooError):
                label = re.sub(r"[\t\r\n]", " ", source) + "\t" if several else ""
                write(render(transcript.words) if render else f"{label}{transcript.text}\n")
    return results.failed


def features(args: Namespace) -> bool:
    inputs = list(expand(args.inputs))
    paths = _free_paths(args, inputs, ".safetensors")
    task = _load(Features, args, layers=args.layers)
    results, metadata = _Results(task, inputs, args), {"frame_seconds": str(task.frame_seconds)}
    with writer(None) as write:
        for source, path in results.saved(paths, lambda layers, path: save_file(layers, path, metadata)):
            if args.format == "jsonl":
                write(json_line({"source": source, "error" if isinstance(path, ZooError) else "file": str(path)}))
            elif not isinstance(path, ZooError):
                write(f"{path}\n")
    return results.failed


def evaluate(args: Namespace) -> bool:
    from ..text.metrics import error_rates

    rows = evaluation.references(args.manifest)
    check_free(args.output, args.overwrite, [args.manifest, args.predictions, *(str(row.audio) for row in rows)])
    if args.predictions is not None:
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
    with writer(args.output) as write:
        if chosen_format(args.format, args.output, ["jsonl"]) == "jsonl":
            write(json_line({**asdict(scores), "failed": failed}))
        else:
            write(
                f"WER {scores.wer:.2%}  CER {scores.cer:.2%}\n"
                f"{scores.utterances} utterances, {scores.words} words: {scores.substitutions} substituted, "
                f"{scores.deletions} deleted, {scores.insertions} inserted\n"
                + (f"{failed} failed, scored as empty\n" if failed else "")
            )
    return failed > 0


def convert(args: Namespace) -> bool:
    checkpoint.convert(args.source, args.folder)
    print(f"zoo: wrote {args.folder}", file=sys.stderr)
    return False


def _load(task: Any, args: Namespace, **options: Any) -> Any:
    return task.load(args.model, device=args.device, precision=args.precision, **options)


def _free_paths(args: Namespace, inputs: Sequence[Input], suffix: str) -> dict[str, Path]:
    if args.output == "-" or os.path.isfile(args.output):
        raise OptionError(f"{args.output}: is not a folder, and one is needed")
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

    def saved(
        self, paths: dict[str, Path], save: Callable[[Any, Path], object]
    ) -> Iterator[tuple[str, Path | ZooError]]:
        """Save each result in a file of its own, and give that file in its place."""
        for source, result in self:
            if not isinstance(result, ZooError):
                try:
                    with replacing(paths[source]) as partial:
                        save(result, partial)
                    result = paths[source]
                except (OSError, SafetensorError) as error:
                    self.failed, result = True, _reported(ZooError(f"{paths[source]}: {reason(error)}"))
            yield source, result
