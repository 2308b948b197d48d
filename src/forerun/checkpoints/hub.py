"""Finds a model of the Hugging Face hub on this machine, and downloads it if it is not there."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.adapter import adapter_weights
from forerun.checkpoints.download import (
    DEFINING_FILES,
    DownloadSpec,
    HubAccess,
    HubRefusalError,
    Vet,
    download,
)
from forerun.checkpoints.gguf.choices import choose_in_repository, has_all_parts, names_in
from forerun.checkpoints.weight_files import weight_files
from forerun.errors import ModelError, logger
from forerun.files import read_json_object, replacing
from forerun.machine import cache_folder


class _Receipt(NamedTuple):
    """Records a finished download. Checking it is far quicker than importing the hub's client."""

    snapshot: str  # <repository>/snapshots/<commit>
    files: list[str]

    def path_in(self, snapshot: Path) -> Path:
        """Returns what is loaded: a GGUF model's first file, or else the folder."""
        return snapshot / self.files[0] if self.files[0].lower().endswith(".gguf") else snapshot


def fetch(spec: DownloadSpec, access: HubAccess, vet: Vet | None = None) -> Path:
    """Returns the local folder, or the GGUF file. Once it is complete, the hub is not asked again.

    `vet` sees a folder before the weights are fetched, and may refuse the model.
    """
    place = _receipt_path(spec, access)
    if path := _received(place, spec):
        return path
    try:
        snapshot, files = download(spec, access, vet)
    except (ConnectionError, HubRefusalError):
        if path := _cached_copy(spec, access):
            return path
        raise
    receipt = _Receipt(str(snapshot.absolute()), files)
    if snapshot == access.preview_dir:
        return receipt.path_in(snapshot)
    with suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        with replacing(place) as file:
            file.write(json.dumps(receipt._asdict()).encode())
    return receipt.path_in(snapshot.absolute())


def stay_offline() -> None:
    """Keeps this process from the hub, as HF_HUB_OFFLINE does."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    if constants := sys.modules.get("huggingface_hub.constants"):
        constants.HF_HUB_OFFLINE = True  # type: ignore[attr-defined]


def local_copy(name: str, access: HubAccess) -> Path | None:
    """Returns the cache's folder or GGUF file for an id and any tag, and never asks the hub."""
    repo, has_tag, tag = name.partition(":")
    spec = DownloadSpec(repo, None, True, tag if has_tag else None)
    repository = _repository_of(spec, access)
    snapshots = _snapshot_of(repository, "main"), *_earlier_snapshots(repository)
    named = repository.glob("snapshots/*")
    return next(filter(None, (_copy_in(each, spec) for each in (*snapshots, *named))), None)


def _repository_of(spec: DownloadSpec, access: HubAccess) -> Path:
    return access.cache() / f"models--{spec.repo.replace('/', '--')}"


def _receipt_path(spec: DownloadSpec, access: HubAccess) -> Path:
    homes = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
    if access.download_dir:
        homes.append(str(access.download_dir))
    key = hashlib.sha256(json.dumps([spec, homes]).encode()).hexdigest()
    return cache_folder() / "downloads" / f"{key[:32]}.json"


def _received(place: Path, spec: DownloadSpec) -> Path | None:
    """Returns what an earlier download gave, unless a file has gone or a later commit of the same
    model has been downloaded since.
    """
    with suppress(OSError, ValueError, TypeError, IndexError):
        receipt = _Receipt(**read_json_object(place))
        snapshot = Path(receipt.snapshot)
        latest = _snapshot_of(snapshot.parents[1], spec.revision or "main")
        is_outdated = latest != snapshot and _copy_in(latest, spec) == receipt.path_in(latest)
        if not is_outdated and all((snapshot / name).is_file() for name in receipt.files):
            return receipt.path_in(snapshot)
    return None


def _snapshot_of(repository: Path, revision: str) -> Path:
    """Returns the folder of a commit, or of the commit that a branch or tag was last seen at."""
    with suppress(OSError):
        revision = (repository / "refs" / revision).read_text().strip()
    return repository / "snapshots" / revision


def _cached_copy(spec: DownloadSpec, access: HubAccess) -> Path | None:
    """Returns what another program, such as `hf download`, has left in the cache, if it will do."""
    repository = _repository_of(spec, access)
    latest = _snapshot_of(repository, spec.revision or "main")
    if path := _copy_in(latest, spec):
        _note_cached_copy(spec.repo)
        return path
    if spec.revision in (None, "main") and (repository / "refs" / "main").is_file():
        for snapshot in _earlier_snapshots(repository):
            if path := _copy_in(snapshot, spec):
                logger.warning(
                    "the hub is not at hand, so %s is taken as it was at commit %.7s",
                    spec.repo,
                    snapshot.name,
                )
                return path
    return None


def _earlier_snapshots(repository: Path) -> list[Path]:
    """Returns the snapshots that no branch or tag names any more, the newest first.

    A snapshot has only the files that were fetched at its commit. So a download of any file after
    a new commit leaves all others behind in such a one.
    """
    refs = filter(Path.is_file, repository.glob("refs/**/*"))
    named = {ref.read_text().strip() for ref in refs}
    earlier = [each for each in repository.glob("snapshots/*") if each.name not in named]
    return sorted(earlier, key=os.path.getmtime, reverse=True)


def _copy_in(snapshot: Path, spec: DownloadSpec) -> Path | None:
    """Returns the wanted folder or GGUF file, if a snapshot has all of it."""
    if spec.tag is None:
        with suppress(ModelError):
            if adapter_weights(snapshot):
                return snapshot
            if spec.weights:
                weight_files(snapshot)  # This raises if one is missing.
            if any((snapshot / name).is_file() for name in DEFINING_FILES):
                return snapshot
    with suppress(ModelError):
        parts = choose_in_repository(spec.repo, names_in(snapshot), spec.tag or "")
        if has_all_parts(parts):
            return snapshot / parts[0]
    return None


@cache
def _note_cached_copy(repo: str) -> None:
    """Says once that the hub was not heard, unless the user has asked to stay offline."""
    from huggingface_hub import constants

    if not constants.HF_HUB_OFFLINE:
        logger.warning("the hub cannot be reached or refuses %s, so the cached copy is used", repo)
