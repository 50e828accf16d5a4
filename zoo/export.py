"""A model as one graph from the waveform to its output, for any batch size and length: `torch.export` and ONNX."""

import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import runtime
from .checkpoint.files import STAGING
from .errors import CheckpointError, OptionError
from .models.heads import CTC, Classifier
from .models.whisper import Whisper
from .tasks.features import Features
from .tasks.langid import LangID
from .tasks.task import evaluating
from .tasks.whisper_prompts import Prompts, full_scale
from .testing import first_difference

GRAPH, DESCRIPTION = "model.onnx", "model.json"
MIN_FRAMES = 8
TOLERANCE = 1e-3  # as a share of the largest output


class Graph(nn.Module):
    """Samples [B, N] and their lengths [B] -> a tensor for each name in `outputs`."""

    def __init__(self, model: Any, task: str | None = None, layers: Iterable[int] | None = None) -> None:
        super().__init__()
        natural = "asr" if isinstance(model, CTC) else "langid" if isinstance(model, Classifier | Whisper) else None
        self.task = task or ("features" if layers is not None else natural) or "features"
        if self.task not in (natural, "features"):
            allowed = f"{natural} or features" if natural else "features"
            raise OptionError(f"a {type(model).__name__} is exported for {allowed}, not for {task}")
        if layers is not None and self.task != "features":
            raise OptionError("layers are for the task features")

        self.model, self.layers, self.classes = model, None, dict[str, Any]()  # `classes` names what the logits score
        if self.task == "features":
            features = Features(model, layers)
            self.model, self.layers, self.outputs = features.model, features.layers, [*features.names, "frames"]
        elif self.task == "asr":
            self.outputs, self.classes = ["logits", "frames"], {"vocabulary": asdict(model.vocabulary)}
        else:
            self.outputs, self.classes = ["logits"], {"labels": LangID(model).languages}
        self.encoder = getattr(model, "encoder", model)

    def forward(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        # Tracing takes every size to be 2 or more. Padding makes that true of the frames, and changes none of them.
        waveform = F.pad(waveform, (0, torch.sym_max(MIN_FRAMES * self.encoder.hop - waveform.shape[1], 0)))
        if isinstance(self.model, Whisper):
            return (Prompts(self.model).glance(full_scale(waveform), lengths).languages,)
        if self.layers is not None:
            states, frames = self.model.hidden_states(waveform, lengths, layers=self.layers)
            return *states.values(), frames
        output = self.model(waveform, lengths)
        return (output,) if self.task == "langid" else output

    def description(self) -> dict[str, Any]:
        encoder = self.encoder
        sizes = {
            "sample_rate": encoder.sample_rate,
            "hop": encoder.hop,
            "max_samples": getattr(encoder, "max_samples", None),
        }
        return {"task": self.task, "outputs": self.outputs, **sizes, **self.classes}

    def example(self, *seconds: float) -> tuple[Tensor, Tensor]:
        """Noise of these lengths, as far as they fit."""
        most = getattr(self.encoder, "max_samples", None)
        lengths = (torch.tensor(seconds) * self.encoder.sample_rate).long().clamp(0, most)
        waveform = torch.randn(len(lengths), int(lengths.max()), generator=torch.Generator().manual_seed(0)) / 10
        return waveform, lengths


def program(
    model: nn.Module, *, task: str | None = None, layers: Iterable[int] | None = None
) -> torch.export.ExportedProgram:
    """The graph of a float32 model on the CPU, which is unpacked first. The task is asr, langid or features."""
    return _traced(Graph(model, task, layers))


def to_onnx(
    model: nn.Module, folder: str | os.PathLike[str], *, task: str | None = None, layers: Iterable[int] | None = None
) -> None:
    """Write that graph and its description, once ONNX Runtime agrees with the model at another shape."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise OptionError(f"export to ONNX needs {missing[0]}: install speech-zoo with its extra [export]")
    graph, folder = Graph(model, task, layers), Path(folder).expanduser()
    if taken := [name for name in (GRAPH, f"{GRAPH}.data", DESCRIPTION) if (folder / name).exists()]:
        raise CheckpointError(f"{folder}: already holds {taken[0]}; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as staging:
        with torch.no_grad():  # as in tracing, or attention would be laid out in another way
            converted = torch.onnx.export(_traced(graph), output_names=graph.outputs, verbose=False)
        assert converted is not None
        converted.save(Path(staging, GRAPH))
        _check(graph, Path(staging, GRAPH), folder)
        Path(staging, DESCRIPTION).write_text(json.dumps(graph.description(), ensure_ascii=False) + "\n", "utf-8")
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == GRAPH):  # the graph comes last
            path.rename(folder / path.name)


def _traced(graph: Graph) -> torch.export.ExportedProgram:
    free = torch.export.Dim.DYNAMIC
    with evaluating(runtime.unpack(graph)), torch.no_grad():
        return torch.export.export(graph, graph.example(1.5, 1.0), dynamic_shapes=({0: free, 1: free}, {0: free}))


def _check(graph: Graph, path: Path, folder: Path) -> None:
    """A module of the user's may have a branch on the shape, of which the graph holds only one side."""
    from onnxruntime import InferenceSession

    waveform, lengths = graph.example(0.7, 2.31, 1.2)
    outputs = InferenceSession(path).run(None, {"waveform": waveform.numpy(), "lengths": lengths.numpy()})
    with evaluating(graph), torch.no_grad():
        for name, found, expected in zip(graph.outputs, outputs, graph(waveform, lengths), strict=True):
            atol = TOLERANCE * float(expected.abs().max())
            if difference := first_difference({name: torch.from_numpy(found)}, {name: expected}, atol=atol):
                raise CheckpointError(f"{folder}: not written, as ONNX Runtime's {name} differ: {difference.detail}")
