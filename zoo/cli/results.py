"""Running a task over a command's recordings, with errors and progress on standard error."""

import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import batched, chain
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tqdm import tqdm

from ..checkpoint.cache import digest
from ..checkpoint.files import replacing
from ..errors import ZooError, reason
from ..tasks.inputs import Input, expand, is_collection
from . import heeding_ctrl_c
from .inputs import Inputs
from .jobs import Claim, Job
from .journal import Row
from .layout import Layout
from .output import check_free, chosen_format, json_line, one_line
from .progress import progress_bar

Each = Callable[..., Iterator[Any]]
"""A task's `each`, or a method like it."""

CALL = 4096  # recordings for one call of a task, which reads ahead only in a list


def load(task: Any, model: str | None, args: Namespace, **options: Any) -> Any:
    return task.load(model, device=args.device, precision=args.precision, **options)


def reported[Result](outcome: Result) -> Result:
    if isinstance(outcome, ZooError):
        tqdm.write(f"zoo: {outcome}", sys.stderr)
    return outcome


def results(
    each: Each, inputs: Collection[Input] | Inputs, args: Namespace, *, with_texts: bool = False, **options: Any
) -> Iterator[tuple[str, Any]]:
    """Each input's source, and its result or error. `with_texts` gives the task what is said in each, too."""
    with progress_bar(inputs, len(inputs)) as advance:
        for items in batched(inputs, CALL):
            good = [item for item in items if not isinstance(item.audio, ZooError)]
            texts = {"texts": [item.text for item in good]} if with_texts else {}
            found = each([i.audio for i in good], progress=advance, batch_size=args.batch_size, **texts, **options)
            for item in items:
                with heeding_ctrl_c():  # PyAV drops one that comes while it reads
                    outcome = item.audio if isinstance(item.audio, ZooError) else next(found)
                yield item.source, reported(outcome)


class Recordings:
    """A command's job on its recordings. Each method runs it, and says whether any input failed."""

    def __init__(
        self, args: Namespace, task: Callable[[], Each], options: dict[str, Any], inputs: Iterable[Input] | None = None
    ) -> None:
        self.args, self.task, self.options = args, task, options
        self.job = Job[Input](args)
        self.inputs = Inputs(expand(args.inputs) if inputs is None else inputs)
        self.several = len(args.inputs) > 1 or is_collection(args.inputs[0])
        if not self.job.team.agrees("inputs", digest(item.source for item in self.inputs)):
            raise ZooError("torchrun's processes find different inputs; every machine needs the same files")

    def to_lines(self, fields: Callable[[Any], dict[str, Any]], line: Callable[[Any], str]) -> bool:
        """A line of text or JSON for each."""
        as_json = chosen_format(self.args.format, self.args.output, ["jsonl"]) == "jsonl"

        def text(source: str, result: Any) -> str:
            failed = isinstance(result, ZooError)
            if as_json:
                return json_line({"source": source, **({"error": str(result)} if failed else fields(result))})
            prefix = f"{one_line(source)}\t" if self.several else ""
            return "" if failed else "".join(f"{prefix}{part}\n" for part in line(result).split("\n"))

        return self.to_file(text)

    def to_file(self, text: Callable[[str, Any], str]) -> bool:
        """`text` gets each source, and its result or error."""

        def work(items: Iterator[Input]) -> Iterator[Row]:
            for source, result in self._results(items):
                yield Row(source, text(source, result), isinstance(result, ZooError))

        read = chain(self.args.inputs, (item.source for item in self.inputs), [getattr(self.args, "lm", None)])
        check_free(self.args.output, True, read)
        return self.job.to_file(self.inputs, work)

    def to_folder(
        self,
        suffix: str,
        save: Callable[[Any, Path], object],
        text: Callable[[str, Path | ZooError], str] = lambda source, path: "",
    ) -> bool:
        """A file for each result. `text` gets each source, and its file or error."""
        layout = Layout(self.args.output, self.inputs, suffix)

        def saved(result: Any, path: Path, claim: Claim) -> Path | ZooError:
            try:
                claim(path)
                with replacing(path) as partial:
                    save(result, partial)
                return path
            except (OSError, SafetensorError) as error:
                return reported(ZooError(f"{path}: {reason(error)}"))

        def work(claim: Claim, items: Iterator[Input]) -> Iterator[Row]:
            for source, result in self._results(items):
                outcome = result if isinstance(result, ZooError) else saved(result, layout[source], claim)
                yield Row(source, text(source, outcome), isinstance(outcome, ZooError))

        return self.job.to_folder(self.inputs, work, layout.paths)

    def _results(self, items: Iterator[Input]) -> Iterator[tuple[str, Any]]:
        # What is left for this process is listed again, as the progress bar needs a count and a sample.
        return results(self.task(), Inputs(items), self.args, **self.options)
