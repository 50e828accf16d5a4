"""Running a task over a command's inputs, with errors and progress on standard error."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tqdm import tqdm

from ..errors import OptionError, ZooError, reason
from ..tasks.inputs import Input, expand, is_collection
from ..tasks.task import Result
from .output import check_free, chosen_format, json_line, one_line, paths_in, replacing, writer
from .progress import progress_bar


def load(task: Any, model: str | None, args: Namespace, **options: Any) -> Any:
    return task.load(model, device=args.device, precision=args.precision, **options)


def reported(outcome: Result) -> Result:
    if isinstance(outcome, ZooError):
        tqdm.write(f"zoo: {outcome}", sys.stderr)
    return outcome


def each_recording(
    args: Namespace,
    task: Callable[[], Any],
    options: dict[str, Any],
    fields: Callable[[Any], dict[str, Any]],
    line: Callable[[Any], str],
    inputs: Sequence[Input] | None = None,
) -> bool:
    """Write a line of text or JSON for each recording, and say whether any failed."""
    several = len(args.inputs) > 1 or is_collection(args.inputs[0])
    inputs = list(expand(args.inputs)) if inputs is None else inputs
    check_output(args, inputs)
    as_json = chosen_format(args.format, args.output, ["jsonl"]) == "jsonl"
    results = Results(task(), inputs, args, **options)
    with writer(args.output) as write:
        for source, result in results:
            if as_json:
                row = {"error": str(result)} if isinstance(result, ZooError) else fields(result)
                write(json_line({"source": source, **row}))
            elif not isinstance(result, ZooError):
                prefix = f"{one_line(source)}\t" if several else ""
                write("".join(f"{prefix}{text}\n" for text in line(result).split("\n")))
    return results.failed


def check_output(args: Namespace, inputs: Sequence[Input]) -> None:
    read = [*args.inputs, *(item.source for item in inputs), getattr(args, "lm", None)]
    check_free(args.output, args.overwrite, read)


def free_paths(args: Namespace, inputs: Sequence[Input], suffix: str) -> dict[str, Path]:
    """In the folder that -o names, a file for each input."""
    if args.output == "-" or os.path.isfile(args.output):
        raise OptionError(f"{args.output}: is not a folder, and one is needed")
    paths = paths_in(args.output, [item.source for item in inputs if not isinstance(item.audio, ZooError)], suffix)
    for path in paths.values():
        check_free(path, args.overwrite)
    return paths


class Results:
    """Each input's source and its result or error."""

    def __init__(self, task: Any, inputs: Sequence[Input], args: Namespace, **options: Any) -> None:
        self.task, self.inputs, self.failed = task, inputs, False
        self.options = {"batch_size": args.batch_size, **options}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        recordings = [item.audio for item in self.inputs if not isinstance(item.audio, ZooError)]
        with progress_bar(recordings) as advance:
            results = self.task.each(recordings, progress=advance, **self.options)
            for item in self.inputs:
                result = item.audio if isinstance(item.audio, ZooError) else next(results)
                self.failed |= isinstance(result, ZooError)
                yield item.source, reported(result)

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
                    self.failed, result = True, reported(ZooError(f"{paths[source]}: {reason(error)}"))
            yield source, result
