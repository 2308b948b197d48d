"""Asks the Hugging Face hub for the files of a repository that Forerun needs, and no others."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.adapter import ADAPTER_FILE, ADAPTER_WEIGHTS
from forerun.checkpoints.folder import CONFIG_FILE
from forerun.checkpoints.gguf.choices import choose_in_repository, gguf_names
from forerun.checkpoints.gguf.header import read_header
from forerun.checkpoints.gguf.pairing import projector_in_repository
from forerun.checkpoints.gguf.projector import may_read_images
from forerun.checkpoints.listing import list_files
from forerun.checkpoints.pooling import POOLING_FILES
from forerun.checkpoints.preview import write_preview
from forerun.checkpoints.quantization_config import GPTQ_FILE, MODELOPT_FILE
from forerun.checkpoints.vision import PROCESSOR_FILES
from forerun.checkpoints.weight_files import INDEX_FILES, WEIGHT_FILES, shard_names
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError
from forerun.machine import require_disk_space, room_for_weights

# A folder that has one of these can serve as a tokenizer's, or as that of dummy weights.
DEFINING_FILES = (CONFIG_FILE, "tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = (
    *DEFINING_FILES, ADAPTER_FILE, GPTQ_FILE, MODELOPT_FILE, *POOLING_FILES, *PROCESSOR_FILES,
    "generation_config.json", "vocab.txt", "merges.txt", "added_tokens.json",
    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
USUAL_FILES = tuple(
    name for name in (*SMALL_FILES, *WEIGHT_FILES, *ADAPTER_WEIGHTS) if "*" not in name
)
# The HTTP client's errors are told by their module, whose name differs between hub versions.
NETWORK_MODULES = ("httpx", "httpcore", "socksio")
Vet = Callable[[Path], object]


class DownloadSpec(NamedTuple):
    """Says which files of which repository are to be downloaded."""

    repo: str
    revision: str | None
    weights: bool  # or else only the small files
    tag: str | None = None  # It picks a GGUF file, and an empty one the usual file.


@dataclass(frozen=True)
class HubAccess:
    """Says where downloads are kept and which token asks for them, if not the hub client's own."""

    download_dir: Path | None = None
    hf_token: str | bool | None = field(default=None, repr=False)
    # With this, a GGUF file that is not here is not downloaded. A preview is written there instead.
    preview_dir: Path | None = None

    @classmethod
    def of(cls, config: EngineArgs) -> "HubAccess":
        return cls(config.download_dir, config.hf_token)

    def cache(self) -> Path:
        """Returns the folder that holds the downloaded repositories."""
        from huggingface_hub import constants

        return self.download_dir or Path(constants.HF_HUB_CACHE)

    def checked_token(self) -> str | bool | None:
        """Returns the token for the client, which would quote a malformed one in its error."""
        import huggingface_hub as hub

        if self.hf_token is True:
            return hub.get_token()
        if not isinstance(self.hf_token, str):
            return self.hf_token
        token = self.hf_token.strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("hf_token holds a line break or a character that no token has")
        return token or None


class HubRefusalError(ModelError):
    """The hub has answered that it lacks the model, or that this user may not have it."""


def download(spec: DownloadSpec, access: HubAccess, vet: Vet | None) -> tuple[Path, list[str]]:
    """Downloads what `spec` names, and returns the snapshot's folder and the names of the files."""
    with _plain_errors(spec):
        _start_client()
        repository = _Repository(spec, access)
        if _means_gguf(spec, repository.sizes):
            return _download_gguf(repository, spec, access)
        return _download_folder(repository, spec, vet)


def is_small_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in SMALL_FILES)


def _means_gguf(spec: DownloadSpec, names: Collection[str]) -> bool:
    """Says whether a GGUF file is meant. Without a tag it is, if the repository has no other."""
    if spec.tag is not None:
        return True
    others = (*WEIGHT_FILES, *ADAPTER_WEIGHTS) if spec.weights else DEFINING_FILES
    return bool(gguf_names(names)) and not any(name in names for name in others)


def _download_gguf(
    repository: "_Repository", spec: DownloadSpec, access: HubAccess
) -> tuple[Path, list[str]]:
    def fits(parts: list[str]) -> bool:
        return sum(repository.sizes[each] for each in parts) <= room_for_weights()

    parts = choose_in_repository(spec.repo, gguf_names(repository.sizes), spec.tag or "", fits)
    fetch = repository.download
    if (preview_dir := access.preview_dir) and not all(map(repository.is_cached, parts)):
        fetch = partial(repository.preview, preview_dir)
    folder = fetch(parts)
    projector = projector_in_repository(parts[0], repository.sizes)
    if projector and may_read_images(read_header(folder / parts[0]).metadata):
        return fetch([projector]), [*parts, projector]
    return folder, parts


