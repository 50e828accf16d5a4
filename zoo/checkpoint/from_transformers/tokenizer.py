"""A T5's tokenizer, from `spiece.model` or else from `tokenizer.json`, which is all that transformers 5 saves."""

import base64
import re
import struct
from pathlib import Path
from typing import Any

from ...errors import CheckpointError, reason
from ...tokenizer import Tokenizer
from ..files import make_tokenizer, read_bytes, read_json
from .reading import added_tokens, check_allowed, optional_json

ALLOWED = {
    "tokenizer_class": (
        *(f"{family}Tokenizer{speed}" for family in ("T5", "MT5") for speed in ("", "Fast")),
        "PreTrainedTokenizerFast",
        "TokenizersBackend",
    ),
    "do_lower_case": (False,),
}
SPECIAL_TOKENS = ("<pad>", "</s>", "<unk>")
NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6  # SentencePiece's types of piece


def read_tokenizer(folder: Path, tokenizer_class: Any, vocabulary_size: int) -> Tokenizer | None:
    """None if the model was saved without one."""
    check_allowed({"tokenizer_class": tokenizer_class}, ALLOWED, folder / "config.json")
    settings = optional_json(folder / "tokenizer_config.json", ALLOWED)
    original, converted = folder / "spiece.model", folder / "tokenizer.json"
    if not original.exists() and not converted.exists():
        return None
    where = original if original.exists() else converted
    pipeline = read_json(converted) if converted.exists() else {}
    try:
        plain = make_tokenizer(read_bytes(original) if original.exists() else _sentencepiece(pipeline), {}, where)
        entries = [*pipeline.get("added_tokens", []), *settings.get("added_tokens_decoder", {}).values()]
        whole_words = sorted({entry["content"] for entry in entries if entry.get("single_word")})
        listed = {entry["content"]: entry["id"] for entry in entries if "id" in entry} | added_tokens(settings, folder)
        unlisted_sentinels = 0 if pipeline or "<extra_id_0>" in listed else settings.get("extra_ids", 100)
        added = {
            text: token
            for text, token in (_implied(plain, unlisted_sentinels) | listed).items()
            if token < vocabulary_size or "<extra_id_" not in text  # some models have no rows for their sentinels
        }
    except CheckpointError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{where}: not a T5's tokenizer: {reason(error)}") from error
    return make_tokenizer(plain.model, {"added": added, "whole_words": whole_words}, where, vocabulary_size)


def _implied(plain: Tokenizer, sentinels: int) -> dict[str, int]:
    """The tokens that older releases list nowhere. Sentinels count down, after the pieces; mT5's are pieces."""
    size, find = len(plain), plain.processor.PieceToId
    if plain.piece(find("▁<extra_id_0>")) == "▁<extra_id_0>":
        sentinels = 0
    special = {text: find(text) for text in SPECIAL_TOKENS if plain.piece(find(text)) == text}
    return special | {f"<extra_id_{number}>": size + sentinels - 1 - number for number in range(min(sentinels, 10_000))}


def _sentencepiece(pipeline: dict[str, Any]) -> bytes:
    """The SentencePiece model that splits text as this tokenizer.json does."""
    model = pipeline["model"]
    if not isinstance(model["vocab"], list):
        raise ValueError(f"its model is {model.get('type')}, not Unigram")
    splitters = _steps(pipeline["pre_tokenizer"], "pretokenizers", ("WhitespaceSplit", "Metaspace"))
    normalizers = _steps(pipeline["normalizer"], "normalizers", ("Precompiled", "Strip", "Replace"))
    if "Metaspace" not in splitters or splitters["Metaspace"].get("prepend_scheme") == "never":
        raise ValueError("it does not start each word with ▁")
    if normalizers.get("Replace", {}).get("pattern") not in (None, {"Regex": " {2,}"}):
        raise ValueError("it replaces more than runs of spaces")

    def piece(index: int, text: str, score: float) -> bytes:
        kind = UNKNOWN if index == model["unk_id"] else CONTROL if text in SPECIAL_TOKENS else NORMAL
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text):
            kind = BYTE
        return _field(1, _field(1, text.encode()) + _field(2, float(score)) + _field(3, kind))

    pieces = b"".join(piece(index, *entry) for index, entry in enumerate(model["vocab"]))
    character_map = base64.b64decode(normalizers.get("Precompiled", {}).get("precompiled_charsmap") or "")
    byte_fallback = _field(35, int(bool(model.get("byte_fallback"))))
    return pieces + _field(2, byte_fallback) + _field(3, _field(2, character_map))


def _steps(stage: dict[str, Any] | None, key: str, known: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    steps = {step["type"]: step for step in (stage.get(key, [stage]) if stage else [])}
    if unknown := [name for name in steps if name not in known]:
        raise ValueError(f"the step {unknown[0]} is not implemented")
    return steps


def _field(number: int, value: bytes | float) -> bytes:
    """One field of sentencepiece_model.proto, whose Python module works only beside the newest protobuf."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 5) + struct.pack("<f", value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
