"""Save random models with transformers, beside their layers' outputs and gradients. Needs transformers.

python tests/references/make_hubert.py                    the tiny ones that the tests use
python tests/references/make_hubert.py --full-size DIR    mHuBERT-147's shapes, and Large
"""

import argparse
import json
import shutil
import tempfile
import wave
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

HERE = Path(__file__).parent
TOKENS = ["[PAD]", "[UNK]", "|", "'", *"abcdefghijklmnopqrstuvwxyz"]
TINY = {
    "conv_dim": [12, 12, 10, 10, 10, 8, 8],
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
PRE_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}


class HubertWithInterface(hf.HubertForCTC):
    """The head that the card of naver/mHuBERT-147-ASR-fr describes."""

    def __init__(self, config):
        super().__init__(config)
        size = config.hidden_size
        self.interface = nn.ModuleList(nn.ModuleDict({"linear": nn.Linear(size, size)}) for _ in range(3))
        self.lm_head.register_forward_pre_hook(self.through_interface)

    def through_interface(self, _, inputs):
        (x,) = inputs
        for layer in self.interface:
            x = layer["linear"](x).relu()
        return x


def save(folder, kind, options, *, normalize=True, shard_size="10GB"):
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    model = kind(kind.config_class(**options, vocab_size=len(TOKENS))).eval()
    with torch.no_grad():  # so that no norm is the identity and no bias is zero
        for parameter in model.parameters():
            fan_in = parameter[0].numel() if parameter.ndim > 1 else 25
            parameter.add_(0.5 * torch.randn_like(parameter) * fan_in**-0.5)
    model.save_pretrained(folder / "checkpoint", max_shard_size=shard_size)

    extractor = hf.Wav2Vec2FeatureExtractor(do_normalize=normalize)
    has_head = hasattr(model, "lm_head")
    if has_head:
        with tempfile.TemporaryDirectory() as scratch:
            vocab = Path(scratch, "vocab.json")
            vocab.write_text(json.dumps({token: index for index, token in enumerate(TOKENS)}))
            tokenizer = hf.Wav2Vec2CTCTokenizer(str(vocab), pad_token="[PAD]", unk_token="[UNK]")
            hf.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder / "checkpoint")
    else:
        extractor.save_pretrained(folder / "checkpoint")

    with wave.open(str(HERE / "hubert_ctc" / "b.wav")) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768
    values = extractor(samples.numpy(), sampling_rate=16000, return_tensors="pt").input_values

    # Hooks, because releases differ on whether the last of `hidden_states` includes the closing norm.
    expected, layers = {}, model.base_model.encoder.layers
    layers[0].register_forward_pre_hook(lambda _, inputs: expected.update(layer_0=inputs[0]))
    for number, layer in enumerate(layers, start=1):
        layer.register_forward_hook(lambda _, __, output, name=f"layer_{number}": expected.update({name: output}))
    expected["output"] = output = model(values).logits if has_head else model.base_model(values).last_hidden_state

    (output * torch.arange(output.numel()).view_as(output).cos()).mean().backward()
    expected = {name: tensor[0].detach().contiguous().clone() for name, tensor in expected.items()}
    expected |= {f"grad.{name}": p.grad.contiguous() for name, p in model.named_parameters() if p.grad is not None}
    save_file(expected, folder / "expected.safetensors", {"made_with": f"transformers {hf.__version__}"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full-size", type=Path, metavar="DIR")
    if folder := parser.parse_args().full_size:
        save(folder / "base", hf.HubertModel, {})
        save(folder / "base_interface", HubertWithInterface, {"add_interface": True, "num_interface_layers": 3})
        save(folder / "large", hf.HubertForCTC, LARGE | PRE_NORM, shard_size="500MB")
    else:
        folder = HERE / "hubert_layers"
        save(folder / "pre_norm", hf.Wav2Vec2ForCTC, TINY | PRE_NORM, shard_size="20KB")
        save(folder / "post_norm", hf.HubertForCTC, TINY)
        unusual = {"feat_proj_layer_norm": False, "conv_bias": True, "num_conv_pos_embeddings": 7}
        save(folder / "bare", hf.HubertModel, TINY | unusual | {"layer_norm_eps": 1e-3}, normalize=False)
        quantiser = {"codevector_dim": 4, "proj_codevector_dim": 4, "num_codevectors_per_group": 4}
        save(folder / "pretraining", hf.Wav2Vec2ForPreTraining, TINY | quantiser)
