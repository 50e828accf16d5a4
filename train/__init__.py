"""Training and fine-tuning for the models of `zoo`: one loop, and a short recipe for each system."""

import os
from typing import Any

from .settings import resolve

__all__ = ["train"]


def train(
    recipe: str,
    output: str | os.PathLike[str],
    *,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Do what `zoo-train` does, with its options as keywords. Returns the saved model's steps and dev metrics."""
    from .run import run  # here, as `zoo-train --help` should not wait for torch

    return run(recipe, resolve(recipe, preset, config, options), output)
