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
from forerun.checkpoints.download import (
    DEFINING_FILES,
    DownloadSpec,
    HubAccess,
    HubRefusalError,
    Vet,
)
from forerun.checkpoints.folder import ConfigOnly, Folder
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.gguf.choices import choose_in_folder, names_in
from forerun.checkpoints.presharded import Presharded, rank_files
from forerun.checkpoints.source import Checkpoint
from forerun.checkpoints.stores import catalog
from forerun.checkpoints.stores.ollama import modelfile_of
from forerun.checkpoints.weight_files import WEIGHT_FILES, weight_files
from forerun.errors import ModelError
from forerun.models import family_of
from forerun.system import system

# This is the address of a repository's page, folder or file, or Ollama's name for a repository.
HUB_LINK = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)"
    r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?::(?P<tag>[^?#]*)|/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]*))?|/)?"
    r"(?:[?#].*)?",
    re.IGNORECASE,
)
OLLAMA_ADVICE = " An id there is OWNER/NAME. For a model of Ollama's library, use `ollama pull`."


def locate(
    name: str,
    revision: str | None,
    *,
    weights: bool,
    vet: Vet | None = None,
    access: HubAccess | None = None,
) -> Path:
    """Returns a folder, or a file that should be GGUF.

    `name` is a path, a name in Ollama's store, a hub id or a link to the hub. `:TAG` after a folder
    or an id picks one of its GGUF files. `hub.fetch` explains the rest.
    """
    if not name.strip():
        raise ModelError("the model's name is empty")
    if modelfile := modelfile_of(name, revision):
        return modelfile.weights
    tag, access = None, access or HubAccess()
    if not os.path.exists(_path_of(name)):
        if link := HUB_LINK.fullmatch(name.strip()):
            return _of_hub(_linked(link, revision, weights), access, vet)
        if "://" in name:
            raise ModelError(
                f"{name} is no model's address on the Hugging Face hub. Give an id such as "
                "owner/name, and set HF_ENDPOINT for a mirror."
            )
        if ":" in os.path.splitdrive(name)[1]:
            name, _, tag = name.rpartition(":")
    path = _path_of(name)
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
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or "\\" in name
    if is_path or os.path.splitdrive(name)[0] or name.lower().endswith(".gguf"):
        raise ModelError(f"the file or folder {name} does not exist")
    return _of_hub(DownloadSpec(name, revision, weights, tag), access, vet)


def _path_of(name: str) -> Path:
    return system.any_length(Path(os.path.expanduser(name)))


def _of_hub(spec: DownloadSpec, access: HubAccess, vet: Vet | None) -> Path:
    """Returns a repository's model. LM Studio's copy saves a download."""
    name = f"{spec.repo}:{spec.tag}" if spec.tag else spec.repo
    studio = None if spec.revision else catalog.find(name, list(catalog.in_lm_studio()))
    if studio and studio.path and not hub.local_copy(name, access):
        return studio.path
    try:
        return hub.fetch(spec, access, vet)
    except (HubRefusalError, ConnectionError) as error:
        names = [each.name for each in catalog.on_this_machine(access) if each.path]
        advice = catalog.suggestion(name, names) or ("" if "/" in spec.repo else OLLAMA_ADVICE)
        error.args = (f"{str(error).rstrip('.')}.{advice}" if advice else str(error),)
        raise


def pull(name: str, access: HubAccess) -> Path:
    """Downloads a model of the hub. The name is never taken for a path."""
    link = HUB_LINK.fullmatch(name) or HUB_LINK.fullmatch(f"hf.co/{name}")
    if not link or "/" not in link["repo"]:
        raise ModelError(f"{name!r:.80} is no id on the Hugging Face hub.{OLLAMA_ADVICE}")
    return hub.fetch(_linked(link, None, True), access, lambda p: family_of(ConfigOnly(p).config))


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
