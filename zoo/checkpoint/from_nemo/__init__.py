"""Conformer models as NeMo saves them: tables from its names to ours."""

import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...errors import CheckpointError, reason
from ...models.conformer import Conformer, ConformerConfig
from ...models.heads import CTC, Classifier, ClassifierConfig, CTCConfig, Seq2Seq
from ...models.transformer import TransformerConfig
from ...tokenizer import Tokenizer
from ...vocabulary import Vocabulary
from ..files import assign_renamed, look_up, make_config, make_labels, make_tokenizer, some, without_weights
from ..from_transformers import has_known_config
from . import archive, options
from .archive import Archive

# Our module or tensor: theirs. # stands for a layer's index.
LAYER_NAMES = {
    "first_feed_forward_norm": "norm_feed_forward1",
    "first_feed_forward.up": "feed_forward1.linear1",
    "first_feed_forward.down": "feed_forward1.linear2",
    "attention_norm": "norm_self_att",
    "attention.query": "self_attn.linear_q",
    "attention.key": "self_attn.linear_k",
    "attention.value": "self_attn.linear_v",
    "attention.output": "self_attn.linear_out",
    "attention.position": "self_attn.linear_pos",
    "attention.content_bias": "self_attn.pos_bias_u",
    "attention.position_bias": "self_attn.pos_bias_v",
    "conv_norm": "norm_conv",
    "conv.expand": "conv.pointwise_conv1",
    "conv.depthwise": "conv.depthwise_conv",
    "conv.norm": "conv.batch_norm",
    "conv.output": "conv.pointwise_conv2",
    "last_feed_forward_norm": "norm_feed_forward2",
    "last_feed_forward.up": "feed_forward2.linear1",
    "last_feed_forward.down": "feed_forward2.linear2",
    "norm": "norm_out",
}
ENCODER_NAMES = {
    "features.window": "preprocessor.featurizer.window",
    "features.filters": "preprocessor.featurizer.fb",
    "subsampling.linear": "encoder.pre_encode.out",
    **{f"layers.#.{ours}": f"encoder.layers.#.{theirs}" for ours, theirs in LAYER_NAMES.items()},
}
CTC_NAMES = {"output": "decoder.decoder_layers.0"}
CLASSIFIER_NAMES = {
    "hidden.#": "decoder.emb_layers.#.0",
    "norms.#": "decoder.emb_layers.#.1",
    "output": "decoder.final",
}
PROJECTIONS = {"query": "query_net", "key": "key_net", "value": "value_net", "output": "out_projection"}
SEQ2SEQ_NAMES = {
    "decoder.embedding": "embedding.token_embedding",
    "decoder.embedding_norm": "embedding.layer_norm",
    **{f"decoder.layers.#.attention.{a}": f"decoder.layers.#.first_sub_layer.{b}" for a, b in PROJECTIONS.items()},
    "decoder.layers.#.attention_norm": "decoder.layers.#.layer_norm_1",
    **{
        f"decoder.layers.#.cross_attention.{a}": f"decoder.layers.#.second_sub_layer.{b}"
        for a, b in PROJECTIONS.items()
    },
    "decoder.layers.#.cross_attention_norm": "decoder.layers.#.layer_norm_2",
    "decoder.layers.#.feed_forward.up": "decoder.layers.#.third_sub_layer.dense_in",
    "decoder.layers.#.feed_forward.down": "decoder.layers.#.third_sub_layer.dense_out",
    "decoder.layers.#.feed_forward_norm": "decoder.layers.#.layer_norm_3",
    "decoder.norm": "decoder.final_layer_norm",
}
NEVER_READ = ("loss.", "eval_loss.", "embedding.token_type_embedding.", "spec_augmentation.")
SELF_SUPERVISED = re.compile("SpeechEncDecSelfSupervisedModel|EncDec(Denoise)?MaskedTokenPredModel")

Converted = tuple[nn.Module, dict[str, str]]  # a skeleton, and the names of its head's tensors


def find(path: Path) -> Path | None:
    """The .nemo file that a path is, or that a folder holds in place of a checkpoint that we read otherwise."""
    if not os.path.isdir(path):
        return path if path.suffix.lower() == ".nemo" and os.path.isfile(path) else None
    files = sorted(path.glob("*.nemo"))
    if not files or has_known_config(path):
        return None
    if len(files) > 1:
        raise CheckpointError(f"{path}: holds several .nemo files; name one of {some([file.name for file in files])}")
    return files[0]


