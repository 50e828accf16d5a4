"""HuBERT and wav2vec 2.0 as the transformers library saves them: tables from their names to ours."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CheckpointError
from ...models.heads import CTC, CTCConfig
from ...models.hubert import Hubert, HubertConfig
from ...vocabulary import Vocabulary
from ..files import assign_renamed, look_up, make_config, read_json, some, without_weights
from .reading import added_tokens, check_options, feature_settings, optional_json, read_weights, translate

# Our field: their option. Where a config leaves one out, their default and ours agree.
OPTIONS = {
    "conv_channels": "conv_dim",
    "conv_kernels": "conv_kernel",
    "conv_strides": "conv_stride",
    "conv_bias": "conv_bias",
    "conv_norm": "feat_extract_norm",
    "projection_norm": "feat_proj_layer_norm",
    "position_kernel": "num_conv_pos_embeddings",
    "position_groups": "num_conv_pos_embedding_groups",
    "depth": "num_hidden_layers",
    "dim": "hidden_size",
    "heads": "num_attention_heads",
    "inner_dim": "intermediate_size",
    "pre_norm": "do_stable_layer_norm",
    "norm_eps": "layer_norm_eps",
    "dropout": "hidden_dropout",
    "projection_dropout": "feat_proj_dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "layer_drop": "layerdrop",
    "time_mask_share": "mask_time_prob",
    "time_mask_span": "mask_time_length",
    "time_mask_at_least": "mask_time_min_masks",
    "channel_mask_share": "mask_feature_prob",
    "channel_mask_span": "mask_feature_length",
    "channel_mask_at_least": "mask_feature_min_masks",
}
PREPROCESSOR_OPTIONS = {"normalize": "do_normalize", "sample_rate": "sampling_rate"}
SPECIAL_TOKENS = {
    "pad_token": "<pad>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "word_delimiter_token": "|",
}
HEAD_OPTIONS = {"interface_layers": "num_interface_layers", "dropout": "final_dropout"}

# Options that we implement for these values only.
ALLOWED = {
    "hidden_act": ("gelu",),
    "feat_extract_activation": ("gelu",),
    "feature_size": (1,),
    "tokenizer_class": ("Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"),
    "replace_word_delimiter_char": (" ",),
}
OTHER_OPTIONS = re.compile(
    r"apply_spec_augment|add_interface|vocab_size|(pad|ctc)_token_id"  # read below
    r"|tie_word_embeddings|(bos|eos)_token_id|num_feat_extract_layers|sampling_rate|attention_probs_dropout_prob"
    # Losses, and heads or adapters whose tensors would be refused.
    r"|ctc_loss_reduction|ctc_zero_infinity|(proj_)?codevector_dim|num_codevector.*|num_negatives"
    r"|contrastive_logits_temperature|diversity_loss_weight|feat_quantizer_dropout|classifier_proj_size"
    r"|use_weighted_layer_sum|tdnn_.*|xvector_output_dim|output_hidden_size"
    r"|adapter_(kernel_size|stride)|num_adapter_layers"
    # Left over from fairseq. transformers does not read them either.
    r"|feat_extract_dropout|hidden_dropout_prob|freeze_feat_extract_train|mask_channel_.*|no_mask_.*_overlap"
    r"|mask_(time|feature)_(min_space|other|selection)"
)

# Our module or tensor: theirs. # stands for a layer's index.
ENCODER_NAMES = {
    "extractor.blocks.#.conv": "feature_extractor.conv_layers.#.conv",
    "extractor.blocks.#.group_norm": "feature_extractor.conv_layers.#.layer_norm",
    "extractor.blocks.#.layer_norm": "feature_extractor.conv_layers.#.layer_norm",
    "projection.norm": "feature_projection.layer_norm",
    "projection.linear": "feature_projection.projection",
    "masking.embedding": "masked_spec_embed",
    "position.conv.gain": "encoder.pos_conv_embed.conv.weight_g",
    "position.conv.weight": "encoder.pos_conv_embed.conv.weight_v",
    "position.conv.bias": "encoder.pos_conv_embed.conv.bias",
    "layers.#.attention.query": "encoder.layers.#.attention.q_proj",
    "layers.#.attention.key": "encoder.layers.#.attention.k_proj",
    "layers.#.attention.value": "encoder.layers.#.attention.v_proj",
    "layers.#.attention.output": "encoder.layers.#.attention.out_proj",
    "layers.#.attention_norm": "encoder.layers.#.layer_norm",
    "layers.#.feed_forward.up": "encoder.layers.#.feed_forward.intermediate_dense",
    "layers.#.feed_forward.down": "encoder.layers.#.feed_forward.output_dense",
    "layers.#.feed_forward_norm": "encoder.layers.#.final_layer_norm",
    "norm": "encoder.layer_norm",
}
HEAD_NAMES = {"interface.#": "interface.#.linear", "output": "lm_head"}
NEWER_SPELLINGS = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}
PRETRAINING_TENSORS = ("quantizer.", "project_q.", "project_hid.")


def convert(config: dict[str, Any], folder: Path) -> nn.Module:
    """The encoder, under a CTC head if the checkpoint has one."""
    check_options(config, {*OPTIONS.values(), *HEAD_OPTIONS.values()}, ALLOWED, OTHER_OPTIONS, folder / "config.json")
    encoder_config = _encoder_config(config, folder)
    weights_file, tensors = read_weights(folder)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(PRETRAINING_TENSORS)}

    with without_weights():
        encoder = Hubert(encoder_config)
        model: nn.Module = encoder
        if "lm_head.weight" in tensors or "ForCTC" in str(config.get("architectures")):
            options = translate(config, HEAD_OPTIONS)
            if not config.get("add_interface"):
                options["interface_layers"] = 0
            head = make_config(CTCConfig, options, folder / "config.json", HEAD_OPTIONS)
            model = CTC(encoder, _vocabulary(config, folder), head)

    prefix = f"{config['model_type']}." if any(name.startswith(f"{config['model_type']}.") for name in tensors) else ""
    tensors.setdefault(f"{prefix}masked_spec_embed", torch.zeros(encoder_config.dim))  # only training reads it
    assign_renamed(model, tensors, lambda ours: their_name(ours, prefix, tensors), weights_file)
    return model


def their_name(ours: str, prefix: str, tensors: dict[str, Tensor]) -> str:
    """What one of our tensors is called in a checkpoint that puts `prefix` before its encoder's."""
    table = {name: prefix + theirs for name, theirs in ENCODER_NAMES.items()} | HEAD_NAMES
    theirs = look_up(ours.removeprefix("encoder."), table)
    for older, newer in NEWER_SPELLINGS.items():
        if theirs.replace(older, newer) in tensors:
            return theirs.replace(older, newer)
    return theirs


