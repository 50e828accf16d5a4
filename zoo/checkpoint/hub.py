"""Fetching a checkpoint from the Hugging Face Hub. A model is `owner/name` or `owner/name@revision`."""

import re
from pathlib import Path

from ..errors import CheckpointError, reason
from .files import TAGGING
from .format import TOKEN_FILES
from .from_transformers import has_known_config
from .from_transformers.reading import SETTINGS_FILES, WEIGHT_FILES, shard_names


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", name) is not None


def version(snapshot: Path) -> str:
    """The commit, and how many settings files are there, as another program may have fetched only some."""
    return f"{snapshot.name}-{sum((snapshot / file).exists() for file in (*SETTINGS_FILES, TAGGING))}"


def downloaded_version(name: str) -> str | None:
    """The version in the Hub client's own cache, if there is one. Uses no network."""
    from huggingface_hub import try_to_load_from_cache

    repo, _, revision = name.partition("@")
    config = try_to_load_from_cache(repo, "config.json", revision=revision or None)
    return version(Path(config).parent) if isinstance(config, str) else None


def download(name: str) -> Path:
    """Fetch the settings and one form of the weights. The folder is named after the commit."""
    from huggingface_hub import snapshot_download

    def fetch(files: list[str], revision: str | None) -> Path:
        try:
            return Path(snapshot_download(repo, revision=revision, allow_patterns=files))
        except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
            raise CheckpointError(
                f"{name}: not a local folder, and cannot be downloaded from the Hugging Face Hub "
                f"(check the name, the network and your access): {reason(error.__cause__ or error)}"
            ) from error

    repo, _, revision = name.partition("@")
    folder = fetch([*SETTINGS_FILES, *TOKEN_FILES], revision or None)
    if not has_known_config(folder):
        return fetch(["*.nemo"], folder.name)
    fetch(list(WEIGHT_FILES[:2]), folder.name)
    if not any((folder / file).exists() for file in WEIGHT_FILES[:2]):
        fetch(list(WEIGHT_FILES[2:]), folder.name)
    weights = next((folder / file for file in WEIGHT_FILES if (folder / file).exists()), None)
    if weights is not None and weights.suffix == ".json":
        fetch(shard_names(weights), folder.name)
    return folder
