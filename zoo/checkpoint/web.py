"""Fetching a .nemo file by its address."""

import http.client
import re
import shutil
import urllib.request
from pathlib import Path

from ..errors import CheckpointError, reason


def is_address(name: str) -> bool:
    return re.fullmatch(r"https?://\S+\.nemo(\?\S*)?", name) is not None


def download(address: str, folder: Path) -> Path:
    from tqdm import tqdm  # which a copy that only loads our checkpoints can do without

    path = folder / "download.nemo"
    try:
        with (
            urllib.request.urlopen(address, timeout=60) as response,
            tqdm.wrapattr(response, "read", total=response.length, disable=None, leave=False) as shown,
            path.open("wb") as file,
        ):
            shutil.copyfileobj(shown, file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CheckpointError(f"{address}: cannot be downloaded: {reason(error)}") from error
    return path
