"""What we implement of each NeMo module: tables of its options."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import CheckpointError
from ..files import some

REQUIRED = object()


@dataclass(frozen=True)
class Module:
    classes: tuple[str, ...]
    defaults: dict[str, Any]
    """The options that we read, with NeMo's value for those that a config leaves out."""
    only: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Options that we implement for these values alone."""
    ignored: str = ""
    """A pattern for those that do not affect inference, or whose effect is in the tensors."""

    def read(self, config: dict[str, Any], section: str, where: Path) -> dict[str, Any]:
        """Any option that the tables do not name must be off: null, false, 0 or empty."""
        given = config.get(section)
        if not isinstance(given, dict):
            raise CheckpointError(f"{where}: its config has no {section}")
        kind = str(given.get("_target_", given.get("cls"))).rpartition(".")[2]
        if self.classes and kind not in self.classes:
            raise CheckpointError(f"{where}: the {section} {kind} is not implemented, only {' or '.join(self.classes)}")
        refused = [f"{section}.{name} = {value!r:.40}" for name, value in given.items() if not self._takes(name, value)]
        if refused:
            raise CheckpointError(f"{where}: options that are not implemented: {some(refused)}")
        options = self.defaults | {name: value for name, value in given.items() if name in self.defaults}
        if missing := [name for name, value in options.items() if value is REQUIRED]:
            raise CheckpointError(f"{where}: its config has no {section}.{missing[0]}")
        return options

    def _takes(self, name: str, value: Any) -> bool:
        if name in self.only:
            return value in self.only[name]
        return not value or name in (*self.defaults, "_target_") or re.fullmatch(self.ignored, str(name)) is not None


PREPROCESSOR = Module(
    ("AudioToMelSpectrogramPreprocessor",),
    {
        "sample_rate": 16_000, "window_size": 0.02, "window_stride": 0.01, "n_window_size": None,
        "n_window_stride": None, "n_fft": None, "features": 64, "preemph": 0.97, "log_zero_guard_value": 2**-24,
        "normalize": "per_feature", "dither": 1e-5, "pad_to": 16,
    },
    {
        "normalize": ("per_feature", "NA", "None", "none", None, False), "log": (True,),
        "log_zero_guard_type": ("add",), "frame_splicing": (1,), "mag_power": (2,),
        "window": ("hann", "hamming", "blackman", "bartlett"),
    },
    "lowfreq|highfreq|mel_norm|nb_augmentation_prob|nb_max_freq|stft_conv|stft_exact_pad",
)  # fmt: skip
ENCODER = Module(
    ("ConformerEncoder",),
    {
        "n_layers": REQUIRED, "d_model": REQUIRED, "n_heads": 4, "ff_expansion_factor": 4, "conv_kernel_size": 31,
        "conv_norm_type": "batch_norm", "subsampling": "striding", "subsampling_factor": 4,
        "subsampling_conv_channels": -1, "xscaling": True, "use_bias": True, "dropout": 0.1, "dropout_att": 0.0,
        "feat_out": -1, "conv_context_size": None,
    },
    {
        "subsampling": ("striding", "dw_striding"), "self_attention_model": ("rel_pos",),
        "conv_norm_type": ("batch_norm", "layer_norm"), "att_context_size": (None, [-1, -1], [[-1, -1]]),
        "att_context_style": ("regular",), "reduction_factor": (1, None),
    },
    "feat_in|untie_biases|pos_emb_max_len|dropout_(emb|pre_encoder)|stochastic_depth_.*|global_tokens_spacing"
    "|subsampling_conv_chunking_factor|use_pytorch_sdpa.*|sync_max_audio_length|att_context_probs",
)  # fmt: skip
CTC_HEAD = Module(("ConvASRDecoder",), {"vocabulary": None}, {"add_blank": (True,)}, "feat_in|num_classes|init_mode")
CLASSIFIER = Module(
    ("SpeakerDecoder",),
    {"num_classes": REQUIRED, "pool_mode": "xvector", "emb_sizes": 256, "angular": False},
    {"pool_mode": ("xvector", "tap")},
    "feat_in|attention_channels|init_mode",
)
EMBEDDING = Module(
    ("TransformerEmbedding",),
    {"max_sequence_length": 512, "learn_positional_encodings": False},
    ignored="vocab_size|hidden_size|num_token_types|embedding_dropout",
)
DECODER = Module(
    ("TransformerDecoder",),
    {
        "num_layers": REQUIRED, "hidden_size": REQUIRED, "inner_size": REQUIRED, "num_attention_heads": 1,
        "hidden_act": "relu", "pre_ln": False, "pre_ln_final_layer_norm": True, "ffn_dropout": 0.0,
    },
    {"hidden_act": ("relu", "gelu")},
    "attn_(score|layer)_dropout",
)  # fmt: skip
TOKEN_HEAD = Module(
    ("MultiLayerPerceptron", "TokenClassifier"),
    {},
    {"num_layers": (1,)},
    "hidden_size|num_classes|activation|log_softmax|dropout|use_transformer_init",
)
TOKENIZER = Module((), {"model_path": None}, {"type": ("bpe", "BPE")}, "dir|vocab_path|spe_tokenizer_vocab")
