"""One contender of wav2vec2.py, in a process of its own: `wav2vec2_engines.py NAME FOLDER`.

For each workload named on standard input, it turns the clips in FOLDER/<workload>.npz into text, and answers
with a line of JSON. Every contender goes from samples in memory to text on all the CPU's cores, in float32
unless its name says int8.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from contenders import serve

MODEL = "facebook/wav2vec2-base-960h"


def zoo_engine(packed, precision="float32"):
    import zoo

    asr = zoo.ASR.load(MODEL, device="cpu", precision=precision) if packed else zoo.ASR(zoo.load(MODEL))
    return lambda clips: [result.text for result in asr(clips, sample_rate=16_000)]


def peer(to_logits, batch_size=1):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL)

    def transcribe(clips):
        order, texts = sorted(range(len(clips)), key=lambda index: len(clips[index])), {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            inputs = processor([clips[i] for i in batch], sampling_rate=16_000, padding=True, return_tensors="np")
            texts.update(zip(batch, processor.batch_decode(to_logits(inputs.input_values).argmax(-1)), strict=True))
        return [texts[index] for index in range(len(clips))]

    return transcribe


def transformers_model():
    from transformers import AutoModelForCTC

    return AutoModelForCTC.from_pretrained(MODEL, attn_implementation="sdpa").eval()


def transformers_engine(batch_size=1, compiled=False):
    model = transformers_model()
    if compiled:
        model = torch.compile(model, dynamic=True, options={"freezing": True})
    return peer(torch.no_grad()(lambda values: model(torch.from_numpy(values)).logits), batch_size)


def onnx_engine(folder, fused=False, int8=False):
    """One clip at a time. Batches are slower here too, and leave its memory arena holding many gigabytes."""
    import onnxruntime

    path = folder / "model.onnx"
    if not path.exists():
        axes = {"values": {0: "batch", 1: "samples"}}
        example = (torch.randn(1, 16_000),)
        torch.onnx.export(transformers_model(), example, path, input_names=["values"], dynamic_axes=axes, dynamo=False)
    if fused:
        from onnxruntime.transformers.optimizer import optimize_model

        optimized = optimize_model(str(path), model_type="bert", num_heads=12, hidden_size=768)
        optimized.save_model_to_file(str(path := folder / "fused.onnx"))
    if int8:  # the matrix products only; its convolutions stay in float32
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        kinds, extra = ["MatMul", "Attention"], {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(path, path := folder / "int8.onnx", kinds, per_channel=True, extra_options=extra)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return peer(lambda values: session.run(None, {"values": values})[0])


ENGINES = {
    "speech-zoo": lambda folder: zoo_engine(packed=True),
    "speech-zoo, int8": lambda folder: zoo_engine(packed=True, precision="int8"),
    "speech-zoo, not packed": lambda folder: zoo_engine(packed=False),
    "transformers": lambda folder: transformers_engine(),
    "transformers, batch 8": lambda folder: transformers_engine(batch_size=8),
    "transformers, torch.compile": lambda folder: transformers_engine(compiled=True),
    "ONNX Runtime": lambda folder: onnx_engine(folder),
    "ONNX Runtime, fused": lambda folder: onnx_engine(folder, fused=True),
    "ONNX Runtime, int8": lambda folder: onnx_engine(folder, int8=True),
}


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    serve(lambda: ENGINES[name](folder), lambda workload: list(np.load(folder / f"{workload}.npz").values()))
