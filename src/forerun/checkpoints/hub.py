"""Fetches the files of a Hugging Face repository that Forerun needs, and no others."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.folder import INDEX_FILE, WEIGHT_FILES, shard_names
from forerun.checkpoints.gguf.choices import choose, gguf_names, names_in
from forerun.errors import ModelError
from forerun.files import lock_for, read_json_object, replacing
from forerun.machine import cache_folder, require_disk_space

TEMPLATE_FOLDER = "additional_chat_templates"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
)


class Wanted(NamedTuple):
    repo: str
    revision: str | None
    weights: bool  # or else only the small files
    tag: str | None = None  # picks a GGUF file


def fetch(wanted: Wanted, vet: Callable[[Path], object] | None = None) -> Path:
    """The local folder, or the GGUF file. Once it is complete, the hub is not asked again.

    `vet` sees a folder before the weights are fetched, and may refuse the model.
    """
    receipt = _Receipt(wanted)
    try:
        found = receipt.read()
        if found is None:
            with _plain_errors(wanted.repo, wanted.revision):
                found = _download(wanted, vet)
            receipt.write(*found)
    except ConnectionError:
        if path := _fetched_by_others(wanted):
            return path
        raise
    folder, files = found
    return folder if wanted.tag is None else folder / files[0]


class _Receipt:
    """Records a finished download. Checking it is far quicker than importing the hub's client."""

    def __init__(self, wanted: Wanted) -> None:
        self._revision = wanted.revision or "main"
        homes = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
        key = hashlib.sha256(json.dumps([wanted, homes]).encode()).hexdigest()
        self._path = cache_folder() / "downloads" / f"{key[:32]}.json"

    def read(self) -> tuple[Path, list[str]] | None:
        with suppress(OSError, ValueError, KeyError, TypeError, IndexError):
            receipt = read_json_object(self._path)
            folder = Path(receipt["folder"])  # <repository>/snapshots/<commit>
            branch = folder.parents[1] / "refs" / self._revision
            has_moved = branch.exists() and branch.read_text().strip() != folder.name
            if not has_moved and all((folder / name).is_file() for name in receipt["files"]):
                return folder, receipt["files"]
        return None

    def write(self, folder: Path, files: list[str]) -> None:
        with suppress(OSError), lock_for(self._path), replacing(self._path) as file:
            file.write(json.dumps({"folder": str(folder), "files": files}).encode())


def _file_sizes(wanted: Wanted, *, recursive: bool) -> dict[str, int]:
    import huggingface_hub as hub

    sizes: dict[str, int] = {}
    subfolders: list[str | None] = [None]
    for subfolder in subfolders:
        for entry in hub.list_repo_tree(
            wanted.repo, subfolder, recursive=recursive, revision=wanted.revision
        ):
            if hasattr(entry, "size"):
                sizes[entry.path] = entry.size
            elif entry.path == TEMPLATE_FOLDER and not recursive:
                subfolders.append(entry.path)
    return sizes


def _download(wanted: Wanted, vet: Callable[[Path], object] | None) -> tuple[Path, list[str]]:
    import huggingface_hub as hub

    repo, revision, weights, tag = wanted
    # Without a network this call fails at once, where the others would retry for half a minute.
    hub.model_info(repo, revision=revision, timeout=15)
    sizes = _file_sizes(wanted, recursive=tag is not None)

    def download(names: list[str], revision: str | None) -> Path:
        cached = (hub.try_to_load_from_cache(repo, name, revision=revision) for name in names)
        missing = [n for n, path in zip(names, cached, strict=True) if not isinstance(path, str)]
        require_disk_space(
            Path(hub.constants.HF_HUB_CACHE),
            sum(sizes.get(name, 0) for name in missing),
            f"Downloading {repo}",
            "set HF_HOME to a folder on a larger disk",
        )
        for name in names:
            if name in missing and sizes.get(name, 0) > 50e6 and not sys.stderr.isatty():
                print(f"Downloading {repo}/{name}", file=sys.stderr)  # The bar needs a terminal.
            try:
                path = Path(hub.hf_hub_download(repo, name, revision=revision))
            except RuntimeError as error:  # It is what the Xet client raises, for any cause.
                raise OSError(
                    f"the download of {repo}/{name} broke off ({error!s:.200}). Run it again."
                ) from None
            folder = path.parents[name.count("/")]
            revision = folder.name  # The commit: all files come from it, even if the branch moves.
        return folder

    if tag is not None:
        parts = choose(repo, gguf_names(sizes), tag)
        return download(parts, revision), parts
    files = [name for name in sizes if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]
    shards = [name for name in WEIGHT_FILES if name in sizes][:1]
    if not files or (weights and not shards):
        if choices := gguf_names(_file_sizes(wanted, recursive=True)):
            choose(repo, choices, "")  # Raises, and lists them.
        lacks = f"weights ({', '.join(WEIGHT_FILES)})" if files else "config.json or tokenizer.json"
        raise ModelError(f"{repo} has no {lacks}")
    folder = download(files, revision)
    if vet:
        vet(folder)
    if weights:
        if shards == [INDEX_FILE]:
            files.append(INDEX_FILE)
            shards = shard_names(download([INDEX_FILE], folder.name) / INDEX_FILE)
        download(shards, folder.name)
        files += shards
    return folder, files


def _fetched_by_others(wanted: Wanted) -> Path | None:
    import huggingface_hub as hub

    repo, revision, weights, tag = wanted
    home = Path(hub.constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    commit = revision or "main"
    with suppress(OSError):
        commit = (home / "refs" / commit).read_text().strip()
    folder = home / "snapshots" / commit
    if tag is not None:
        with suppress(ModelError):
            return folder / choose(repo, names_in(folder), tag)[0]
        return None
    needed = WEIGHT_FILES if weights else ("tokenizer.json", "config.json")
    return folder if any((folder / name).is_file() for name in needed) else None


@contextmanager
def _plain_errors(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{repo} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repo} has no revision {revision!r}") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status >= 500 or status == 429:
            raise ConnectionError(f"the hub cannot serve {repo} now (HTTP {status})") from None
        raise ModelError(
            f"{repo} is not a folder, and the hub refused it (HTTP {status}). "
            "Check the spelling and your access to it."
        ) from None
    except Exception as error:
        # The HTTP client's own errors are told by module: its name differs between hub versions.
        unreachable = errors.LocalEntryNotFoundError, ConnectionError, TimeoutError
        if not (isinstance(error, unreachable) or type(error).__module__.startswith("httpx")):
            raise
        raise ConnectionError(
            f"{repo} is not a folder or a downloaded model, and the Hugging Face hub cannot be "
            f"reached: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
        ) from None
