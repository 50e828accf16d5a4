"""Reading the files of a checkpoint, ours or foreign, with errors that name them."""

import json
import typing
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError, reason

Config = TypeVar("Config")

MAX_JSON_BYTES = 64 << 20
MAX_LAYERS = 1000


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: cannot be read as JSON: {reason(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}: holds a {type(content).__name__}, not a JSON object")
    return content


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, as views of the mapped file, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(f"{path}: missing, damaged or a Git LFS pointer: {reason(error)}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a pickle that holds nothing but named tensors. Neither can run code."""
    if path.suffix == ".safetensors":
        return read_safetensors(path)[0]
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"{path}: missing, damaged, a Git LFS pointer, or more than plain tensors") from error
    if not isinstance(content, dict) or not all(type(k) is str and isinstance(v, Tensor) for k, v in content.items()):
        raise CheckpointError(f"{path}: not a flat dictionary of tensors")
    return content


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


def some(names: list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def make_config(kind: type[Config], values: Any, where: Path, spelled: Mapping[str, str] | None = None) -> Config:
    """Fill a dataclass from JSON values. `spelled` has the file's own names for the fields, for messages."""
    if not isinstance(values, dict):
        raise CheckpointError(f"{where}: the options of {kind.__name__} are missing")
    types = {field.name: field.type for field in fields(kind)}  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in types:
            raise CheckpointError(f"{where}: unknown option {name!r}")
        too_deep = name in ("depth", "interface_layers") and isinstance(value, int) and value > MAX_LAYERS
        if too_deep or not _fits(value, types[name]):
            raise CheckpointError(f"{where}: {(spelled or {}).get(name, name)} = {value!r:.80} is not supported")
    try:
        return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{where}: {error}") from error


def _fits(value: Any, kind: Any) -> bool:
    if typing.get_origin(kind) is Literal:
        return value in typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        return isinstance(value, list | tuple) and all(_fits(item, typing.get_args(kind)[0]) for item in value)
    if kind is float:  # every one is a probability or an epsilon
        return type(value) in (int, float) and 0 <= value <= 1
    return type(value) is kind and (kind is not int or 0 <= value < 2**24)
