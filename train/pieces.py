"""A new SentencePiece tokenizer, with NeMo's special ids: unknown, start, end and padding."""

import base64
import io
from collections.abc import Callable, Iterable
from typing import Any

import sentencepiece

import zoo


def learnt(texts: Iterable[str], size: int, **options: Any) -> bytes:
    """Of up to so many pieces. Every character of the texts has one."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=size, hard_vocab_limit=False,
        character_coverage=1.0, normalization_rule_name="identity", pad_id=3, max_sentence_length=8000,
        num_threads=1, minloglevel=2, **options,
    )  # fmt: skip
    return model.getvalue()


def noted(notes: dict[str, str], learn: Callable[[], bytes]) -> zoo.Tokenizer:
    """Learn it once for a run, as another version of the library might find other pieces."""
    notes["tokenizer"] = notes.get("tokenizer") or base64.b64encode(learn()).decode()
    return zoo.Tokenizer(base64.b64decode(notes["tokenizer"]))
