"""Time and score the default tagger beside transformers and CTranslate2 on the CPU, and print the table.

The peers get the same weights, with the adapter merged, and texts that already follow its rules. They search greedily
with no grammar. CTranslate2 scores only the pieces that can spell a label, as ours does.

With --mt5-size, the vocabulary gets unused rows up to mT5's. That is all that sets mT5-base's shape apart, so the
work is that of an mT5-base whose drafts are accepted as often as the default tagger's.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from contenders import install_peers, serve, take_turns

BASE, MAX_TOKENS, BATCH = "google/flan-t5-base", 256, 32


def zoo_engine(folder, precision):
    import zoo

    nlu = zoo.NLU.load(folder / "ours", device="cpu", precision=precision)
    return lambda texts: [found.intent for found in nlu(texts)]


def peer_model(folder):
    from safetensors.torch import load_file
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    model, weights = T5ForConditionalGeneration.from_pretrained(BASE), load_file(folder / "merged.safetensors")
    size = model.config.vocab_size = len(weights["lm_head.weight"])
    model.set_input_embeddings(torch.nn.Embedding(size, model.config.d_model))
    model.lm_head = torch.nn.Linear(model.config.d_model, size, bias=False)
    model.load_state_dict(weights, strict=False)
    return model, AutoTokenizer.from_pretrained(BASE)


def transformers_engine(folder):
    model, tokenizer = peer_model(folder)

    @torch.inference_mode()
    def tag(texts):
        ids = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=MAX_TOKENS)
        return [text.rpartition(" ")[2] for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    return tag


def ctranslate2_engine(folder, precision, workers):
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        os.environ["CT2_FORCE_CPU_ISA"] = "AVX512"  # it would choose AVX2, which is slower
    import ctranslate2
    from transformers import AutoTokenizer

    tokenizer, threads = AutoTokenizer.from_pretrained(BASE), torch.get_num_threads() // workers
    if not (path := folder / "ctranslate2").exists():
        for part in peer_model(folder):
            part.save_pretrained(folder / "merged")
        ctranslate2.converters.TransformersConverter(str(folder / "merged")).convert(str(path))
        pieces = tokenizer.convert_ids_to_tokens(json.loads((folder / "pieces.json").read_bytes()))
        (path / "vmap.txt").write_text(f"\t{' '.join(pieces)}\n", "utf-8")
    translator = ctranslate2.Translator(str(path), compute_type=precision, inter_threads=workers, intra_threads=threads)

    def tag(texts):
        sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
        options = {"beam_size": 1, "max_decoding_length": MAX_TOKENS, "use_vmap": True}
        results = translator.translate_batch(sources, max_batch_size=-(-len(texts) // workers), **options)
        return ["".join(result.hypotheses[0]).rpartition("▁")[2] for result in results]

    return tag


ENGINES = {
    "speech-zoo, int8": lambda folder: zoo_engine(folder, "int8"),
    "speech-zoo": lambda folder: zoo_engine(folder, "float32"),
    "transformers": transformers_engine,
    "CTranslate2": lambda folder: ctranslate2_engine(folder, "float32", 1),
    "CTranslate2, 2 workers": lambda folder: ctranslate2_engine(folder, "float32", 2),
    "CTranslate2, int8": lambda folder: ctranslate2_engine(folder, "int8", 1),
    "CTranslate2, int8, 2 workers": lambda folder: ctranslate2_engine(folder, "int8", 2),
}


def at_mt5_size(model):
    from zoo.models.t5 import MT5_BASE

    model.config = replace(model.config, vocabulary_size=(size := MT5_BASE.vocabulary_size))
    rows = torch.arange(size).clamp(max=model.output.out_features - 1)  # the last row is for no piece
    model.embedding = torch.nn.Embedding.from_pretrained(model.embedding.weight[rows])
    model.output.weight, model.output.out_features = torch.nn.Parameter(model.output.weight[rows]), size
    return model


def save_models(folder, mt5_size):
    """Write the weights under our names and theirs, and the labels' pieces. Gives the text rules."""
    from safetensors.torch import save_file

    import zoo
    from zoo.checkpoint.files import look_up
    from zoo.checkpoint.from_transformers.t5 import name_table
    from zoo.decoding.tags import LabelGrammar

    model = at_mt5_size(zoo.load("nlu-en-fr")) if mt5_size else zoo.load("nlu-en-fr")
    zoo.save(model, folder / "ours")
    table, grammar = name_table(model.config), LabelGrammar(model.tagging, model.tokenizer, model.config.end_id)
    save_file({look_up(name, table): x for name, x in model.state_dict().items()}, folder / "merged.safetensors")
    (folder / "pieces.json").write_text(json.dumps(grammar.among.tolist()))
    return model.tagging


def compare(folder, manifest, count, mt5_size):
    from zoo.tasks.meaning_evaluation import References

    tagging, rows = save_models(folder, mt5_size), list(References.read(manifest, None).texts())
    rows = rows[:: max(len(rows) // count, 1)][:count]
    texts = [tagging.prompt(tagging.parts(text.split())) for _, text in rows]
    columns = {
        "One sentence": [json.dumps([text]) for text in texts[:: len(texts) // 16]],
        f"A batch of {BATCH}": [json.dumps(texts[start : start + BATCH]) for start in range(0, len(texts), BATCH)],
    }
    alone, batches = columns.values()
    names = [name for name in ENGINES if not (mt5_size and "CTranslate2" in name)]
    times, answers, memory = take_turns("tagging.py", folder, names, batches[:1] + alone + batches)

    print(f"| Time (over ours in int8) | {' | '.join(columns)} | Intents right | Peak memory |\n" + "| --- " * 5 + "|")
    for name in names:
        means = [
            [sum(times[who, w] for w in own) / len(own) for who in (name, next(iter(ENGINES)))]
            for own in columns.values()
        ]
        found = (intent for batch in batches for intent in answers[name, batch])
        right = sum(intent == example.meaning.intent for intent, (example, _) in zip(found, rows, strict=True))
        cells = " | ".join(f"{1000 * seconds:,.0f} ms ({seconds / ours:.2f}x)" for seconds, ours in means)
        print(f"| {name} | {cells} | {right} of {len(rows)} | {memory[name]:.2f} GiB |")


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1] in ENGINES:
        serve(lambda: ENGINES[sys.argv[1]](Path(sys.argv[2])), json.loads)
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("manifest", help="one of MASSIVE's files")
        parser.add_argument("--count", type=int, default=128, help="sentences of its test set")
        parser.add_argument("--mt5-size", action="store_true")
        args = parser.parse_args()
        install_peers()
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), args.manifest, args.count, args.mt5_size)