def _encoder_config(config: dict[str, Any], folder: Path) -> HubertConfig:
    preprocessor = feature_settings(folder, ALLOWED)
    if not preprocessor:
        logging.getLogger(__name__).warning(
            "%s has no preprocessor_config.json: assuming normalised 16 kHz input, as transformers does", folder
        )
    options = translate(config, OPTIONS) | translate(preprocessor, PREPROCESSOR_OPTIONS)
    if not config.get("apply_spec_augment", True):
        options |= {"time_mask_share": 0.0, "channel_mask_share": 0.0}
    return make_config(HubertConfig, options, folder / "config.json", OPTIONS | PREPROCESSOR_OPTIONS)


def _vocabulary(config: dict[str, Any], folder: Path) -> Vocabulary:
    where = folder / "vocab.json"
    settings = optional_json(folder / "special_tokens_map.json", ALLOWED)
    settings |= optional_json(folder / "tokenizer_config.json", ALLOWED)
    pad, bos, eos, unk, delimiter = (
        str(token.get("content") if isinstance(token, dict) else token)
        for token in (settings.get(option) or default for option, default in SPECIAL_TOKENS.items())
    )
    # The tokenizer appends these to any vocabulary that lacks them, often after the head was sized.
    tokens = _head_tokens(
        _read_tokens(where, settings), config.get("vocab_size", 32), {bos, eos, unk, delimiter}, where
    )

    # transformers trains with pad_token_id as the blank, but decodes with the tokenizer's pad token. Both stay silent.
    option = "pad_token_id" if config.get("ctc_token_id") is None else "ctc_token_id"
    blank, silent = config.get(option, 0), [index for index, token in enumerate(tokens) if token in (pad, bos, eos)]
    if blank not in (silent if option == "pad_token_id" else range(len(tokens))):
        raise CheckpointError(f"{where}: the config's blank, {option} = {blank!r}, is not a token such as {pad!r}")
    values = {
        "tokens": [token.lower() for token in tokens] if settings.get("do_lower_case") else tokens,
        "blank": blank,
        "delimiter": delimiter,
        "unspoken": [index for index in silent if index != blank],
    }
    return make_config(Vocabulary, values, where, {"blank": option})


def _read_tokens(where: Path, settings: dict[str, Any]) -> dict[int, str]:
    if not where.exists():
        raise CheckpointError(f"{where}: is missing, and a CTC head needs it; save the tokenizer beside the model")
    try:
        vocab = read_json(where)
        vocab = vocab.get(settings.get("target_lang") or "", vocab)
        pairs = [*vocab.items(), *added_tokens(settings, where.parent).items()]
        tokens = {index: token for token, index in pairs}
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{where}: not a flat table of tokens and ids") from error
    if shared := [repr(token) for token, index in pairs if tokens[index] != token]:
        raise CheckpointError(f"{where}: tokens that share an id with another: {some(shared)}")
    return tokens


def _head_tokens(tokens: dict[int, str], size: Any, may_lie_beyond: set[str], where: Path) -> list[str]:
    if type(size) is not int or size > len(tokens) or any(index not in tokens for index in range(size)):
        raise CheckpointError(f"{where}: its {len(tokens)} tokens do not name the head's {size} classes (vocab_size)")
    if extra := [repr(token) for i, token in tokens.items() if i not in range(size) and token not in may_lie_beyond]:
        raise CheckpointError(f"{where}: tokens beyond the head's {size} classes (vocab_size): {some(extra)}")
    return [tokens[index] for index in range(size)]
