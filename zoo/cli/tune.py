"""`zoo tune`. The model runs once, and its logits are decoded many times."""

from argparse import Namespace

from tqdm import tqdm

from .. import checkpoint
from ..decoding import ctc
from ..decoding.beam import BeamSearch
from ..errors import ZooError
from ..tasks import evaluation, tuning
from ..tasks.asr import ASR, search_options
from ..tasks.inputs import Input
from ..text.metrics import error_rates
from ..text.normalize import NORMALIZERS
from .output import check_free, chosen_format, json_line, writer
from .results import load, results
from .routes import asr_options


def tune(args: Namespace) -> bool:
    rows = evaluation.references(args.manifest)
    check_free(args.output, args.overwrite, [args.manifest, args.lm, *(str(row.audio) for row in rows)])
    asr, options = load(ASR, args.model or checkpoint.DEFAULT_MODEL, args), search_options(asr_options(args))
    decoding = asr.vocabulary, asr.frame_seconds
    BeamSearch(*decoding, **options)  # a wrong option should fail before the model runs

    found = results(asr.each_logits, [Input(str(row.audio), row.audio) for row in rows], args)
    pairs = [(row.text or "", x) for row, (_, x) in zip(rows, found, strict=True) if not isinstance(x, ZooError)]
    if not pairs:
        raise ZooError(f"{args.manifest}: none of its recordings can be read")
    normalize = NORMALIZERS[args.normalize or "whisper"]
    greedy = error_rates(((text, ctc.greedy(logits, *decoding).text) for text, logits in pairs), normalize)

    def error_rate(lm_weight: float, word_bonus: float) -> float:
        search = BeamSearch(*decoding, lm_weight=lm_weight, word_bonus=word_bonus, **options)
        bar.update()
        return error_rates(((text, search(logits).text) for text, logits in pairs), normalize).wer

    with tqdm(total=tuning.TRIALS, unit=" trials", disable=None, delay=1, leave=False) as bar:
        lm_weight, word_bonus, wer = tuning.tune(error_rate)
    row = {"lm_weight": lm_weight, "word_bonus": word_bonus, "wer": wer, "greedy_wer": greedy.wer}
    summary = (
        f"--lm-weight {lm_weight:g} --word-bonus {word_bonus:g}\n"
        f"WER {wer:.2%}, and {greedy.wer:.2%} greedy, on {greedy.utterances} utterances, {greedy.words} words\n"
    )
    with writer(args.output) as write:
        write(json_line(row) if chosen_format(args.format, args.output, ["jsonl"]) == "jsonl" else summary)
    return len(pairs) < len(rows)
