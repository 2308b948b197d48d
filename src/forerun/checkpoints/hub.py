"""Fetches the files of a Hugging Face repository that Forerun needs, and no others."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from forerun.checkpoints.tensors import INDEX_FILE, SINGLE_FILE, shard_names
from forerun.errors import ModelError
from forerun.files import lock_for, read_json_object, replacing
from forerun.machine import cache_folder, require_disk_space

TEMPLATE_FOLDER = "additional_chat_templates"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
)


def fetch(
    repo: str, revision: str | None, *, weights: bool, vet: Callable[[Path], object] | None = None
) -> Path:
    """The repository's local folder. Once it is complete, the hub is not asked again.

    `vet` sees the folder before the weights are fetched, and may refuse the model.
    """
    receipt = _Receipt(repo, revision or "main", weights)
    if folder := receipt.folder():
        return folder
    try:
        with _plain_errors(repo, revision):
            folder, files = _download(repo, revision, weights, vet)
    except ConnectionError:
        if folder := _fetched_by_others(repo, revision, weights):
            return folder
        raise
    receipt.write(folder, files)
    return folder


class _Receipt:
    """Records a finished download. Checking it is far quicker than importing the hub's client."""

    def __init__(self, repo: str, revision: str, weights: bool) -> None:
        self._revision = revision
        homes = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
        key = hashlib.sha256(json.dumps([repo, revision, weights, homes]).encode()).hexdigest()
        self._path = cache_folder() / "downloads" / f"{key[:32]}.json"

    def folder(self) -> Path | None:
        with suppress(OSError, ValueError, KeyError, TypeError, IndexError):
            receipt = read_json_object(self._path)
            folder = Path(receipt["folder"])  # <repository>/snapshots/<commit>
            branch = folder.parents[1] / "refs" / self._revision
            has_moved = branch.exists() and branch.read_text().strip() != folder.name
            if not has_moved and all((folder / name).is_file() for name in receipt["files"]):
                return folder
        return None

    def write(self, folder: Path, files: list[str]) -> None:
        with suppress(OSError), lock_for(self._path), replacing(self._path) as file:
            file.write(json.dumps({"folder": str(folder), "files": files}).encode())


def _download(
    repo: str, revision: str | None, weights: bool, vet: Callable[[Path], object] | None
) -> tuple[Path, list[str]]:
    import huggingface_hub as hub

    # Without a network this call fails at once, where the others would retry for half a minute.
    hub.model_info(repo, revision=revision, timeout=15)
    sizes: dict[str, int] = {}
    subfolders: list[str | None] = [None]
    for subfolder in subfolders:
        for entry in hub.list_repo_tree(repo, subfolder, revision=revision):
            if hasattr(entry, "size"):
                sizes[entry.path] = entry.size
            elif entry.path == TEMPLATE_FOLDER:
                subfolders.append(entry.path)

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
            if name in missing and name.endswith(".safetensors") and not sys.stderr.isatty():
                print(f"Downloading {repo}/{name}", file=sys.stderr)  # The bar needs a terminal.
            path = Path(hub.hf_hub_download(repo, name, revision=revision))
        return path.parents[name.count("/")]

    files = [name for name in sizes if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]
    if not files or (weights and not {SINGLE_FILE, INDEX_FILE} & sizes.keys()):
        lacks = f"safetensors weights ({SINGLE_FILE})" if files else "config.json or tokenizer.json"
        raise ModelError(f"{repo} has no {lacks}")
    folder = download(files, revision)
    if vet:
        vet(folder)
    if weights:
        # The folder is named for the commit: all files come from it, even if the branch moves.
        shards = [SINGLE_FILE]
        if SINGLE_FILE not in sizes:
            files.append(INDEX_FILE)
            shards = shard_names(download([INDEX_FILE], folder.name) / INDEX_FILE)
        download(shards, folder.name)
        files += shards
    return folder, files


def _fetched_by_others(repo: str, revision: str | None, weights: bool) -> Path | None:
    import huggingface_hub as hub

    for name in (SINGLE_FILE, INDEX_FILE) if weights else ("tokenizer.json", "config.json"):
        path = hub.try_to_load_from_cache(repo, name, revision=revision)
        if isinstance(path, str):
            return Path(path).parent
    return None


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
