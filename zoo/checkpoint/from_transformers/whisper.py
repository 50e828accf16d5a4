"""Whisper as the transformers library saves it: tables from their names to ours."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from ...byte_pairs import BytePairTokenizer
from ...errors import CheckpointError, reason
from ...models.whisper import Whisper, WhisperConfig
from ..files import assign_renamed, look_up, make_config, read_json, without_weights
from .reading import (
    added_tokens,
    check_allowed,
    check_options,
    drop_copies,
    feature_settings,
    optional_json,
    read_weights,
    translate,
)

# Our field: their option, in config.json, generation_config.json or the feature extractor's settings.
OPTIONS = {
    "mels": "num_mel_bins",
    "max_frames": "max_source_positions",
    "encoder_depth": "encoder_layers",
    "decoder_depth": "decoder_layers",
    "dim": "d_model",
    "heads": "encoder_attention_heads",
    "inner_dim": "encoder_ffn_dim",
    "dropout": "dropout",
    "vocabulary_size": "vocab_size",
    "max_tokens": "max_target_positions",
}
GENERATION_OPTIONS = {
    "multilingual": "is_multilingual",
    "suppressed": "suppress_tokens",
    "suppressed_first": "begin_suppress_tokens",
    "alignment_heads": "alignment_heads",
}
FEATURE_OPTIONS = {"sample_rate": "sampling_rate", "window": "n_fft", "window_hop": "hop_length"}
# Their defaults, where ours differ.
DEFAULTS = {
    "encoder_layers": 4,
    "decoder_layers": 4,
    "d_model": 384,
    "encoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
}
ALLOWED = {"activation_function": ("gelu",), "tie_word_embeddings": (True,)}
OTHER_OPTIONS = re.compile(
    r"(begin_)?suppress_tokens|decoder_(attention_heads|ffn_dim)"  # read below
    r"|(pad|bos|eos|decoder_start)_token_id"  # the tokenizer has them, and a config's are often stale
    r"|is_encoder_decoder|num_hidden_layers|forced_decoder_ids|median_filter_width|classifier_proj_size"
    r"|init_std|apply_spec_augment|mask_(time|feature)_\w+|(attention|activation)_dropout|(en|de)coder_layerdrop"
)
ENGLISH_ONLY_SIZE = 51_864

# Our module: theirs, after "model.". # stands for a layer's index.
LAYER_NAMES = {
    "attention_norm": "self_attn_layer_norm",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    "feed_forward_norm": "final_layer_norm",
} | {
    f"{ours}.{our_linear}": f"{theirs}.{linear}_proj"
    for ours, theirs in {"attention": "self_attn", "cross_attention": "encoder_attn"}.items()
    for our_linear, linear in {"query": "q", "key": "k", "value": "v", "output": "out"}.items()
}
STACK_NAMES = {
    "embedding": "embed_tokens",
    "positions": "embed_positions.weight",
    "norm": "layer_norm",
    "convs.#": "convs.#",
} | {f"layers.#.{ours}": f"layers.#.{theirs}" for ours, theirs in LAYER_NAMES.items()}
EMBEDDING, HEAD = "decoder.embed_tokens.weight", "proj_out.weight"


def convert(config: dict[str, Any], folder: Path) -> nn.Module:
    check_options(config, OPTIONS.values(), ALLOWED, OTHER_OPTIONS, where := folder / "config.json")
    config = DEFAULTS | config
    check_allowed(config, {f"decoder_{n}": (config[f"encoder_{n}"],) for n in ("attention_heads", "ffn_dim")}, where)
    tokenizer = read_tokenizer(folder)
    spelled = OPTIONS | GENERATION_OPTIONS | FEATURE_OPTIONS
    ours = make_config(WhisperConfig, _options(config, tokenizer, folder), where, spelled)
    if tokenizer is not None and len(tokenizer.pieces) > ours.vocabulary_size:
        raise CheckpointError(f"{folder}: the tokenizer has more tokens than the model's {ours.vocabulary_size}")
    with without_weights():
        model = Whisper(ours, tokenizer)

    weights_file, stored = read_weights(folder)
    tensors = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    drop_copies(tensors, EMBEDDING, [HEAD])
    assign_renamed(model, tensors, their_name, weights_file)
    return model


def their_name(ours: str) -> str:
    stack, _, name = ours.partition(".")
    return f"{stack}.{look_up(name, STACK_NAMES)}".replace("convs.0", "conv1").replace("convs.1", "conv2")


def _options(config: dict[str, Any], tokenizer: BytePairTokenizer | None, folder: Path) -> dict[str, Any]:
    generation = config | optional_json(folder / "generation_config.json", {})
    generation = {name: value for name, value in generation.items() if value is not None}
    features = feature_settings(folder, {})
    check_allowed(features, {"padding_value": (0,), "padding_side": ("right",), "do_normalize": (False,)}, folder)

    options = translate(config, {"start_id": "decoder_start_token_id", "end_id": "eos_token_id"})
    if tokenizer is not None:
        options = {"start_id": tokenizer.ids["<|startoftranscript|>"], "end_id": tokenizer.ids["<|endoftext|>"]}
    options["multilingual"] = config.get("vocab_size") != ENGLISH_ONLY_SIZE
    options |= translate(config, OPTIONS) | translate(generation, GENERATION_OPTIONS)
    return options | translate(features, FEATURE_OPTIONS)


def read_tokenizer(folder: Path) -> BytePairTokenizer | None:
    """From tokenizer.json, or else vocab.json and the added tokens. None if the model was saved without one."""
    where = next((folder / name for name in ("tokenizer.json", "vocab.json") if (folder / name).exists()), None)
    if where is None:
        return None
    ids, settings = read_json(where), optional_json(folder / "tokenizer_config.json", {})
    try:
        if where.name == "tokenizer.json":
            ids = ids["model"]["vocab"] | {token["content"]: token["id"] for token in ids["added_tokens"]}
        ids |= added_tokens(settings, folder)
        tokens, end = sorted(ids, key=ids.__getitem__), ids["<|endoftext|>"]
        if sorted(ids.values()) != list(range(len(ids))):
            raise ValueError("its ids have gaps or repeats")
        if not {"<|startoftranscript|>", "<|transcribe|>", "<|notimestamps|>"} <= ids.keys():
            raise ValueError("it lacks the tokens of the prompt")
        if added := [token for token in tokens[end:] if not re.fullmatch(r"<\|.*\|>|<.*>|\[.*\]", token)]:
            raise ValueError(f"added words, such as {added[0]!r}, are not implemented")
        return BytePairTokenizer(tuple(tokens[:end]), tuple(tokens[end:]))
    except CheckpointError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{where}: not Whisper's tokenizer: {reason(error)}") from error
