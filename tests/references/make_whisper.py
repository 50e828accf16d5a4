"""Save a tiny Whisper with transformers, beside its outputs. Needs transformers, and speech-zoo to read the clips.

python tests/references/make_whisper.py                    the tiny one, fitted to three synthetic clips
python tests/references/make_whisper.py --real [FLEURS]    what real models give for the sample and those clips
"""

import argparse
import hashlib
import json
import shutil
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

import zoo

HERE = Path(__file__).parent
SAMPLE = HERE.parent.parent / "samples" / "command.wav"
CLIPS = {
    "a": (HERE / "hubert_ctc" / "a.wav", "fr", " allume les lumières dans la cuisine"),
    "b": (HERE / "hubert_ctc" / "b.wav", "fr", " mets l'alarme à sept heures"),
    "sample": (SAMPLE, "en", " Wake me up."),
}
LANGUAGES = ("en", "zh", "de", "fr")
SPECIAL = ("startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "nospeech", "notimestamps")
TOKENIZER_CASES = [
    " It's 12,345.6 km²,  isn't it?\n\n  We'LL see…",
    " L'été à Noël — naïve façade",
    "你好,世界。こんにちは สวัสดี नमस्ते ½Ⅻ_x 🙂",
]


def tokenizer():
    real = hf.AutoTokenizer.from_pretrained("openai/whisper-tiny")
    vocabulary = {piece: token for piece, token in real.get_vocab().items() if token < 400}
    merges = json.loads(real.backend_tokenizer.to_str())["model"]["merges"][: 400 - 256]
    small = hf.WhisperTokenizer(vocab=vocabulary | {"<|endoftext|>": 400}, merges=list(map(tuple, merges)))
    small.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in SPECIAL]})
    return small


def tiny(folder):
    torch.manual_seed(0)
    tokens, extractor = tokenizer(), hf.WhisperFeatureExtractor(feature_size=20, chunk_length=6)
    ids = {name: tokens.convert_tokens_to_ids(f"<|{name}|>") for name in ("endoftext", *SPECIAL)}
    ends = {f"{name}_token_id": ids["endoftext"] for name in ("pad", "bos", "eos")}
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in
              {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()}  # fmt: skip
    sizes = {"d_model": 32, "num_mel_bins": 20, "max_source_positions": 300, "max_target_positions": 64}
    config = hf.WhisperConfig(vocab_size=len(tokens), init_std=0.1, **sizes, **stacks, **ends)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **ends, max_length=64, suppress_tokens=[1, 2, 7], begin_suppress_tokens=[220, ids["endoftext"]],
        alignment_heads=[[1, 0]], is_multilingual=True, no_timestamps_token_id=ids["notimestamps"],
        lang_to_id={f"<|{code}|>": ids[code] for code in LANGUAGES}, task_to_id={"transcribe": ids["transcribe"]},
    )  # fmt: skip

    def features(samples):
        return extractor(samples.numpy(), sampling_rate=16_000, return_tensors="pt").input_features

    examples = {}
    for name, (path, language, text) in CLIPS.items():
        prompt = [ids[token] for token in ("startoftranscript", language, "transcribe", "notimestamps")]
        target = torch.tensor([[*prompt, *tokens.encode(text, add_special_tokens=False), ids["endoftext"]]])
        examples[name] = features(zoo.audio.read(path)), target
    optimizer = torch.optim.AdamW([p for name, p in model.named_parameters() if "encoder.embed" not in name], 3e-3)
    for _ in range(250):
        optimizer.zero_grad()
        for x, target in examples.values():
            model(x, decoder_input_ids=target[:, :-1], labels=target[:, 1:]).loss.backward()
        optimizer.step()

    shutil.rmtree(folder, ignore_errors=True)
    model.eval().save_pretrained(folder / "checkpoint")
    hf.WhisperProcessor(extractor, tokens).save_pretrained(folder / "checkpoint")
    expected, (x, target) = {}, examples["a"]
    target = target[:, :-1].contiguous()  # as an input, the end token is padding to them, and gets no gradient
    for stack in ("encoder", "decoder"):
        for number, layer in enumerate(getattr(model.model, stack).layers):
            key = f"{stack}.layers.{number}"
            layer.register_forward_hook(
                lambda _, __, y, key=key: expected.update({key: y.detach()[0].contiguous().clone()})
            )
    logits = model(x, decoder_input_ids=target).logits
    model.zero_grad()
    logits.square().mean().backward()
    expected |= {f"grad.{name}": p.grad for name, p in model.model.named_parameters() if p.grad is not None}
    expected |= {"features": x[0].T.contiguous(), "target": target, "logits": logits.detach()}
    save_file(expected, folder / "expected.safetensors")


def digest(ids):
    return hashlib.sha256(repr(ids).encode()).hexdigest()[:12]


@torch.no_grad()
def real(clips):
    found = json.loads((HERE / "whisper_real.json").read_bytes())  # without the clips, their rows stay
    for name in ("whisper-tiny", "whisper-base", "whisper-tiny.en"):
        model = hf.WhisperForConditionalGeneration.from_pretrained(f"openai/{name}").eval()
        processor = hf.AutoProcessor.from_pretrained(f"openai/{name}")
        for path in [SAMPLE, *(sorted(clips.glob("*.ogg")) if clips and name == "whisper-base" else ())]:
            if len(samples := zoo.audio.read(path)) <= 30 * 16_000:
                x = processor(samples.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
                ids = model.generate(x, return_dict_in_generate=True)["sequences"]
                logits = model(x, decoder_input_ids=ids).logits[0, :: len(ids[0]) // 2, ::10_000].flatten()
                row = {"ids": digest(ids[0].tolist()), "logits": [round(value, 4) for value in logits.tolist()]}
                if path == SAMPLE:
                    row["beam"] = processor.batch_decode(model.generate(x, num_beams=4), skip_special_tokens=True)[0]
                found[name][path.name] = row
    encoded = {text: processor.tokenizer.encode(text, add_special_tokens=False) for text in TOKENIZER_CASES}
    (HERE / "whisper_real.json").write_text(json.dumps(found | {"tokenizer": encoded}) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("clips", nargs="?", type=Path)
    args = parser.parse_args()
    real(args.clips) if args.real else tiny(HERE / "whisper")