def _download_folder(
    repository: "_Repository", spec: DownloadSpec, vet: Vet | None
) -> tuple[Path, list[str]]:
    names = repository.sizes.keys()
    files = list(filter(is_small_file, names))
    weights = [name for name in WEIGHT_FILES if name in names][:1]
    if ADAPTER_FILE in names and spec.weights:
        files = [name for name in ADAPTER_WEIGHTS if name in names][:1] + files
        if not weights:  # It is an adapter alone.
            return repository.download(files), files
    if not files or (spec.weights and not weights):
        lacks = f"weights ({', '.join(WEIGHT_FILES)})" if files else "config.json or tokenizer.json"
        raise ModelError(f"{spec.repo} has no {lacks}")
    # The defining files come last, so that a download that broke off does not pass for a copy.
    folder = repository.download(sorted(files, key=DEFINING_FILES.__contains__))
    if vet:
        vet(folder)
    if not spec.weights:
        return folder, files
    repository.download(weights)
    if weights[0] in INDEX_FILES:
        shards = shard_names(folder / weights[0])
        repository.download(shards)
        weights += shards
    for module in sorted({name.partition("/")[0] for name in files if "_Dense/" in name}):
        own = [f"{module}/{name}" for name in WEIGHT_FILES if f"{module}/{name}" in names][:1]
        if own:
            repository.download(own)
            weights += own
    return folder, files + weights


class _Repository:
    """Lists and downloads the files of one revision of a model."""

    def __init__(self, spec: DownloadSpec, access: HubAccess) -> None:
        self._repo, self._revision = spec.repo, spec.revision
        self._cache, self._token = access.cache(), access.checked_token()
        usual = () if spec.tag else USUAL_FILES
        self.sizes = list_files(spec.repo, spec.revision, self._token, usual)

    def download(self, names: list[str]) -> Path:
        """Downloads those of the files that the cache lacks, and returns the snapshot's folder."""
        import huggingface_hub as hub

        missing = {name: self.sizes.get(name, 0) for name in names if not self.is_cached(name)}
        remedy = "set download_dir or HF_HOME to a folder on a larger disk"
        require_disk_space(self._cache, sum(missing.values()), f"Downloading {self._repo}", remedy)
        for name in names:
            label = f"{self._repo}/{name}"
            if missing.get(name, 0) > 50e6 and not sys.stderr.isatty():
                print(f"Downloading {label}", file=sys.stderr)  # The bar needs a terminal.
            try:
                path = hub.hf_hub_download(
                    self._repo,
                    name,
                    revision=self._revision,
                    cache_dir=self._cache,
                    token=self._token,
                )
            except RuntimeError as error:  # It is what the Xet client raises, for any cause.
                raise OSError(
                    f"the download of {label} broke off ({error!s:.200}). Run it again."
                ) from None
            folder = Path(path).parents[name.count("/")]
            self._revision = folder.name  # All files come from this commit, if the branch moves.
        return folder

    def preview(self, folder: Path, names: list[str]) -> Path:
        """Writes previews of some GGUF files into a folder, and returns that."""
        import huggingface_hub as hub

        for name in names:
            url = hub.hf_hub_url(self._repo, name, revision=self._revision)
            size = self.sizes[name] or hub.get_hf_file_metadata(url, token=self._token).size
            if not (size and (folder / name).resolve().is_relative_to(folder.resolve())):
                raise ModelError(f"the hub gives no sound name and size for {name!r:.80}")
            write_preview(url, size, folder / name, self._token)
        return folder

    def is_cached(self, name: str) -> bool:
        import huggingface_hub as hub

        path = hub.try_to_load_from_cache(self._repo, name, self._cache, self._revision)
        return isinstance(path, str)


def _start_client() -> None:
    """Makes the HTTP client, which reads the environment's proxies and certificates."""
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("HF_HUB_OFFLINE is set")
    try:
        get_session()
    except Exception as error:  # The type depends on the setting and on the client's version.
        raise ConnectionError(
            "a proxy or certificate setting is unusable. Check ALL_PROXY, HTTPS_PROXY, "
            f"HTTP_PROXY, NO_PROXY and SSL_CERT_FILE ({error})"
        ) from None


@contextmanager
def _plain_errors(spec: DownloadSpec) -> Iterator[None]:
    """Turns the client's errors into a HubRefusalError or a ConnectionError, in plain words."""
    from huggingface_hub import errors

    repo = spec.repo
    try:
        yield
    except errors.GatedRepoError:
        raise HubRefusalError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise HubRefusalError(
            f"{repo} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise HubRefusalError(f"{repo} has no revision {spec.revision!r}") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status >= 500 or status == 429:
            raise ConnectionError(f"the hub cannot serve {repo} now (HTTP {status})") from None
        raise HubRefusalError(
            f"{repo} is not a folder, and the hub refused it (HTTP {status}). "
            "Check the spelling and your access to it."
        ) from None
    except Exception as error:
        unreachable = errors.LocalEntryNotFoundError, ConnectionError, TimeoutError
        is_from_client = type(error).__module__.startswith(NETWORK_MODULES)
        if not (isinstance(error, unreachable) or is_from_client):
            raise
        raise ConnectionError(
            f"{repo} is not a folder or a downloaded model, and the Hugging Face hub cannot be "
            f"reached{_by_proxy()}: {str(error).splitlines()[0] if str(error) else repr(error)}"
        ) from None


def _by_proxy() -> str:
    """Mentions that a proxy is set, but not its address, which may hold a password."""
    from urllib.request import getproxies

    return " (a proxy is set)" if getproxies().keys() & {"all", "http", "https"} else ""
