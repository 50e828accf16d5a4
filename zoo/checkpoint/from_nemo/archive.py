"""A .nemo file: a tar, plain or gzip. Its members are read into memory, so nothing is unpacked."""

import io
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from ...errors import CheckpointError, reason
from ..files import MAX_FILE_BYTES, unpickle_tensors

CONFIG, WEIGHTS = "model_config.yaml", "model_weights.ckpt"
MAX_CONFIG_BYTES, MAX_WEIGHTS_BYTES, MAX_MEMBERS = 8 << 20, 16 << 30, 200


@dataclass(frozen=True)
class Archive:
    path: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    tokenizers: dict[str, bytes]
    """SentencePiece models, by the name of their member."""


def read(path: Path) -> Archive:
    import yaml

    members = _members(path)
    if missing := [name for name in (CONFIG, WEIGHTS) if name not in members]:
        raise CheckpointError(f"{path}: has no {missing[0]}, so it is not a whole NeMo model")
    try:
        text = members.pop(CONFIG)
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
            raise ValueError("it has aliases, which NeMo does not write")
        config = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: its {CONFIG} is not plain YAML: {reason(error)}") from error
    if not isinstance(config, dict):
        raise CheckpointError(f"{path}: its {CONFIG} is not a table of options")
    return Archive(path, config, unpickle_tensors(io.BytesIO(members.pop(WEIGHTS)), path / WEIGHTS), members)


def _members(path: Path) -> dict[str, bytes]:
    members = {}
    try:
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                name = PurePosixPath(member.name).name
                limit = {CONFIG: MAX_CONFIG_BYTES, WEIGHTS: MAX_WEIGHTS_BYTES}.get(name, MAX_FILE_BYTES)
                if count == MAX_MEMBERS:
                    raise CheckpointError(f"{path}: has more than the limit of {MAX_MEMBERS} members")
                if member.isfile() and (name in (CONFIG, WEIGHTS) or name.endswith(".model")):
                    if member.size > limit:
                        raise CheckpointError(f"{path}: its {name} is larger than the limit of {limit >> 20} MiB")
                    file: Any = archive.extractfile(member)
                    if name == WEIGHTS and not file.peek(2).startswith((b"PK", b"\x80")):  # a zip, or an old pickle
                        raise CheckpointError(f"{path}: its {name} is damaged")
                    members[name] = file.read()
    except (OSError, EOFError, MemoryError, tarfile.TarError, zlib.error) as error:
        cause = reason(error) if isinstance(error, OSError | MemoryError) else "damaged, cut short or a Git LFS pointer"
        raise CheckpointError(f"{path}: cannot be read as a .nemo file: {cause}") from error
    return members
