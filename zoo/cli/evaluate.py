"""`zoo evaluate`. Each task gives its scores and their summary."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any

from tqdm import tqdm

from ..audio import Segment
from ..errors import ManifestError, OptionError, ZooError
from ..tasks import evaluation
from ..tasks.inputs import Input
from ..tasks.langid import LangID
from ..tasks.meaning_evaluation import References
from ..tasks.nlu import NLU, Annotation
from ..tasks.slu import Semantics
from ..text import annotations
from ..text.language_metrics import language_scores
from ..text.manifest import Row
from ..text.meaning_metrics import Meaning
from ..text.metrics import error_rates
from ..text.normalize import NORMALIZERS
from . import translations
from .output import check_free, chosen_format, json_line, writer
from .results import load, reported, results
from .routes import asr_options, language_options, load_asr, one_model
from .text_commands import load_understanding, nlu_options


def evaluate(args: Namespace) -> bool:
    tasks = {"asr": _transcripts, "langid": _languages, "nlu": _meanings, "slu": _meanings}
    scores, summary = tasks.get(args.task, translations.scored)(args)
    with writer(args.output) as write:
        write(json_line(scores) if chosen_format(args.format, args.output, ["jsonl"]) == "jsonl" else summary)
    return bool(scores["failed"])


def _answers(
    task: Any, rows: Iterable[Row], args: Namespace, answer: Callable[[Any], Any], **options: Any
) -> list[Any]:
    """For each row's recording, the part of the task's result that is scored, or the error."""
    found = results(task.each, [Input(str(row.audio), row.audio) for row in rows], args, **options)
    return [result if isinstance(result, ZooError) else answer(result) for _, result in found]


def _transcripts(args: Namespace) -> tuple[dict[str, Any], str]:
    rows = evaluation.references(args.manifest)
    read = [args.manifest, args.predictions, args.lm, *(str(row.audio) for row in rows)]
    check_free(args.output, args.overwrite, read)
    if args.predictions is not None:
        outcomes: list[str | ZooError] = [
            reported(text) for text in evaluation.stored_predictions(rows, args.predictions)
        ]
    else:
        outcomes = _answers(load_asr(args.model, args), rows, args, lambda result: result.text, **asr_options(args))

    # Leaving a failed recording out would flatter the score, so it counts as an empty transcript.
    failed = sum(isinstance(outcome, ZooError) for outcome in outcomes)
    pairs = [(row.text or "", text if isinstance(text, str) else "") for row, text in zip(rows, outcomes, strict=True)]
    scores = error_rates(pairs, NORMALIZERS[args.normalize or "whisper"])
    return {**asdict(scores), "failed": failed}, (
        f"WER {scores.wer:.2%}  CER {scores.cer:.2%}\n"
        f"{scores.utterances} utterances, {scores.words} words: {scores.substitutions} substituted, "
        f"{scores.deletions} deleted, {scores.insertions} inserted\n"
        + (f"{failed} failed, scored as empty\n" if failed else "")
    )


def _languages(args: Namespace) -> tuple[dict[str, Any], str]:
    rows, codes = zip(*evaluation.language_references(args.manifest), strict=True)
    check_free(args.output, args.overwrite, [args.manifest, args.predictions, *(str(row.audio) for row in rows)])
    if args.predictions is not None:
        outcomes: list[Any] = [reported(code) for code in evaluation.stored_languages(rows, args.predictions)]
    else:
        task = load(LangID, one_model(args.model), args)
        outcomes = _answers(task, rows, args, lambda result: result.language, languages=args.languages)

    failed = sum(isinstance(outcome, ZooError) for outcome in outcomes)
    scores = language_scores(
        [(a, b if isinstance(b, str) and b else None) for a, b in zip(codes, outcomes, strict=True)]
    )
    lines = [
        f"Accuracy {scores['accuracy']:.2%}  mean over languages {scores['macro_accuracy']:.2%}",
        f"{len(rows)} clips in {len(scores['languages'])} languages",
        *(
            f"{c['clips']} {c['reference']} taken for {c['predicted'] or 'no language'}"
            for c in scores["confusions"][:5]
        ),
        *([f"{failed} failed, scored as wrong"] if failed else []),
    ]
    return {**scores, "failed": failed}, "\n".join(lines) + "\n"


def _meanings(args: Namespace) -> tuple[dict[str, Any], str]:
    references = References.read(args.manifest, args.split)
    check_free(args.output, args.overwrite, [args.manifest, args.predictions])
    outcomes: list[tuple[annotations.Example, Any]]
    if args.predictions is not None:
        outcomes = [(example, reported(outcome)) for example, outcome in references.paired(args.predictions)]
    else:
        outcomes = (_annotated if args.task == "nlu" else _understood)(references, args)
    scores = references.scores(outcomes)
    return scores, _summary(scores)


def _annotated(references: References, args: Namespace) -> list[tuple[annotations.Example, Meaning | ZooError]]:
    examples, texts = zip(*references.texts(), strict=True)
    found = load(NLU, one_model(args.model), args).each(texts, batch_size=args.batch_size, **nlu_options(args))
    shown = tqdm(found, total=len(texts), unit=" texts", disable=None, delay=1, leave=False)
    return [
        (e, reported(ZooError(f"{e.record.where}: {result}")) if isinstance(result, ZooError) else _meaning(result))
        for e, result in zip(examples, shown, strict=True)
    ]


def _understood(references: References, args: Namespace) -> list[tuple[annotations.Example, Meaning | ZooError]]:
    if args.audio is not None and not os.path.isdir(args.audio):
        raise OptionError(f"{args.audio}: is not a folder")
    examples, rows = zip(*references.recordings(args.audio), strict=True)
    files = [str(row.audio.path if isinstance(row.audio, Segment) else row.audio) for row in rows]
    if not any(map(os.path.exists, files)):
        raise ManifestError(f"{args.manifest}: none of its recordings, such as {files[0]}, is there; see --audio")
    check_free(args.output, args.overwrite, files)
    task = load_understanding(one_model(args.model), args)
    outcomes = _answers(task, rows, args, _meaning, **nlu_options(args), **language_options(args))
    return list(zip(examples, outcomes, strict=True))


def _meaning(result: Annotation | Semantics) -> Meaning:
    slots = [(slot.type, slot.value) for slot in result.slots]
    if isinstance(result, Semantics):
        return replace(annotations.meaning(result.intent, slots), scenario=result.scenario, action=result.action)
    # A transcript's tags line up with its own words, not with the reference's.
    return annotations.meaning(result.intent, slots, None if result.words else result.tags, result.text)


def _summary(scores: dict[str, Any]) -> str:
    headline = {"intent_accuracy": "Intent accuracy", "slot_f1": "slot F1", "exact_match": "exact match"}
    lines = ["  ".join(f"{label} {scores[name]:.2%}" for name, label in headline.items() if name in scores)]
    lines[0] += f"  (slots matched by {scores['slots_matched_by']})" if "slot_f1" in scores else ""
    lines.append(f"{'SLURP':<14}{'precision':>10}{'recall':>10}{'F1':>10}")
    for name, row in scores.items():
        if isinstance(row, dict):
            label = "SLU-F1" if name == "slu_f1" else name.replace("_", " ")
            lines.append(f"{label:<14}{row['precision']:>10.2%}{row['recall']:>10.2%}{row['f1']:>10.2%}")
    lines.append(f"{scores['scored']} scored" + (f", from the {scores['split']} partition" if scores["split"] else ""))
    notes = {
        "failed": "failed, scored as wrong",
        "not_predicted": "with no prediction, not scored",
        "unlabelled": "with no reference intent, not scored",
    }
    lines += [f"{scores[name]} {note}" for name, note in notes.items() if scores[name]]
    return "\n".join(lines) + "\n"
