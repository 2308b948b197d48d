"""Finds a model of the Hugging Face hub on this machine, and downloads it if it is not there."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.adapter import adapter_weights
from forerun.checkpoints.download import (
    DEFINING_FILES,
    HubAccess,
    HubRefusalError,
    Vet,
    Wanted,
    download,
)
from forerun.checkpoints.folder import weight_files
from forerun.checkpoints.gguf.choices import choose, names_in
from forerun.errors import ModelError
from forerun.files import lock_for, read_json_object, replacing
from forerun.machine import cache_folder

RECEIPT_VERSION = 2


class _Receipt(NamedTuple):
    """Records a finished download. Checking it is far quicker than importing the hub's client."""

    folder: str  # <repository>/snapshots/<commit>
    files: list[str]
    version: int = 1

    def may_lack_tokenizer(self) -> bool:
        """Tells whether the download predates the fetching of vocab.json and merges.txt."""
        return self.version == 1 and not {"tokenizer.json", "tokenizer.model"} & set(self.files)


def fetch(wanted: Wanted, access: HubAccess, vet: Vet | None = None) -> Path:
    """Returns the local folder, or the GGUF file. Once it is complete, the hub is not asked again.

    `vet` sees a folder before the weights are fetched, and may refuse the model.
    """
    place = _receipt_path(wanted, access)
    receipt = _read_receipt(place, wanted.revision or "main")
    if receipt is None or (wanted.tag is None and receipt.may_lack_tokenizer()):
        if receipt:  # The files that it lacks must come from the commit of those that it has.
            wanted = wanted._replace(revision=Path(receipt.folder).name)
        try:
            folder, files = download(wanted, access, vet)
        except (ConnectionError, HubRefusalError):
            if path := _cached_copy(wanted, access):
                _note_cached_copy(wanted.repo)
                return path
            raise
        receipt = _Receipt(str(folder.absolute()), files, RECEIPT_VERSION)
        with suppress(OSError), lock_for(place), replacing(place) as file:
            file.write(json.dumps(receipt._asdict()).encode())
    return Path(receipt.folder) if wanted.tag is None else Path(receipt.folder, receipt.files[0])


def _receipt_path(wanted: Wanted, access: HubAccess) -> Path:
    homes = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
    if access.download_dir:
        homes.append(str(access.download_dir))
    key = hashlib.sha256(json.dumps([wanted, homes]).encode()).hexdigest()
    return cache_folder() / "downloads" / f"{key[:32]}.json"


def _read_receipt(path: Path, revision: str) -> _Receipt | None:
    """Returns the receipt, unless a file has gone or another program has moved the branch."""
    with suppress(OSError, ValueError, TypeError, IndexError):
        receipt = _Receipt(**read_json_object(path))
        folder = Path(receipt.folder)
        branch = folder.parents[1] / "refs" / revision
        has_moved = branch.exists() and branch.read_text().strip() != folder.name
        if not has_moved and all((folder / name).is_file() for name in receipt.files):
            return receipt
    return None


def _cached_copy(wanted: Wanted, access: HubAccess) -> Path | None:
    """Returns what another program, such as `hf download`, has left in the cache, if it will do."""
    home = access.cache() / f"models--{wanted.repo.replace('/', '--')}"
    commit = wanted.revision or "main"
    with suppress(OSError):
        commit = (home / "refs" / commit).read_text().strip()
    folder = home / "snapshots" / commit
    with suppress(ModelError):
        if wanted.tag is not None:
            return folder / choose(wanted.repo, names_in(folder), wanted.tag)[0]
        if adapter_weights(folder):
            return folder
        if wanted.weights:
            weight_files(folder)  # This raises if one is missing.
        if any((folder / name).is_file() for name in DEFINING_FILES):
            return folder
    return None


@cache
def _note_cached_copy(repo: str) -> None:
    """Says once that the hub was not heard, unless the user has asked to stay offline."""
    from huggingface_hub import constants

    if not constants.HF_HUB_OFFLINE:
        logging.getLogger("forerun").warning(
            "the hub cannot be reached or refuses %s, so the cached copy is used", repo
        )
