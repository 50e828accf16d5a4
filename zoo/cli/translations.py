"""`zoo translate`, and `zoo evaluate translation` and `labels`."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from ..errors import OptionError, ZooError
from ..tasks.inputs import Input
from ..tasks.translation import LABEL, SpeechTranslator, TextTranslator, Translation
from ..tasks.translation_evaluation import Reference, references, stored_outputs
from ..text.translation_metrics import sacrebleu, translation_scores
from .output import check_free, one_line
from .results import Recordings, load, reported, results
from .routes import one_model
from .text_commands import each_text


def translate(args: Namespace) -> bool:
    def line(result: Translation) -> str:
        return one_line(result.text)

    options = {"language": args.language, "to": args.to, "beam": args.beam}
    if args.text:
        return each_text(TextTranslator, args, options, asdict, line)
    return Recordings(args, lambda: load(SpeechTranslator, args.model, args).each, options).to_lines(asdict, line)


def scored(args: Namespace) -> tuple[dict[str, Any], str]:
    labels = args.task == "labels"
    if not labels:
        sacrebleu()  # fail before the work
    rows = references(args.manifest, args.split, args.language, LABEL if labels else args.to, args.audio, args.text)
    check_free(args.output, args.overwrite, [args.manifest, args.predictions, *(row.source for row in rows)])
    outcomes = (
        _outputs(rows, args) if args.predictions is None else map(reported, stored_outputs(rows, args.predictions))
    )

    # Leaving a failed row out would flatter the score.
    texts = [None if isinstance(outcome, ZooError) else outcome for outcome in outcomes]
    pairs, failed = [(row.to, row.wanted, text or "") for row, text in zip(rows, texts, strict=True)], texts.count(None)
    if labels:
        scores: dict[str, Any] = {"accuracy": sum(wanted == text for _, wanted, text in pairs) / len(pairs)}
        lines = [f"Accuracy {scores['accuracy']:.2%}", f"{len(pairs)} scored"]
    else:
        scores = translation_scores(pairs)
        lines = [f"BLEU {scores['bleu']:.1f}  chrF {scores['chrf']:.1f}"] + [
            f"into {code}: BLEU {one['bleu']:.1f}  chrF {one['chrf']:.1f}  {one['sentences']} sentences"
            for code, one in scores["languages"].items()
        ]
    lines += [f"{failed} failed, scored as empty"] * bool(failed)
    return {**scores, "failed": failed}, "\n".join(lines) + "\n"


def _outputs(rows: list[Reference], args: Namespace) -> list[str | ZooError]:
    if (name := one_model(args.model)) is None:
        raise OptionError("give a Mu2SLAM as --model, or --predictions")
    texts = load(TextTranslator, name, args)
    speech, groups, found = SpeechTranslator(texts.model), defaultdict(list), dict[int, Any]()
    for number, row in enumerate(rows):
        groups[row.recording is not None, row.language, row.to].append(number)
    for (spoken, language, to), numbers in groups.items():
        own, options = [rows[number] for number in numbers], {"language": language, "to": to, "beam": args.beam}
        if spoken:
            inputs = [Input(row.source, row.recording.audio) for row in own if row.recording]
            outputs = [result for _, result in results(speech.each, inputs, args, **options)]
        else:
            outputs = list(map(reported, texts.each([r.source for r in own], batch_size=args.batch_size, **options)))
        found.update(zip(numbers, outputs, strict=True))
    return [getattr(found[number], "text", found[number]) for number in range(len(rows))]
