"""Fetches only what describes a GGUF file on the hub, so that it can be placed ahead."""

from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from forerun.checkpoints.gguf.header import MOST_HEADER_BYTES, Header, read_part
from forerun.checkpoints.gguf.naming import FREQUENCY_TENSORS
from forerun.errors import ModelError

FIRST_BYTES = 1 << 20


def write_preview(url: str, size: int, path: Path, token: str | bool | None) -> None:
    """Writes a sparse file of `size` bytes, which has the header and the tensors that a config is
    read from. All other weights are zeros.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        file.truncate(size)
        header, known = None, 0
        while not header:
            end = min(size, max(FIRST_BYTES, 4 * known))
            _fetch(url, known, known := end, file, token)
            header = _whole_header(path, known, is_last=known >= min(size, MOST_HEADER_BYTES))
        for tensor in filter(None, map(header.tensors.get, FREQUENCY_TENSORS)):
            _fetch(url, tensor.offset, tensor.offset + tensor.size, file, token)


def _whole_header(path: Path, known: int, is_last: bool) -> Header | None:
    """Returns the header if it lies within the `known` bytes. Zeros may read as a sound end."""
    with suppress(*() if is_last else [ModelError]):
        header = read_part(path)
        if (
            is_last
            or 0 < min((each.offset for each in header.tensors.values()), default=0) <= known
        ):
            return header
    return None


def _fetch(url: str, begin: int, end: int, file: BinaryIO, token: str | bool | None) -> None:
    from huggingface_hub import get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers(token=token) | {"Range": f"bytes={begin}-{end - 1}"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        if response.is_error:
            response.read()
        hf_raise_for_status(response)
        file.seek(begin if response.status_code == 206 else 0)  # A mirror may send it all.
        for piece in response.iter_bytes():
            file.write(piece)
            if file.tell() >= end:
                break
