"""Finds and opens the checkpoint that a user's name for a model means."""

import os
from pathlib import Path

from forerun.checkpoints import hub
from forerun.checkpoints.adapter import ADAPTER_WEIGHTS
from forerun.checkpoints.download import DEFINING_FILES, HubAccess, Vet, Wanted
from forerun.checkpoints.folder import WEIGHT_FILES, ConfigOnly, Folder
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.gguf.choices import choose, names_in
from forerun.checkpoints.presharded import Presharded, rank_files
from forerun.checkpoints.source import Checkpoint
from forerun.errors import ModelError


def locate(
    name: str,
    revision: str | None,
    *,
    weights: bool,
    vet: Vet | None = None,
    access: HubAccess | None = None,
) -> Path:
    """Returns a folder, or a file that should be GGUF.

    `name` is a path or a hub id. `:TAG` after a folder or an id picks one of its GGUF files.
    `hub.fetch` explains the rest.
    """
    if not name.strip():
        raise ModelError("the model's name is empty")
    path, tag = Path(os.path.expanduser(name)), None
    if ":" in path.name and not os.path.exists(path):
        name, _, tag = name.rpartition(":")
        path = Path(os.path.expanduser(name))
    if path.is_file() and tag is None:
        return path
    if path.is_dir():
        own_files = (*(WEIGHT_FILES if weights else DEFINING_FILES), *ADAPTER_WEIGHTS)
        if tag is None and any((path / each).is_file() for each in own_files):
            return path
        choices = names_in(path)
        return path / choose(name, choices, tag or "")[0] if choices or tag else path
    if path.exists():
        raise ModelError(
            f"{name} is not a {'folder or a regular file' if tag is None else 'folder'}"
        )
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    if is_path or name.lower().endswith(".gguf"):
        raise ModelError(f"the file or folder {name} does not exist")
    return hub.fetch(Wanted(name, revision, weights, tag), access or HubAccess(), vet)


def open_checkpoint(path: Path, *, weights: bool) -> Checkpoint:
    if path.is_file():
        return GgufCheckpoint(path)
    if weights and rank_files(path)[0] and not any((path / n).is_file() for n in WEIGHT_FILES):
        return Presharded(path)
    return Folder(path) if weights else ConfigOnly(path)
