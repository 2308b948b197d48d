"""From what the user typed to a local folder."""

import os
from collections.abc import Callable
from pathlib import Path

from forerun.checkpoints import hub
from forerun.errors import ModelError


def locate(
    name: str, revision: str | None, *, weights: bool, vet: Callable[[Path], object] | None = None
) -> Path:
    """`name` is a folder or a hub id. See `hub.fetch` for the rest."""
    if not name.strip():
        raise ModelError("the model's name is empty")
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return path
    if path.exists():
        raise ModelError(f"{name} is a file. Name the folder that holds config.json.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelError(f"the folder {name} does not exist")
    return hub.fetch(name, revision, weights=weights, vet=vet)