def convert(path: Path) -> nn.Module:
    source = archive.read(path)
    target, decoder = str(source.config.get("target", "")).rpartition(".")[2], source.config.get("decoder")
    # The decoder tells the kind of model, as the target may be a user's own subclass.
    kind = str(decoder.get("_target_") if isinstance(decoder, dict) else decoder).rpartition(".")[2]
    bare = SELF_SUPERVISED.fullmatch(target) or decoder is None
    if not bare and kind not in HEADS:
        raise CheckpointError(f"{path}: {target} with the decoder {kind} is not implemented, only {', '.join(HEADS)}")
    try:
        with without_weights():
            encoder = Conformer(_encoder_config(source))
            model, head_names = (encoder, {}) if bare else HEADS[kind](encoder, source)
    except CheckpointError:
        raise
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: its config has a value of the wrong kind: {reason(error)}") from error

    def is_used(name: str) -> bool:
        layer = re.match(r"encoder\.layers\.(\d+)\.", name)
        if layer:  # a model that keeps only the lowest layers may still store the others
            return int(layer[1]) < len(encoder.layers)
        return name.startswith(("encoder.", "preprocessor.")) if bare else not name.startswith(NEVER_READ)

    tensors = {name: tensor for name, tensor in source.tensors.items() if is_used(name)}
    skeleton = model.state_dict()
    names = {ours: their_name(ours, encoder.config, head_names) for ours in skeleton}
    tensors |= {
        theirs: _squeezed(tensors[theirs], skeleton[ours]) for ours, theirs in names.items() if theirs in tensors
    }
    assign_renamed(model, tensors, names.__getitem__, path)
    return model


def their_name(ours: str, config: ConformerConfig, head_names: dict[str, str]) -> str:
    # NeMo numbers them in one list: convolution, ReLU, and so on; from the second on, a separable one takes two places.
    if conv := re.search(r"subsampling\.convs\.(\d+)\.(?:(\d)\.)?(\w+)", ours):
        number = int(conv[1])
        place = 3 * number - 1 + int(conv[2]) if config.separable and number else 2 * number
        return f"encoder.pre_encode.conv.{place}.{conv[3]}"
    return look_up(ours.removeprefix("encoder."), ENCODER_NAMES | head_names)


def _squeezed(tensor: Tensor, like: Tensor) -> Tensor:
    """Their 1x1 convolutions are our linear layers, and their mel filters have a batch axis."""
    return tensor.squeeze(-1 if tensor.shape[-1] == 1 else 0) if (tensor.ndim, like.ndim) == (3, 2) else tensor


def _encoder_config(source: Archive) -> ConformerConfig:
    mel = options.PREPROCESSOR.read(source.config, "preprocessor", source.path)
    given = options.ENCODER.read(source.config, "encoder", source.path)
    rate, dim, half = int(mel["sample_rate"]), given["d_model"], given["conv_kernel_size"] // 2
    for name, usual in (("feat_out", (-1, 0, None, dim)), ("conv_context_size", (None, [half, half]))):
        if given[name] not in usual:
            raise CheckpointError(
                f"{source.path}: options that are not implemented: encoder.{name} = {given[name]!r:.40}"
            )
    window = int(mel["window_size"] * rate) if mel["window_size"] else mel["n_window_size"]
    release = tuple(map(int, re.findall(r"\d+", str(source.config.get("nemo_version")))[:2]))
    channels = given["subsampling_conv_channels"]
    values = {
        "sample_rate": rate,
        "window": window,
        "window_hop": int(mel["window_stride"] * rate) if mel["window_stride"] else mel["n_window_stride"],
        "fft_size": mel["n_fft"] or 1 << (window - 1).bit_length(),
        "mels": mel["features"],
        "preemphasis": mel["preemph"] or 0.0,
        "log_floor": mel["log_zero_guard_value"],
        "normalize": mel["normalize"] == "per_feature",
        "old_edges": release < (2, 5),
        "pad_to": mel["pad_to"],
        "subsampling": given["subsampling_factor"],
        "subsampling_channels": dim if channels == -1 else channels,
        "separable": given["subsampling"] == "dw_striding",
        "scale_input": given["xscaling"],
        "depth": given["n_layers"],
        "dim": dim,
        "heads": given["n_heads"],
        "inner_dim": int(dim) * given["ff_expansion_factor"],
        "kernel": given["conv_kernel_size"],
        "conv_norm": given["conv_norm_type"],
        "bias": given["use_bias"],
        "dither": mel["dither"],
        "dropout": given["dropout"],
        "attention_dropout": given["dropout_att"],
    }
    return make_config(ConformerConfig, values, source.path, {"log_floor": "log_zero_guard_value", "depth": "n_layers"})


