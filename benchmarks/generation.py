"""Time greedy generation with flan-t5-base beside transformers and CTranslate2, and print the table.

Every contender goes from text to text, in float32, on all the CPU's cores, in a process of its own.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from contenders import HERE, Contender, install_peers, serve

MODEL, MAX_TOKENS, ROUNDS = "google/flan-t5-base", 48, 5


def workloads():
    """Each is a list of batches."""
    rows = (HERE.parent / "tests" / "references" / "t5_generations.jsonl").read_text("utf-8").splitlines()
    prompts = [json.loads(row)["prompt"] for row in rows]
    mixed, translations = prompts[5::12][:16], prompts[40:56]
    return {
        "batch 1, mixed": [[prompt] for prompt in mixed],
        "batch 1, translation": [[prompt] for prompt in translations[:8]],
        "batch 16, mixed": [mixed],
        "batch 16, translation": [translations],
        "batch 16, copies": [16 * [prompts[20]]],
    }


def zoo_engine():
    import zoo

    generate = zoo.Generator.load(MODEL, device="cpu")
    return lambda batch: [result.text for result in generate(batch, max_tokens=MAX_TOKENS)]


def spelled(tokenizer, ids):
    """With sentinels and <unk>, as ours are."""
    return "".join(tokenizer.convert_ids_to_tokens([token for token in ids if token > 1]))


def transformers_engine():
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), T5ForConditionalGeneration.from_pretrained(MODEL)

    @torch.inference_mode()
    def generate(batch):
        outputs = model.generate(**tokenizer(batch, padding=True, return_tensors="pt"), max_new_tokens=MAX_TOKENS)
        return [spelled(tokenizer, ids) for ids in outputs.tolist()]

    return generate


def ctranslate2_engine(folder, workers):
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        os.environ["CT2_FORCE_CPU_ISA"] = "AVX512"  # it would choose AVX2, which is slower
    import ctranslate2
    from transformers import AutoTokenizer

    if not (path := folder / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(MODEL).convert(str(path))
    tokenizer, threads = AutoTokenizer.from_pretrained(MODEL), torch.get_num_threads() // workers
    translator = ctranslate2.Translator(str(path), compute_type="float32", inter_threads=workers, intra_threads=threads)

    def generate(batch):
        sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(batch).input_ids]
        options = {"beam_size": 1, "min_decoding_length": 0, "max_decoding_length": MAX_TOKENS}
        results = translator.translate_batch(sources, max_batch_size=-(-len(batch) // workers), **options)
        return ["".join(result.hypotheses[0]) for result in results]

    return generate


ENGINES = {
    "speech-zoo": lambda folder: zoo_engine(),
    "transformers": lambda folder: transformers_engine(),
    "CTranslate2": lambda folder: ctranslate2_engine(folder, workers=1),
    "CTranslate2, 2 workers": lambda folder: ctranslate2_engine(folder, workers=2),
}


def contend(name, folder):
    def build():
        engine = ENGINES[name](folder)
        return lambda batch: ["".join(text.replace("▁", " ").split()) for text in engine(batch)]

    serve(build, json.loads)


def compare(folder):
    work, contenders = workloads(), {}
    for name in ENGINES:
        contenders[name] = Contender("generation.py", name, folder)
        contenders[name].run(json.dumps(work["batch 16, mixed"][0]))

    times, texts = defaultdict(list), defaultdict(dict)
    # Contenders take turns at each batch, so that a machine whose speed drifts treats them alike.
    for workload, batches in ROUNDS * list(work.items()):
        for number, batch in enumerate(batches):
            for name, contender in contenders.items():
                time.sleep(0.1)  # the last one's threads spin for a while
                answer = contender.run(json.dumps(batch))
                times[name, workload, number].append(answer["seconds"])
                texts[name].update(zip(batch, answer["texts"], strict=True))
    for contender in contenders.values():
        contender.process.communicate()

    def seconds(name, workload):
        return statistics.mean(statistics.median(times[name, workload, n]) for n in range(len(work[workload])))

    print(
        "\n| Time for a batch (and over ours) | " + " | ".join(ENGINES) + " |\n" + "| --- " * (len(ENGINES) + 1) + "|"
    )
    for w in work:
        cells = (f"{seconds(name, w):.3f} s ({seconds(name, w) / seconds('speech-zoo', w):.2f}x)" for name in ENGINES)
        print(f"| {w} | {' | '.join(cells)} |")
    same = (sum(text == texts["transformers"][prompt] for prompt, text in texts[name].items()) for name in ENGINES)
    print("| Same text as transformers | " + " | ".join(f"{n} of {len(texts['transformers'])}" for n in same) + " |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        contend(sys.argv[1], Path(sys.argv[2]))
    else:
        install_peers()
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch))
