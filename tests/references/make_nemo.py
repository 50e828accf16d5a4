"""Save random models with NeMo, beside its outputs for them. Needs NeMo: 2.7.3, or 1.23.0 for the model named old.

python tests/references/make_nemo.py                    the tiny ones that the tests use
python tests/references/make_nemo.py --full-size DIR    the SLURP model's, PearlNet's and Conformer-CTC Large's shapes
"""

import argparse
import os
import tempfile
import wave
from pathlib import Path

import nemo
import sentencepiece
import torch
from check_nemo import RELEASE, Original, token_head
from nemo.collections.asr import models
from omegaconf import OmegaConf
from safetensors.torch import save_file

HERE = Path(__file__).parent.resolve()
MODULES = "nemo.collections.asr.modules."
LETTERS = "abcdefghijklmnopqrstuvwxyz 0123456789 {}[]':,_.-@#&+/\"?"  # 58 pieces, with the four special ones
TINY = {"n_layers": 2, "d_model": 16, "n_heads": 2, "subsampling_conv_channels": 4, "conv_kernel_size": 9}
USUAL_MELS = {"window_size": 0.025, "features": 80, "n_fft": 512, "pad_to": 0}


def front(encoder, mels=USUAL_MELS):
    return {
        "sample_rate": 16_000,
        "preprocessor": {"_target_": MODULES + "AudioToMelSpectrogramPreprocessor", **mels},
        "encoder": {"_target_": MODULES + "ConformerEncoder", "feat_in": mels.get("features", 64), **encoder},
    }


def large(layers):
    return {"n_layers": layers, "d_model": 512, "n_heads": 8}


def ctc(config, letters=None):
    decoder = {"_target_": MODULES + "ConvASRDecoder", "feat_in": config["encoder"]["d_model"], "num_classes": -1}
    config = config | {"validation_ds": {"manifest_filepath": None, "sample_rate": 16_000, "defer_setup": True}}
    if letters:
        return models.EncDecCTCModel, config | {"labels": letters, "decoder": decoder | {"vocabulary": letters}}
    return models.EncDecCTCModelBPE, config | {
        "tokenizer": {"dir": ".", "type": "bpe"},
        "decoder": decoder | {"vocabulary": []},
    }


def langid(config, labels, **options):
    decoder = {
        "_target_": MODULES + "SpeakerDecoder",
        "feat_in": config["encoder"]["d_model"],
        "num_classes": len(labels),
    }
    data = {"manifest_filepath": None, "sample_rate": 16_000, "labels": labels, "batch_size": 2, "defer_setup": True}
    loss = {"_target_": "nemo.collections.common.losses.cross_entropy.CrossEntropyLoss"}
    return models.EncDecSpeakerLabelModel, config | {"decoder": decoder | options, "train_ds": data, "loss": loss}


def slu(config, limit, decoder, **embedding):
    width, head = config["encoder"]["d_model"], type(token_head(2, 2))
    return models.SLUIntentSlotBPEModel, config | {
        "tokenizer": {"dir": ".", "type": "bpe"},
        "embedding": {
            "_target_": MODULES + "transformer.TransformerEmbedding",
            "vocab_size": -1,
            "hidden_size": width,
            "num_token_types": 1,
            **embedding,
        },
        "decoder": {"_target_": MODULES + "transformer.TransformerDecoder", "hidden_size": width, **decoder},
        "classifier": {
            "_target_": f"{head.__module__}.{head.__name__}",
            "hidden_size": width,
            "num_classes": -1,
            "num_layers": 1,
        },
        "loss": {"label_smoothing": 0.0},
        "sequence_generator": {"type": "greedy", "max_sequence_length": limit},
    }


