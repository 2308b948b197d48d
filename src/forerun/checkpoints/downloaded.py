"""Lists the models in the Hugging Face cache, and removes them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.checkpoints.adapter import ADAPTER_WEIGHTS
from forerun.checkpoints.folder import WEIGHT_FILES
from forerun.checkpoints.gguf.choices import by_label, gguf_names
from forerun.checkpoints.packed import SUFFIX
from forerun.checkpoints.weight_file_header import WeightFileHeader
from forerun.errors import ModelError
from forerun.machine import cache_folder


class Download(NamedTuple):
    """A Download is a repository's checkpoint, or one of its GGUF models."""

    name: str  # as a command takes it
    size: int
    modified: float


def _repositories(cache: Path) -> list[Any]:
    from huggingface_hub import scan_cache_dir

    found = scan_cache_dir(cache).repos if cache.is_dir() else ()
    return sorted((each for each in found if each.repo_type == "model"), key=lambda r: r.repo_id)


def _files(repository: Any) -> list[tuple[str, Any]]:
    """Returns the files of all its revisions, each with its name in the repository."""
    return [
        (file.file_path.relative_to(revision.snapshot_path).as_posix(), file)
        for revision in repository.revisions
        for file in revision.files
    ]


def _size(files: list[Any]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())


def _models(repository: Any) -> dict[str, list[Any]]:
    """Returns the files of each of a repository's models, by the model's name."""
    files, name = _files(repository), repository.repo_id
    names = {each for each, _ in files}
    models = {}
    for tag, parts in by_label(gguf_names(names)).items():
        models[f"{name}:{tag}"] = [file for each, file in files if each in parts]
    if names & {*WEIGHT_FILES, *ADAPTER_WEIGHTS}:
        models[name] = [file for each, file in files if not gguf_names([each])]
    return models


def downloads(cache: Path) -> list[Download]:
    return [
        Download(name, _size(files), max(file.blob_last_modified for file in files))
        for repository in _repositories(cache)
        for name, files in sorted(_models(repository).items())
    ]


def remove(cache: Path, name: str) -> int:
    """Removes a model that `downloads` lists, and what the weight cache has of it. It returns the
    bytes that were freed.
    """
    from huggingface_hub import scan_cache_dir

    repository = next((each for each in _repositories(cache) if name in _models(each)), None)
    if repository is None:
        raise ModelError(f"{name} is no downloaded model; `forerun list` shows those")
    models = _models(repository)
    files = models.pop(name)
    shared = {file.blob_path for others in models.values() for file in others}
    own = [file for file in files if file.blob_path not in shared]
    freed = _size(own) + _remove_packed({str(file.file_path.resolve()) for file in own})
    if models:
        for path in [*(file.file_path for file in files), *(file.blob_path for file in own)]:
            path.unlink(missing_ok=True)
    else:
        commits = [revision.commit_hash for revision in repository.revisions]
        # A commit may be another repository's too, so the scan is narrowed to this one.
        scan = replace(scan_cache_dir(cache), repos=frozenset([repository]))
        scan.delete_revisions(*commits).execute()
    return freed


def _remove_packed(sources: set[str]) -> int:
    freed = 0
    for path in cache_folder().glob(f"*{SUFFIX}"):
        header = WeightFileHeader.read(path)
        if header and header.source and header.source[0] in sources:
            with suppress(FileNotFoundError):
                freed += path.stat().st_size
                path.unlink()
    return freed
