"""Time full-size models with random weights on a CUDA GPU, beside transformers, which must be installed.

The tagger is made to write the tags of MASSIVE's test sentences, so its drafts are accepted as a right answer's are.
transformers writes as many tokens. SLU is made to write exactly 100, by banning the ones that end it.
"""

import argparse
import json
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers

import zoo
from zoo.models import conformer, heads, hubert, t5, transformer
from zoo.tasks.meaning_evaluation import References
from zoo.vocabulary import Vocabulary

ROOT = Path(__file__).parent.parent
PRECISIONS = ("float32", "float16", "bfloat16")


def milliseconds(call, inputs, rounds=5):
    """The mean over the inputs, in the median round, after two rounds that are not timed."""
    times = []
    for _ in range(2 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for each in inputs:
            call(each)
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start) / len(inputs))
    return statistics.median(times[2:])


def table(title, columns, engines, rounds=5):
    """Each engine is a name, and a function that builds it."""
    print(f"\n| {title} | {' | '.join(columns)} | Peak memory |\n" + "| --- " * (len(columns) + 2) + "|")
    for name, build in engines.items():
        call = build()
        torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        cells = " | ".join(f"{milliseconds(call, inputs, rounds):,.2f} ms" for inputs in columns.values())
        print(f"| {name} | {cells} | {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB |", flush=True)
        del call


def ours(build, precision):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return zoo.runtime.pack(zoo.runtime.place(build(), "cuda", precision))


def theirs(kind, config, precision):
    with torch.device("cuda"):
        return kind(config).to(getattr(torch, precision)).eval()


def speech(seconds, count=1):
    clip = zoo.audio.read(ROOT / "samples" / "command.wav").numpy()
    return [np.resize(np.roll(clip, 997 * row), int(seconds * 16_000)) for row in range(count)]


def hubert_ctc():
    return heads.CTC(hubert.Hubert(), Vocabulary(("<pad>", "|", *"abcdefghijklmnopqrstuvwxyz'.,?"), 0, "|"))


def hubert_base(args):
    def peer(precision, mode=None):
        model = theirs(transformers.HubertForCTC, transformers.HubertConfig(), precision)
        call = torch.compile(model, mode=mode, dynamic=False) if mode else model
        return lambda waveform: call(waveform.to(model.dtype))

    clips = {"One clip of 3 s": speech(3), "64 clips of 10 s": speech(10, 64)}
    engines = {f"speech-zoo, {p}": lambda p=p: ours(hubert_ctc, p) for p in PRECISIONS}
    engines |= {f"transformers, {p}": lambda p=p: peer(p) for p in PRECISIONS}
    if args.compile:
        engines["speech-zoo, float16, compiled"] = lambda: torch.compile(
            zoo.runtime.unpack(ours(hubert_ctc, "float16")), mode="reduce-overhead", dynamic=False, fullgraph=True
        )
        engines["transformers, float16, compiled"] = lambda: peer("float16", "reduce-overhead")
    batches = {name: [torch.from_numpy(np.stack(rows)).cuda()] * 3 for name, rows in clips.items()}
    table("HuBERT Base, samples to logits on the GPU", batches, engines)

    def asr(precision):
        task = zoo.ASR(ours(hubert_ctc, precision))
        task.model.output.bias.data[0] = 1.0  # most frames of speech are blank
        return lambda rows: task(rows, sample_rate=16_000)

    table("`zoo.ASR`, arrays to text", {name: [rows] for name, rows in clips.items()}, {
        p: lambda p=p: asr(p) for p in PRECISIONS[:2]
    })  # fmt: skip


@dataclass(frozen=True)
class Dictated:
    """Allows only the given ids, while the tagger's own grammar makes the guesses."""

    place: object
    ids: tuple

    def allowed(self):
        self.place.allowed()  # for its cost
        return np.array(self.ids[:1])

    def after(self, token):
        return Dictated(self.place.after(token), self.ids[1:])

    def guess(self):
        return self.place.guess()