def self_supervised(config):
    sizes = {"feat_in": config["encoder"]["d_model"], "feat_hidden": 8, "feat_out": 8, "stride_layers": 0}
    loss = {"in_dim": 80, "proj_dim": 8, "combine_time_steps": 4, "quantized_targets": True, "codebook_size": 4}
    return models.SpeechEncDecSelfSupervisedModel, config | {
        "decoder": {"_target_": MODULES + "ConvASRDecoderReconstruction", **sizes},
        "loss": {"_target_": "nemo.collections.asr.losses.ContrastiveLoss", **loss},
        "spec_augment": {"_target_": MODULES + "MaskedPatchAugmentation"},
    }


def save(folder, kind, config):
    torch.manual_seed(len(folder.name))
    model = kind(OmegaConf.create(config))
    with torch.no_grad():  # so that no norm is the identity and no bias is zero
        for name, tensor in model.state_dict().items():
            if "running_var" in name:
                tensor.uniform_(0.5, 1.5)
            elif name.startswith("classifier") and tensor.ndim == 2:
                tensor.normal_(std=4 * tensor.shape[1] ** -0.5)  # so that some outputs are long
            elif tensor.is_floating_point() and (
                "bias" in name or "running" in name or (tensor.ndim == 1 and "window" not in name)
            ):
                tensor.add_(0.1 * torch.randn_like(tensor))
    folder.mkdir(parents=True, exist_ok=True)
    model.save_to(str(folder / "model.nemo"))

    with wave.open(str(HERE / "hubert_ctc" / "b.wav")) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768
    original, expected = Original(folder / "model.nemo"), {}
    for length in (4000, 5119, 7840, 8001, len(samples)):  # around multiples of the hop and of pad_to
        expected |= {f"{length}.{name}": x.contiguous() for name, x in original.outputs(samples[:length]).items()}
    save_file(expected, folder / "expected.safetensors", {"made_with": f"nemo_toolkit {nemo.__version__}"})


def tiny():
    if RELEASE < (2, 5):
        return {"old": ctc(front(TINY | {"subsampling_factor": 8}, USUAL_MELS | {"pad_to": 16}))}
    unusual = TINY | {
        "conv_norm_type": "layer_norm",
        "xscaling": False,
        "untie_biases": False,
        "ff_expansion_factor": 2,
    }
    fast = TINY | {"subsampling": "dw_striding", "subsampling_factor": 8, "use_bias": False}
    decoder = {"num_layers": 2, "inner_size": 24, "num_attention_heads": 2, "pre_ln": True, "hidden_act": "gelu"}
    odd_mels = {"window": "hamming", "features": 42, "normalize": "NA", "preemph": None, "highfreq": 7000}
    return {
        "characters": ctc(front(unusual, {}), [" ", *"abny'"]),
        "fast": ctc(front(fast)),
        "pre_norm": slu(front(TINY), 30, decoder, learn_positional_encodings=True, max_sequence_length=40),
        "mean_pooling": langid(
            front(TINY, odd_mels), ["no", "en", "sv"], pool_mode="tap", emb_sizes=[12, 8], angular=True
        ),
        "self_supervised": self_supervised(front(TINY | {"subsampling_factor": 2})),
    }


def full_size():
    return {
        "slu": slu(front(large(17)), 101, {"num_layers": 3, "inner_size": 2048, "num_attention_heads": 8}),
        "langid": langid(front(large(9), USUAL_MELS | {"pad_to": 16}), [f"l{number}" for number in range(107)]),
        "ctc": ctc(front(large(18))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full-size", type=Path, metavar="DIR")
    parser.add_argument("--only", metavar="NAME")
    args = parser.parse_args()
    root = (args.full_size or HERE / "nemo_variants").resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        options = {"model_type": "char", "pad_id": 3, "character_coverage": 1.0, "normalization_rule_name": "identity"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([LETTERS]), model_prefix="tokenizer", vocab_size=58, **options
        )
        Path("vocab.txt").touch()
        for name, model in (full_size() if args.full_size else tiny()).items():
            if args.only in (None, name):
                save(root / name, *model)


if __name__ == "__main__":
    main()
