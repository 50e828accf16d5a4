"""Time full-size Conformer models beside NeMo on the CPU, and print the table.

NeMo saves the models, with random weights. Each contender has its own process and goes from samples in memory to
its answer, one clip at a time. SLU is made to write exactly 100 tokens, by banning the ones that end it.
"""

import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from contenders import HERE, Contender, install_peers, serve

NEMO = HERE / ".peers-nemo" / "bin" / "python"
REFERENCES, SAMPLE = HERE.parent / "tests" / "references", HERE.parent / "samples" / "command.wav"
TOKENS, END_IDS, ROUNDS = 100, [2, 3], 3
# The model, the seconds of audio, and the beam.
WORKLOADS = {
    "SLU, 3 s, beam 32": ("slu", 3, 32),
    "SLU, 3 s, beam 32, the search alone": ("search", 3, 32),
    "SLU, 3 s, greedy": ("slu", 3, 1),
    "LangID, 6 s": ("langid", 6, None),
    "LangID, 30 s": ("langid", 30, None),
    "CTC, 3 s": ("ctc", 3, None),
    "CTC, 15 s": ("ctc", 15, None),
}
OURS = {"speech-zoo": "float32", "speech-zoo, int8": "int8"}
FIRST_RESULT = """
import sys
from nemo.collections.asr import models
if sys.argv[1] == "ctc":
    answer = models.EncDecCTCModelBPE.restore_from(sys.argv[2]).transcribe([sys.argv[3]], verbose=False)[0].text
else:
    answer = models.EncDecSpeakerLabelModel.restore_from(sys.argv[2]).get_label(sys.argv[3])
print("source", answer, flush=True)
"""


def speech(folder, seconds):
    return np.resize(np.load(folder / "speech.npy"), seconds * 16_000)


def zoo_engine(folder, precision):
    import zoo

    kinds = {"slu": zoo.SLU, "langid": zoo.LangID, "ctc": zoo.ASR}
    tasks = {
        name: kind.load(folder / name / "model.nemo", device="cpu", precision=precision) for name, kind in kinds.items()
    }
    tasks["slu"].model.output.bias.data[END_IDS] = -1e4
    tasks["search"] = zoo.SLU(copy.copy(tasks["slu"].model))
    with torch.no_grad():
        memory = tasks["slu"].model.encode(torch.from_numpy(speech(folder, 3))[None])
    tasks["search"].model.encode = lambda *_: memory

    def run(model, samples, beam):
        options = {"beam": beam, "unconstrained": True, "max_tokens": TOKENS} if beam else {}
        result = tasks[model](samples, sample_rate=16_000, **options)
        return getattr(result, {"langid": "language", "ctc": "text"}.get(model, "raw"))

    return run


def nemo_engine(folder):
    """Its modules are called directly, which spares it the data loader of `transcribe`."""
    sys.path.insert(0, str(REFERENCES))
    from check_nemo import Original

    models = {name: Original(folder / name / "model.nemo") for name in ("slu", "langid", "ctc")}
    models["slu"].classifier.mlp.layer0.bias.data[END_IDS] = -1e4

    with torch.no_grad():
        memory = models["slu"].encode(torch.from_numpy(speech(folder, 3)))

    @torch.inference_mode()
    def run(name, samples, beam):
        model = models["slu" if name == "search" else name]
        encoded, frames = memory if name == "search" else model.encode(torch.from_numpy(samples))
        if beam:
            return model.tokenizer.decode(model.search(encoded, frames, beam, TOKENS + (beam == 1)))
        if name == "langid":
            return model.config.train_ds.labels[int(model.decoder(encoder_output=encoded, length=frames)[0].argmax())]
        classes, pieces = (
            model.decoder(encoder_output=encoded)[0, : frames[0]].argmax(-1),
            model.config.decoder.vocabulary,
        )
        text = "".join(pieces[i] for i in classes.unique_consecutive().tolist() if i not in (1, 2, 3, len(pieces)))
        return " ".join(text.replace("▁", " ").split())

    return run


def contend(name, folder):
    def build():
        run = nemo_engine(folder) if name == "NeMo" else zoo_engine(folder, OURS[name])
        return lambda inputs: run(*inputs)

    def load(workload):
        model, seconds, beam = WORKLOADS[workload]
        return model, speech(folder, seconds), beam

    serve(build, load)


def first_result(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        if not any("source" in line[:10] for line in process.stdout):
            sys.exit(f"{command} gave no answer")
        return time.perf_counter() - start


def compare(folder):
    import zoo

    os.environ["ZOO_CACHE"] = str(folder / "cache")
    subprocess.run([NEMO, REFERENCES / "make_nemo.py", "--full-size", folder], check=True, capture_output=True)
    np.save(folder / "speech.npy", zoo.audio.read(SAMPLE).numpy())
    contenders, times, answers = {}, defaultdict(list), defaultdict(set)
    for name in (*OURS, "NeMo"):
        contenders[name] = Contender("conformer.py", name, folder, NEMO)
        contenders[name].run("CTC, 3 s")
    # Contenders take turns, so that a machine whose speed drifts treats them alike.
    for workload in ROUNDS * list(WORKLOADS):
        for name, contender in contenders.items():
            time.sleep(0.3)  # the last one's threads spin for a while
            for _ in range(1 if "beam" in workload else 3):
                answer = contender.run(workload)
                times[workload, name].append(answer["seconds"])
                answers[workload].update([answer["texts"]] * (OURS.get(name) != "int8"))
    for contender in contenders.values():
        contender.process.communicate()

    for model, command in 3 * [("langid", "identify"), ("ctc", "transcribe")]:
        path, workload = folder / model / "model.nemo", f"Process start to first result, `zoo {command}`"
        ours = [sys.executable, "-m", "zoo", command, SAMPLE, f"--model={path}", "--device=cpu", "--format=jsonl"]
        for name, precision in OURS.items():
            times[workload, name].append(first_result([*ours, f"--precision={precision}"]))
        times[workload, "NeMo"].append(first_result([NEMO, "-c", FIRST_RESULT, model, path, SAMPLE]))

    print("\n| Median time (NeMo's over it) | float32 | int8 | NeMo | Same answer in float32 |\n" + "| --- " * 5 + "|")
    for workload in dict.fromkeys(workload for workload, _ in times):
        *ours, theirs = (statistics.median(times[workload, name]) for name in contenders)
        same = {0: "", 1: "Yes"}.get(len(answers[workload]), "No")
        cells = " | ".join(f"{seconds:.3f} s ({theirs / seconds:.2f}x)" for seconds in ours)
        print(f"| {workload} | {cells} | {theirs:.3f} s | {same} |")

    with torch.no_grad():
        waveform = torch.from_numpy(speech(folder, 6))[None]
        for model in ("langid", "ctc"):
            plain, rounded = (
                zoo.load(folder / model / "model.nemo", precision=p).encoder(waveform)[0] for p in OURS.values()
            )
            print(f"{model}: int8's error in the encoder's output is {(rounded - plain).norm() / plain.norm():.1%}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        contend(sys.argv[1], Path(sys.argv[2]))
    else:
        install_peers(NEMO, "nemo_peers.txt")
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch))
