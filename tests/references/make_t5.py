"""Save random T5s with transformers, beside their layers' outputs, gradients and searches. Needs transformers.

python tests/references/make_t5.py                    the tiny ones that the tests use
python tests/references/make_t5.py --full-size DIR    mT5-base's shapes
python tests/references/make_t5.py --real             what t5-small and flan-t5-small generate for 200 prompts
"""

import argparse
import io
import json
import random
import shutil
import tempfile
from pathlib import Path

import sentencepiece
import torch
import transformers as hf
from safetensors.torch import save_file

HERE = Path(__file__).parent
SENTENCES = (HERE / "sentences.txt").read_text("utf-8").splitlines()
TINY = {"d_model": 12, "d_ff": 16, "d_kv": 4, "num_heads": 2, "num_layers": 2, "vocab_size": 128}
MT5_BASE = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12}
SEARCHES = [
    {"num_beams": 1},
    *({"num_beams": 3, "num_return_sequences": 3, "length_penalty": penalty} for penalty in (-1.0, 0.0, 1.0, 2.0)),
    *({"num_beams": 5, "length_penalty": penalty} for penalty in (0.0, 1.0)),
]
TOKENIZER_CASES = [
    *SENTENCES[:4],
    "  the <extra_id_0> walks in<extra_id_3>. </s>",
    "a house_place and house_places <sep>then\tﬁve\n☃☃ <unk>",
]
TASKS = [
    "translate English to German: {0}",
    "translate English to French: {0} {1}",
    "translate English to Romanian: {0}",
    "summarize: {0} {1} {2} {3} {4} {5}",
    "cola sentence: {0}",
    "mnli premise: {0} hypothesis: {1}",
    "Write a question about this text. {0}",
    "What happens next? {0}",
    "{0} The <extra_id_0> was in <extra_id_1> room.",
    "{0}",
]


def generated(model, ids, **options):
    """Each output's ids, from after the start token up to the end token."""
    rows = model.generate(torch.tensor([ids]), do_sample=False, **options)[:, 1:].tolist()
    return [row[: row.index(1) + 1] if 1 in row else row for row in rows]


def save_tokenizer(folder):
    """A small vocabulary with sentinels and added tokens, as tokenizer.json alone."""
    proto = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_writer=proto, vocab_size=120, **ids
    )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "spiece.model").write_bytes(proto.getvalue())
        tokenizer = hf.T5Tokenizer.from_pretrained(scratch, extra_ids=4)
    tokenizer.add_tokens(["house_place"])
    tokenizer.add_special_tokens({"sep_token": "<sep>"})
    cases = {text: tokenizer(text).input_ids for text in TOKENIZER_CASES}
    tokenizer("as after training", truncation=True, max_length=3, padding="max_length")
    tokenizer.save_pretrained(folder)
    return cases


def save(folder, kind, options, *, untie=False, tokenizer=False, shard_size="10GB"):
    torch.manual_seed(len(folder.name))
    shutil.rmtree(folder, ignore_errors=True)
    model = kind(kind.config_class(**options, decoder_start_token_id=0)).eval()
    if untie:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) * model.config.d_model**-0.5)
    source, target = torch.randint(3, 128, (1, 40)), torch.randint(3, 128, (1, 24))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "relative" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
        if not untie:  # a random tied model would only repeat its input
            model.shared.weight.mul_(0.3)
        model.lm_head.weight[1] *= 2.5  # so that outputs end at many lengths
    model.save_pretrained(folder / "checkpoint", max_shard_size=shard_size)

    expected, hooks = {}, []
    for stack in ("encoder", "decoder"):
        for number, block in enumerate(getattr(model, stack).block):

            def record(_, __, output, name=f"{stack}.layers.{number}"):
                expected[name] = output[0] if isinstance(output, tuple) else output

            hooks.append(block.register_forward_hook(record))
    expected["output"] = output = model(input_ids=source, decoder_input_ids=target).logits
    for hook in hooks:
        hook.remove()
    (output * torch.arange(output.numel()).view_as(output).cos()).mean().backward()
    expected = {name: x.detach().contiguous() for name, x in expected.items()} | {"source": source, "target": target}
    expected |= {f"grad.{name}": p.grad.contiguous() for name, p in model.named_parameters()}
    save_file(expected, folder / "expected.safetensors", {"made_with": f"transformers {hf.__version__}"})

    sources = [source[0, start : 2 * start + 3].tolist() for start in range(6)]
    searches = [
        {"options": search, "ids": [generated(model, ids, max_new_tokens=12, **search) for ids in sources]}
        for search in SEARCHES
    ]
    cases = save_tokenizer(folder / "checkpoint") if tokenizer else {}
    (folder / "expected.json").write_text(json.dumps({"sources": sources, "searches": searches, "tokenizer": cases}))


def save_real(path):
    choose = random.Random(0)
    prompts = [
        task.format(first, *choose.sample(SENTENCES, 5)) for task in TASKS for first in choose.sample(SENTENCES, 20)
    ]
    rows = [{"prompt": prompt} for prompt in prompts]
    for name in ("google-t5/t5-small", "google/flan-t5-small"):
        tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.T5ForConditionalGeneration.from_pretrained(name)
        for row in rows:
            ids = tokenizer(row["prompt"]).input_ids
            row[name] = {beam: generated(model, ids, num_beams=beam, max_new_tokens=48)[0] for beam in (1, 4)}
    path.write_text("".join(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full-size", type=Path, metavar="DIR")
    parser.add_argument("--real", action="store_true")
    args = parser.parse_args()
    t5, mt5 = hf.T5ForConditionalGeneration, hf.MT5ForConditionalGeneration
    if args.real:
        save_real(HERE / "t5_generations.jsonl")
    elif args.full_size:
        save(args.full_size / "mt5_base", mt5, MT5_BASE, untie=True)
    else:
        folder = HERE / "t5_layers"
        buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
        save(folder / "original", t5, TINY | buckets | {"num_layers": 3, "num_decoder_layers": 2}, shard_size="15KB")
        flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        save(folder / "flan", t5, TINY | flan, untie=True, tokenizer=True)
        save(folder / "mt5", mt5, TINY, untie=True)
        save(folder / "mt5_tied", mt5, TINY | {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 1e-3})
