"""Finds and opens the checkpoint that a user's name for a model means."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from forerun.checkpoints import hub
from forerun.checkpoints.adapter import ADAPTER_WEIGHTS
from forerun.checkpoints.download import DEFINING_FILES, DownloadSpec, HubAccess, Vet
from forerun.checkpoints.folder import ConfigOnly, Folder
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.gguf.choices import choose_in_folder, names_in
from forerun.checkpoints.presharded import Presharded, rank_files
from forerun.checkpoints.source import Checkpoint
from forerun.checkpoints.weight_files import WEIGHT_FILES, weight_files
from forerun.errors import ModelError
from forerun.models import family_of

# This is the address of a repository's page, folder or file, or Ollama's name for a repository.
HUB_LINK = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)"
    r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?::(?P<tag>[^?#]*)|/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]*))?|/)?"
    r"(?:[?#].*)?",
    re.IGNORECASE,
)


def locate(
    name: str,
    revision: str | None,
    *,
    weights: bool,
    vet: Vet | None = None,
    access: HubAccess | None = None,
) -> Path:
    """Returns a folder, or a file that should be GGUF.

    `name` is a path, a hub id or a link to the hub. `:TAG` after a folder or an id picks one of its
    GGUF files. `hub.fetch` explains the rest.
    """
    if not name.strip():
        raise ModelError("the model's name is empty")
    tag = None
    if not os.path.exists(os.path.expanduser(name)):
        if link := HUB_LINK.fullmatch(name.strip()):
            return hub.fetch(_linked(link, revision, weights), access or HubAccess(), vet)
        if "://" in name:
            raise ModelError(
                f"{name} is no model's address on the Hugging Face hub. Give an id such as "
                "owner/name, and set HF_ENDPOINT for a mirror."
            )
        if ":" in os.path.splitdrive(name)[1]:
            name, _, tag = name.rpartition(":")
    path = Path(os.path.expanduser(name))
    if path.is_file() and tag is None:
        return path
    if path.is_dir():
        own_files = (*(WEIGHT_FILES if weights else DEFINING_FILES), *ADAPTER_WEIGHTS)
        if tag is None and any((path / each).is_file() for each in own_files):
            return path
        choices = names_in(path)
        return path / choose_in_folder(name, choices, tag or "")[0] if choices or tag else path
    if path.exists():
        raise ModelError(
            f"{name} is not a {'folder or a regular file' if tag is None else 'folder'}"
        )
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    if is_path or name.lower().endswith(".gguf"):
        raise ModelError(f"the file or folder {name} does not exist")
    return hub.fetch(DownloadSpec(name, revision, weights, tag), access or HubAccess(), vet)


def _linked(link: re.Match[str], revision: str | None, weights: bool) -> DownloadSpec:
    """Returns what a link to the hub means. One to a file other than GGUF means the whole model."""
    tag, file = link["tag"], unquote(link["file"] or "")
    if file.lower().endswith(".gguf"):
        tag = file
    elif file and ("/" in file or "/tree/" in link[0]):
        raise ModelError(
            f"{link[0]} leads into a subfolder. Name the model as {link['repo']}, or one of its "
            f"GGUF files as {link['repo']}:TAG."
        )
    if revision is None and link["revision"] not in (None, "main"):
        revision = unquote(link["revision"])
    return DownloadSpec(link["repo"], revision, weights, "" if tag == "latest" else tag)


def has_weights(path: Path) -> bool:
    """Says whether all of a model's weights lie at a path that `locate` has given."""
    with suppress(ModelError):
        return path.is_file() or bool(rank_files(path)[0] or weight_files(path))
    return False


def open_checkpoint(path: Path, *, weights: bool, overrides: Mapping[str, Any] = {}) -> Checkpoint:
    """Opens a model's files, with the user's `overrides` in its config."""
    checkpoint: Checkpoint = GgufCheckpoint(path) if path.is_file() else ConfigOnly(path)
    if weights and path.is_dir():
        naming = family_of(checkpoint.config.overridden(overrides)).naming
        is_whole = any((path / name).is_file() for name in WEIGHT_FILES) or not rank_files(path)[0]
        checkpoint = (Folder if is_whole else Presharded)(path, naming)
    checkpoint.config = checkpoint.config.overridden(overrides)
    return checkpoint
