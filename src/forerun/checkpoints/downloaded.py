"""Lists the models in the Hugging Face cache, and removes them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.checkpoints.adapter import ADAPTER_WEIGHTS
from forerun.checkpoints.folder import WEIGHT_FILES
from forerun.checkpoints.gguf.choices import choose, gguf_names, labels_of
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


def _gguf_files(repository: Any, tag: str) -> list[Any]:
    files = _files(repository)
    parts = choose(repository.repo_id, gguf_names({name for name, _ in files}), tag)
    return [file for name, file in files if name in parts]


def downloads(cache: Path) -> list[Download]:
    found = []
    for repository in _repositories(cache):
        files, name = _files(repository), repository.repo_id
        names = {each for each, _ in files}
        groups = {
            f"{name}:{tag}": _gguf_files(repository, tag) for tag in labels_of(gguf_names(names))
        }
        if names & {*WEIGHT_FILES, *ADAPTER_WEIGHTS}:
            groups[name] = [file for each, file in files if not gguf_names([each])]
        found += [
            Download(label, _size(own), max(file.blob_last_modified for file in own))
            for label, own in sorted(groups.items())
        ]
    return found


def remove(cache: Path, name: str) -> int:
    """Removes a repository, or its GGUF model for `repository:TAG`, and what the weight cache has
    of that. It returns the bytes that were freed.
    """
    from huggingface_hub import scan_cache_dir

    wanted, has_tag, tag = name.partition(":")
    repository = next((each for each in _repositories(cache) if each.repo_id == wanted), None)
    if repository is None:
        raise ModelError(f"{name} is no downloaded model; `forerun list` shows those")
    files = _gguf_files(repository, tag) if has_tag else [file for _, file in _files(repository)]
    shared = {file.blob_path for _, file in _files(repository) if file not in files}
    own = [file for file in files if file.blob_path not in shared]
    freed = _size(own) + _remove_packed({str(file.file_path.resolve()) for file in own})
    if has_tag:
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
