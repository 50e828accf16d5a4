"""The files of a checkpoint, ours or foreign, with errors that name them."""

import json
import math
import os
import re
import shutil
import stat
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import CheckpointError, reason
from ..models.heads import Seq2Seq
from ..models.mu2slam import Mu2SLAM
from ..models.t5 import T5
from ..models.whisper import Whisper
from ..tokenizer import Tokenizer

TAGGING = "tagging.json"  # ours, but it may also be put beside a foreign checkpoint's files
STAGING = ".saving-"  # starts the name of a folder for files that are not yet whole

MAX_FILE_BYTES = 64 << 20  # for all but the weights
MAX_LAYERS = 1000
# Sizes that no tensor's shape vouches for, but that set how much memory a call takes.
MAX_SIZES = {"sample_rate": 768_000, "window": 8192, "window_hop": 8192, "pad_to": 1024, "subsampling": 1024}
MAX_STRIDE = 1 << 16  # of all the convolutions together
LARGE_TENSOR_BYTES = 32 << 20


def read_bytes(path: Path) -> bytes:
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):  # a device or a pipe may never end
            raise CheckpointError(f"{path}: is not a file")
        if status.st_size > MAX_FILE_BYTES:
            raise CheckpointError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{path}: cannot be read: {reason(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        content = json.loads(data)
    except (ValueError, MemoryError, RecursionError) as error:
        raise CheckpointError(f"{path}: cannot be read as JSON: {reason(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}: holds a {type(content).__name__}, not a JSON object")
    return content


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, as views of the mapped file, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        # A mapping's pages stay resident while any view of it lives, so the two largest tensors get their own.
        for name in sorted(tensors, key=lambda name: -tensors[name].nbytes)[:2]:
            if tensors[name].nbytes > LARGE_TENSOR_BYTES:
                with safe_open(path, "pt") as file:
                    tensors[name] = file.get_tensor(name)
        return tensors, metadata or {}
    except (OSError, MemoryError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(f"{path}: missing, damaged or a Git LFS pointer: {reason(error)}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a pickle that holds nothing but named tensors. Neither can run code."""
    return read_safetensors(path)[0] if path.suffix == ".safetensors" else unpickle_tensors(path, path)


def unpickle_tensors(file: Path | IO[bytes], path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"{path}: missing, damaged, a Git LFS pointer, or more than plain tensors") from error
    if not isinstance(content, dict) or not all(type(k) is str and isinstance(v, Tensor) for k, v in content.items()):
        raise CheckpointError(f"{path}: not a flat dictionary of tensors")
    return content


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which then takes the place of `path`: the file appears whole or not at all."""
    # A rerun comes to the same name, and so clears away what a killed run left.
    staging = path.with_name(f"{STAGING}{zlib.crc32(os.fsencode(path.name)):x}-{os.environ.get('RANK', 0)}")
    staging.mkdir(parents=True, exist_ok=True)
    try:
        (partial := staging / path.name).touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors makes its files private
        partial.replace(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


class _NoInitialisation(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules built within are skeletons on the meta device.

    Even there, random values cost half a second: torch imports sympy for them.
    """
    with torch.device("meta"), _NoInitialisation():
        yield


def tied_embedding(model: nn.Module) -> str | None:
    """The name of the embedding's weight, if the output layer shares it."""
    if not isinstance(model, T5 | Whisper | Seq2Seq | Mu2SLAM):
        return None
    name = "embedding" if isinstance(model, T5) else "decoder.embedding"
    shared = getattr(model.output, "weight", None) is getattr(attrgetter(name)(model), "weight", model)
    return f"{name}.weight" if shared else None


def stored_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, less an output layer that is the embedding."""
    weights = model.state_dict()
    if tied_embedding(model):
        del weights["output.weight"]
    return weights


def assign_weights(model: nn.Module, weights: Mapping[str, Tensor], *, copy: bool = False) -> None:
    """The reverse of `stored_weights`. The tensors become the model's own, unless they are to be copied."""
    if embedding := tied_embedding(model):
        shared = nn.Parameter(weights[embedding])
        weights = {**weights, embedding: shared, "output.weight": shared}
    model.load_state_dict(weights, assign=not copy)


def assign_renamed(
    model: nn.Module, tensors: Mapping[str, Tensor], their_name: Callable[[str], str], where: Path
) -> None:
    """Give a model another format's tensors, all of which must fit. `their_name` says what it calls each of ours."""
    skeleton = stored_weights(model)
    names = {ours: their_name(ours) for ours in skeleton}
    check_tensors(tensors, {names[ours]: tensor for ours, tensor in skeleton.items()}, where)
    assign_weights(model, {ours: tensors[theirs] for ours, theirs in names.items()})


def check_tensors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], where: Path) -> None:
    """Insist on exactly the expected names and shapes."""
    problems = {
        "missing": [name for name in expected if name not in found],
        "unknown": [name for name in found if name not in expected],
        "misshapen": [
            f"{name} is {_shape(found[name])}, not {_shape(tensor)}"
            for name, tensor in expected.items()
            if name in found
            and (found[name].shape != tensor.shape or found[name].is_floating_point() != tensor.is_floating_point())
        ],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind} tensors: {some(names)}" for kind, names in problems.items() if names)
        raise CheckpointError(f"{where}: the weights do not fit the config: {listed}")


def look_up(ours: str, table: Mapping[str, str]) -> str:
    """Their name for a tensor, from a table of tensors and modules in which # stands for a layer's index."""
    index = re.search(r"\d+|$", ours)[0]  # type: ignore[index]
    pattern = re.sub(r"\d+", "#", ours)
    module, _, tensor = pattern.rpartition(".")
    return (table.get(pattern) or f"{table[module]}.{tensor}").replace("#", index)


def some(names: list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def make_config[Config](
    kind: type[Config], values: Any, where: Path, spelled: Mapping[str, str] | None = None
) -> Config:
    """Fill a dataclass from JSON values. `spelled` has the file's own names for the fields, for messages."""
    if not isinstance(values, dict):
        raise CheckpointError(f"{where}: the options of {kind.__name__} are missing")
    types = {field.name: field.type for field in fields(kind)}  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in types:
            raise CheckpointError(f"{where}: unknown option {name!r}")
        if not _fits(value, types[name]) or _is_absurd(name, value):
            raise CheckpointError(f"{where}: {(spelled or {}).get(name, name)} = {value!r:.80} is not supported")
    try:
        return kind(**{name: _frozen(value) for name, value in values.items()})
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{where}: {error}") from error


def make_labels(labels: Any, where: Path) -> tuple[str, ...]:
    if not labels or not _fits(labels, tuple[str, ...]) or len(set(labels)) < len(labels):
        raise CheckpointError(f"{where}: the labels are not a list of different strings")
    return tuple(labels)


def make_tokenizer(model: bytes, settings: dict[str, Any], where: Path, vocabulary_size: int = 2**24) -> Tokenizer:
    added = settings.get("added", {})
    if not isinstance(added, dict) or not all(text and _fits(token, int) for text, token in added.items()):
        raise CheckpointError(f"{where}: the added tokens are not a table of texts and ids")
    try:
        tokenizer = Tokenizer(model, added, settings.get("whole_words", ()))
    except (RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{where}: not a SentencePiece model: damaged, or a Git LFS pointer") from error
    if len(tokenizer) > vocabulary_size:
        raise CheckpointError(f"{where}: has {len(tokenizer)} tokens, but the model has only {vocabulary_size}")
    return tokenizer


def _is_absurd(name: str, value: Any) -> bool:
    if name == "conv_strides":
        return len(value) > MAX_LAYERS or math.prod(value) > MAX_STRIDE
    limit = MAX_LAYERS if name.endswith(("depth", "layers")) else MAX_SIZES.get(name)
    return limit is not None and value > limit


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _fits(value: Any, kind: Any) -> bool:
    if kind is str:  # first, as a vocabulary has very many
        return type(value) is str
    if typing.get_origin(kind) is Literal:
        return value in typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        item_kind = typing.get_args(kind)[0]
        return isinstance(value, list | tuple) and all(_fits(item, item_kind) for item in value)
    if kind is float:  # every one is a probability or an epsilon
        return type(value) in (int, float) and 0 <= value <= 1
    return type(value) is kind and (kind is not int or 0 <= value < 2**24)