class DictatedNLU(zoo.NLU):
    """Takes pairs of a text and the ids to write."""

    def _plan(self, grammar, given):
        query = super()._plan(grammar, given[0])
        return replace(query, request=replace(query.request, constraint=Dictated(query.request.constraint, given[1])))

    def _searched(self, options, *others):
        return super()._searched(replace(options, rescue_beam=0), *others)


def shipped_tagging():
    """The default tagger's tokenizer and labels, without its weights."""
    folder = ROOT / "checkpoints" / "nlu-en-fr"
    tagging = zoo.Tagging(**json.loads((folder / "tagging.json").read_bytes()))
    return zoo.tokenizer.Tokenizer((folder / "tokenizer.model").read_bytes()), tagging


def mt5(precision):
    tokenizer, tagging = shipped_tagging()
    model = ours(lambda: t5.T5(t5.MT5_BASE, tokenizer), precision)
    model.tagging = tagging
    return DictatedNLU(model)


def tagged_sentences(path, count):
    (tokenizer, tagging), rows, pairs = shipped_tagging(), References.read(path).texts(), []
    for example, text in rows[:: len(rows) // count][:count]:
        _, target = tagging.example(text.split(), example.meaning.tags, example.meaning.intent)
        pairs.append((text, (*tokenizer.encode(target), 1)))
    return pairs


def tagging(args):
    (tokenizer, rules), pairs = shipped_tagging(), tagged_sentences(args.massive, 128)

    def peer(precision):
        sizes = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_decoder_layers": 12, "num_heads": 12}
        model = theirs(transformers.MT5ForConditionalGeneration, transformers.MT5Config(**sizes), precision)

        def tag(batch):
            rows = [torch.tensor([*tokenizer.encode(rules.prefix + text), 1]) for text, _ in batch]
            ids, count = torch.nn.utils.rnn.pad_sequence(rows, True).cuda(), max(len(ids) for _, ids in batch)
            return model.generate(ids, attention_mask=ids > 0, min_new_tokens=count, max_new_tokens=count).tolist()

        return tag

    columns = {"One sentence": [[pair] for pair in pairs[::16]], "A batch of 64": [pairs[:64], pairs[64:]]}
    tokens = [np.mean([max(len(ids) for _, ids in batch) for batch in batches]) for batches in columns.values()]
    engines = {f"speech-zoo, {p}": lambda p=p: mt5(p) for p in PRECISIONS}
    table("mT5-base, text to tags (longest: {:.0f} and {:.0f} tokens)".format(*tokens), columns, engines)
    table("The same", columns, {f"transformers, {p}": lambda p=p: peer(p) for p in PRECISIONS[::2]}, rounds=1)


def conformer_slu(precision):
    tokenizer = zoo.load(ROOT / "tests" / "references" / "nemo_slu" / "model.nemo").tokenizer
    encoder, decoder = replace(conformer.LARGE, depth=17), transformer.TransformerConfig()
    model = ours(lambda: heads.Seq2Seq(conformer.Conformer(encoder), decoder, tokenizer), precision)
    model.output.bias.data[[2, 3]] = -1e4
    return zoo.SLU(model)


def slu(args):
    def engine(precision, packed=True):
        task, options = conformer_slu(precision), {"sample_rate": 16_000, "unconstrained": True, "max_tokens": 100}
        if not packed:
            zoo.runtime.unpack(task.model)
        return lambda beam: task(clip, beam=beam, **options)

    (clip,), engines = speech(3), {p: lambda p=p: engine(p) for p in PRECISIONS[:2]}
    engines["float16, not packed"] = lambda: engine("float16", packed=False)
    table("Conformer SLU, 3 s and 100 tokens", {"Beam 32": [32], "Greedy": [1]}, engines)


if __name__ == "__main__":
    parts = {"hubert": hubert_base, "tagging": tagging, "slu": slu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("massive", help="MASSIVE's English file")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--compile", action="store_true", help="also with torch.compile, which takes some minutes")
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", f"transformers {transformers.__version__}")
    with torch.no_grad():
        for part in args.only:
            parts[part](args)
