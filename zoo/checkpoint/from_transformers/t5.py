"""T5, Flan-T5 and mT5 as the transformers library saves them: tables from their names to ours."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from ...models.t5 import T5, T5Config
from ...tagging import Tagging
from ..files import TAGGING, assign_renamed, look_up, make_config, without_weights
from .reading import check_options, drop_copies, optional_json, read_weights, translate
from .tokenizer import read_tokenizer

# Our field: their option.
OPTIONS = {
    "vocabulary_size": "vocab_size",
    "start_id": "decoder_start_token_id",
    "end_id": "eos_token_id",
    "encoder_depth": "num_layers",
    "decoder_depth": "num_decoder_layers",
    "dim": "d_model",
    "heads": "num_heads",
    "head_dim": "d_kv",
    "inner_dim": "d_ff",
    "gated": "is_gated_act",
    "position_buckets": "relative_attention_num_buckets",
    "max_distance": "relative_attention_max_distance",
    "norm_eps": "layer_norm_epsilon",
    "scale_output": "scale_decoder_outputs",
    "dropout": "dropout_rate",
}
# Where a config leaves an option out, T5's default and ours agree. mT5 has these instead.
MT5_DEFAULTS: dict[str, Any] = {
    "vocab_size": 250_112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
}
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
ALLOWED = {
    "feed_forward_proj": tuple(gate + name for name in ACTIVATIONS for gate in ("", "gated-")),
    "dense_act_fn": tuple(ACTIVATIONS),
}
OTHER_OPTIONS = re.compile(
    r"tie_word_embeddings|tokenizer_class"  # read below
    r"|is_encoder_decoder|(pad|bos)_token_id|n_positions|output_past|classifier_dropout"
    r"|early_stopping|min_length|max_new_tokens|no_repeat_ngram_size|do_sample"  # each call has its own
    r"|prefix|forced_eos_token_id"
)

# Our module: theirs. # stands for a layer's index.
LAYER_NAMES = {
    "encoder.layers.#.attention": "encoder.block.#.layer.0.SelfAttention",
    "encoder.layers.#.feed_forward": "encoder.block.#.layer.1.DenseReluDense",
    "decoder.layers.#.attention": "decoder.block.#.layer.0.SelfAttention",
    "decoder.layers.#.cross_attention": "decoder.block.#.layer.1.EncDecAttention",
    "decoder.layers.#.feed_forward": "decoder.block.#.layer.2.DenseReluDense",
}
LINEAR_NAMES = {"query": "q", "key": "k", "value": "v", "output": "o", "up": "wi", "gate": "wi_1", "down": "wo"}
OTHER_NAMES = {
    "embedding": "shared",
    "encoder.position": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "encoder.norm": "encoder.final_layer_norm",
    "decoder.position": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "decoder.norm": "decoder.final_layer_norm",
    "output": "lm_head",
}
SHARED, HEAD = "shared.weight", "lm_head.weight"
COPIES_OF_SHARED = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", HEAD)
NEVER_READ = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"  # in the original T5's files


def convert(config: dict[str, Any], folder: Path) -> nn.Module:
    check_options(config, OPTIONS.values(), ALLOWED, OTHER_OPTIONS, where := folder / "config.json")
    weights_file, tensors = read_weights(folder)
    tensors.pop(NEVER_READ, None)
    # A config cannot be trusted on tying: transformers 5 writes true for every T5.
    untied = config.get("tie_word_embeddings") is False
    drop_copies(tensors, SHARED, COPIES_OF_SHARED[:2] if untied else COPIES_OF_SHARED)
    ours = make_config(T5Config, _options(config, tied=HEAD not in tensors and not untied), where, OPTIONS)

    with without_weights():
        model = T5(ours, read_tokenizer(folder, config.get("tokenizer_class"), ours.vocabulary_size))
    model.tagging = make_config(Tagging, optional_json(folder / TAGGING, {}), folder / TAGGING)
    table = name_table(ours)
    assign_renamed(model, tensors, lambda name: look_up(name, table), weights_file)
    return model


def name_table(config: T5Config) -> dict[str, str]:
    table, linears = dict(OTHER_NAMES), LINEAR_NAMES | ({"up": "wi_0"} if config.gated else {})
    for ours, theirs in LAYER_NAMES.items():
        table[f"{ours}_norm"] = f"{theirs.rpartition('.')[0]}.layer_norm"
        table |= {f"{ours}.{our_linear}": f"{theirs}.{linear}" for our_linear, linear in linears.items()}
    return table


def _options(config: dict[str, Any], *, tied: bool) -> dict[str, Any]:
    mt5 = config["model_type"] == "mt5"
    config = (MT5_DEFAULTS if mt5 else {}) | {name: value for name, value in config.items() if value is not None}
    feed_forward = config.get("feed_forward_proj", "relu")
    activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
    gated = feed_forward.startswith("gated-")
    # Where the config does not say: the original T5 scales its output, even into a head that was untied later, and
    # version 1.1 only into a tied one. From release 5 on, transformers scales that of no mT5.
    scaled = config.get("tie_word_embeddings", True) and (tied or not gated)
    never_scaled = mt5 and not str(config.get("transformers_version", "4.")).startswith(("3.", "4."))
    implied = {
        "decoder_depth": config.get("num_layers", T5Config.decoder_depth),
        "activation": ACTIVATIONS[config.get("dense_act_fn", activation)],
        "gated": gated,
        "tied": tied,
        "scale_output": bool(scaled) and not never_scaled,
    }
    return implied | translate(config, OPTIONS)