def _tokenizer(source: Archive) -> Tokenizer:
    named = str(options.TOKENIZER.read(source.config, "tokenizer", source.path)["model_path"])
    # The earliest releases give a path from the machine that trained the model.
    matches = [name for name in source.tokenizers if named.endswith(name)] or list(source.tokenizers)
    if len(matches) != 1:
        raise CheckpointError(f"{source.path}: does not hold the tokenizer that its config names")
    return make_tokenizer(source.tokenizers[matches[0]], {}, source.path / matches[0])


def _ctc(encoder: Conformer, source: Archive) -> Converted:
    tokens, delimiter = options.CTC_HEAD.read(source.config, "decoder", source.path)["vocabulary"], " "
    unspoken = []
    if "tokenizer" in source.config:
        pieces = _tokenizer(source).processor
        if any(map(pieces.IsByte, range(len(pieces)))):
            raise CheckpointError(f"{source.path}: a CTC tokenizer with byte_fallback is not implemented")
        tokens, delimiter = pieces.IdToPiece(list(range(len(pieces)))), "▁"
        unspoken = list(filter(pieces.IsControl, range(len(pieces))))
    values = {
        "tokens": [*map(str, tokens), "<blank>"],
        "blank": len(tokens),
        "delimiter": delimiter,
        "unspoken": unspoken,
    }
    return CTC(encoder, make_config(Vocabulary, values, source.path), CTCConfig(dropout=0.0)), CTC_NAMES


def _classifier(encoder: Conformer, source: Archive) -> Converted:
    given = options.CLASSIFIER.read(source.config, "decoder", source.path)
    widths = given["emb_sizes"]
    values = {
        "pooling": "statistics" if given["pool_mode"] == "xvector" else "mean",
        "widths": widths if isinstance(widths, list) else [int(width) for width in str(widths).split(",")],
        "angular": given["angular"],
    }
    listed = (source.config.get("train_ds") or {}).get("labels") or source.config.get("labels")
    labels = make_labels([str(label) for label in listed or range(min(given["num_classes"], 10**6))], source.path)
    if len(labels) != given["num_classes"]:
        raise CheckpointError(f"{source.path}: lists {len(labels)} labels for {given['num_classes']} classes")
    return Classifier(encoder, labels, make_config(ClassifierConfig, values, source.path)), CLASSIFIER_NAMES


def _seq2seq(encoder: Conformer, source: Archive) -> Converted:
    embedding = options.EMBEDDING.read(source.config, "embedding", source.path)
    given = options.DECODER.read(source.config, "decoder", source.path)
    options.TOKEN_HEAD.read(source.config, "classifier", source.path)
    tokenizer = _tokenizer(source)
    values: dict[str, Any] = {
        "vocabulary_size": len(tokenizer),
        "start_id": tokenizer.processor.bos_id(),
        "end_id": tokenizer.processor.eos_id(),
        "max_tokens": embedding["max_sequence_length"],
        "search_limit": (source.config.get("sequence_generator") or {}).get("max_sequence_length", 512),
        "learned_positions": embedding["learn_positional_encodings"],
        "depth": given["num_layers"],
        "dim": given["hidden_size"],
        "heads": given["num_attention_heads"],
        "inner_dim": given["inner_size"],
        "activation": given["hidden_act"],
        "pre_norm": given["pre_ln"],
        "final_norm": given["pre_ln"] and given["pre_ln_final_layer_norm"],
        "dropout": given["ffn_dropout"],
    }
    spelled = {"start_id": "the tokenizer's bos_id", "end_id": "the tokenizer's eos_id"}
    config = make_config(TransformerConfig, values, source.path, spelled)
    if config.dim != encoder.dim:
        raise CheckpointError(f"{source.path}: the decoder's hidden_size is not the encoder's d_model")
    names = {
        "decoder.positions": f"embedding.position_embedding.{'weight' if config.learned_positions else 'pos_enc'}",
        "output": "classifier.mlp.layer0" if "classifier.mlp.layer0.weight" in source.tensors else "classifier.layer0",
    }
    return Seq2Seq(encoder, config, tokenizer), SEQ2SEQ_NAMES | names


HEADS = {"ConvASRDecoder": _ctc, "SpeakerDecoder": _classifier, "TransformerDecoder": _seq2seq}
