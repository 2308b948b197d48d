"""Lists the models in the Hugging Face cache, and removes them.

Other programs share that cache. So a model is only those files that Forerun would download for it.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.adapter import ADAPTER_WEIGHTS
from forerun.checkpoints.download import is_small_file
from forerun.checkpoints.gguf.choices import by_label, gguf_names
from forerun.checkpoints.gguf.pairing import projector_in_repository
from forerun.checkpoints.weight_cache import remove_copies_of
from forerun.checkpoints.weight_files import INDEX_FILES, WEIGHT_FILES, shard_names
from forerun.errors import ModelError

UNFINISHED = ".incomplete"  # It ends the name of a file that the hub's client is downloading.


class Download(NamedTuple):
    """A Download is a repository's checkpoint, or one of its GGUF models."""

    name: str  # as a command takes it
    size: int
    modified: float
    is_unfinished: bool


class Removal(NamedTuple):
    freed: int  # bytes
    others: int  # the files that stay in a repository with no model left


class _Repository:
    """Knows which of a cached repository's files, in all its snapshots, belong to which model."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, folder.name.removeprefix("models--").replace("--", "/")
        self.names = {
            file: file.relative_to(snapshot).as_posix()
            for snapshot in folder.glob("snapshots/*")
            for file in snapshot.rglob("*")
            if file.is_file()
        }
        self.models = {name: files for name, files in self._models().items() if files}

    def _models(self) -> dict[str, list[Path]]:
        names, models = set(self.names.values()), {}
        for tag, parts in by_label(gguf_names(names)).items():
            own = {*parts, projector_in_repository(parts[0], names)}
            models[f"{self.id}:{tag}"] = [file for file, name in self.names.items() if name in own]
        weights = names & {*WEIGHT_FILES, *ADAPTER_WEIGHTS}
        for file, name in self.names.items():
            if name in INDEX_FILES:
                with suppress(ValueError):
                    weights.update(shard_names(file))
        unfinished = list(self.folder.glob(f"blobs/*{UNFINISHED}"))
        if weights or unfinished:
            files = [file for file, name in self.names.items() if name in weights]
            models[self.id] = files + unfinished
            models[self.id] += [file for file, name in self.names.items() if is_small_file(name)]
        return models

    def blob_of(self, file: Path) -> Path:
        """Returns the repository's own file that holds a snapshot's bytes. A link that leads out of
        the repository is the user's, and stands for nothing but itself.
        """
        if file.is_symlink():
            target = Path(os.path.normpath(file.parent / file.readlink()))
            if target.parent == self.folder / "blobs":
                return target
        return file


def _repositories(cache: Path) -> list[_Repository]:
    return [_Repository(folder) for folder in sorted(cache.resolve().glob("models--*"))]


def _size(files: list[Path]) -> int:
    return sum({file.resolve(): file.stat().st_size for file in files}.values())


def downloads(cache: Path) -> list[Download]:
    found = []
    for repository in _repositories(cache):
        for name, files in sorted(repository.models.items()):
            with suppress(FileNotFoundError):  # Another process is downloading or removing it.
                modified = max(file.stat().st_mtime for file in files)
                is_unfinished = any(file.suffix == UNFINISHED for file in files)
                found.append(Download(name, _size(files), modified, is_unfinished))
    return found


def remove(cache: Path, name: str) -> Removal:
    """Removes a model that `downloads` lists, and what the weight cache has of it."""
    from huggingface_hub import scan_cache_dir

    repository = next((each for each in _repositories(cache) if name in each.models), None)
    if repository is None:
        raise ModelError(f"{name} is no downloaded model; `forerun list` shows those")
    files = set(repository.models.pop(name)).difference(*repository.models.values())
    staying = repository.names.keys() - files
    blobs = set(map(repository.blob_of, files)) - set(map(repository.blob_of, staying))
    own = [blob for blob in blobs if blob not in files or not blob.is_symlink()]
    freed = _size(own) + remove_copies_of({str(blob.resolve()) for blob in own})
    for file in files:
        file.unlink(missing_ok=True)
    # The client removes the blobs, since it knows which of them other repositories share.
    emptied = frozenset([] if staying else [repository.folder])
    nothing = scan_cache_dir(cache).delete_revisions()
    replace(nothing, blobs=frozenset(() if emptied else blobs - files), repos=emptied).execute()
    return Removal(freed, 0 if repository.models else len(staying))
