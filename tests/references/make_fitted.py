"""Compute again the stored tensors of the models that were fitted to their clips. Their weights stay as they are.

python tests/references/make_fitted.py transformers
python tests/references/make_fitted.py nemo            those tensors that follow the installed release's rules
"""

import sys
import wave
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent


def samples(path):
    with wave.open(str(path)) as file:
        return torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 32768


def update(folder, tensors):
    stored = load_file(path := HERE / folder / "expected.safetensors")
    save_file({name: tensors.get(name, x).contiguous().clone() for name, x in stored.items()}, path)


def with_transformers():
    import transformers as hf
    from make_hubert import HubertWithInterface

    folder, found = HERE / "hubert_ctc", {}
    model = HubertWithInterface(hf.HubertConfig.from_pretrained(folder / "checkpoint")).eval()
    model.load_state_dict(load_file(folder / "checkpoint" / "model.safetensors"))
    extractor = hf.Wav2Vec2FeatureExtractor.from_pretrained(folder / "checkpoint")
    for clip in "ab":
        x = extractor(samples(folder / f"{clip}.wav").numpy(), sampling_rate=16_000, return_tensors="pt").input_values
        found[f"{clip}.conv_features"] = model.hubert.feature_extractor(x)[0].T
        found[f"{clip}.encoder"], found[f"{clip}.logits"] = model.hubert(x).last_hidden_state[0], model(x).logits[0]
    update("hubert_ctc", found)

    folder, found = HERE / "mt5", {}
    model = hf.MT5ForConditionalGeneration.from_pretrained(folder / "checkpoint")
    stored = load_file(folder / "expected.safetensors")
    for case in {name.partition(".")[0] for name in stored}:
        output = model(**{name: stored[f"{case}.{name}"][None].long() for name in ("input_ids", "decoder_input_ids")})
        found[f"{case}.encoder"], found[f"{case}.logits"] = output.encoder_last_hidden_state[0], output.logits[0]
    update("mt5", found)


def with_nemo():
    from check_nemo import RELEASE, Original

    is_new = RELEASE >= (2, 5)
    for name in ("nemo_ctc", "nemo_langid", "nemo_slu", *["nemo_slu_v2"] * is_new):
        original, stored = Original(HERE / name / "model.nemo"), load_file(HERE / name / "expected.safetensors")
        rules, found = "v2." if is_new and name != "nemo_slu_v2" else "", {}
        for clip in "ab":
            waveform = samples(HERE / name / f"{clip}.wav")
            outputs = original.outputs(waveform, stored.get(f"{clip}.decoder_input_ids"))
            features, frames = original.preprocessor(input_signal=waveform[None], length=torch.tensor([len(waveform)]))
            outputs["features"] = features[0, :, : frames[0]].T
            found |= {f"{rules}{clip}.{key}": x for key, x in outputs.items()}
        update(name, found)


if __name__ == "__main__":
    with torch.no_grad():
        {"transformers": with_transformers, "nemo": with_nemo}[sys.argv[1]]()
