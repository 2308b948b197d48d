"""Lists a repository's files, on the hub or on a mirror that serves only a part of its API."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

TIMEOUT_SECONDS = 15


def list_files(
    repo: str, revision: str | None, token: str | bool | None, usual_names: Sequence[str]
) -> dict[str, int]:
    """Returns each file's size, or 0 if it is not known.

    The hub has both in the model's record. A mirror may have them only in the tree, or may serve
    nothing but the files, and is then asked for each of the `usual_names`.
    """
    import huggingface_hub as hub

    api = hub.HfApi(token=token)
    sizes: dict[str, int] = {}
    refusals: list[Exception] = []
    # Without a network this call fails at once, where the others would retry for half a minute.
    with _noting(refusals):
        info = api.model_info(repo, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    if not any(sizes.values()):
        with _noting(refusals):
            tree = api.list_repo_tree(repo, recursive=True, revision=revision)
            sizes |= {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
    if not sizes:
        with _noting(refusals):
            sizes = _ask_by_name(repo, revision, token, usual_names)
    if refusals and not sizes:
        raise refusals[0]
    return sizes


def _ask_by_name(
    repo: str, revision: str | None, token: str | bool | None, names: Sequence[str]
) -> dict[str, int]:
    """Returns the sizes of those files that exist. Only a 404 shows that one does not."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    sizes = {}
    for name in names:
        url = hub.hf_hub_url(repo, name, revision=revision)
        try:
            file = hub.get_hf_file_metadata(url, token=token, timeout=TIMEOUT_SECONDS)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404 or _is_final(error):
                raise
        else:
            if file.commit_hash:  # A login page has none.
                sizes[name] = file.size or 0
    return sizes


def _is_final(error: "HfHubHTTPError") -> bool:
    """Tells whether the server has refused the model itself, and not just one way to ask for it."""
    code = error.response.headers.get("X-Error-Code")
    return code in ("RepoNotFound", "RevisionNotFound", "GatedRepo")


@contextmanager
def _noting(refusals: list[Exception]) -> Iterator[None]:
    """Notes the failure of one way to list files, unless no other way could do better."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HfHubHTTPError as error:
        if _is_final(error):
            raise
        refusals.append(error)
    except errors.HFValidationError:
        raise
    except (ValueError, KeyError, TypeError):  # The client could not parse the answer.
        advice = "Check the network, the proxy and HF_ENDPOINT."
        cause = "something else answers in its place, such as a login page"
        refusals.append(ConnectionError(f"{cause}. {advice}"))
