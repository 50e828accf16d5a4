"""BLEU and chrF, by sacrebleu."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..errors import OptionError
from .language_metrics import folded

UNSPACED = {"zh": "zh", "ja": "char", "th": "char", "km": "char", "lo": "char", "my": "char"}  # BLEU's tokenizers


def sacrebleu() -> Any:
    try:
        import sacrebleu
    except ImportError as error:
        raise OptionError("BLEU and chrF need sacrebleu; install it, or speech-zoo's extra `train`") from error
    return sacrebleu


def translation_scores(rows: Iterable[tuple[str, str, str]]) -> dict[str, Any]:
    """Of (target language, reference, hypothesis): from 0 to 100, for each language and as their means."""
    by_language = defaultdict(list)
    for language, *texts in rows:
        by_language[language].append(texts)
    languages = {}
    for language, pairs in sorted(by_language.items()):
        references, hypotheses = map(list, zip(*pairs, strict=True))
        bleu = sacrebleu().BLEU(tokenize=UNSPACED.get(folded(language).partition("-")[0], "13a"))
        languages[language] = {
            "bleu": bleu.corpus_score(hypotheses, [references]).score,
            "chrf": sacrebleu().CHRF().corpus_score(hypotheses, [references]).score,
            "sentences": len(pairs),
            "bleu_signature": str(bleu.get_signature()),
        }
    means = {name: sum(one[name] for one in languages.values()) / len(languages) for name in ("bleu", "chrf")}
    return {**means, "languages": languages}
