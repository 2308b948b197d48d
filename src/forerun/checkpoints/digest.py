"""Hashes a checkpoint's files, which tells one model from another wherever they lie."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from forerun.checkpoints.source import fingerprint_of
from forerun.files import replacing
from forerun.machine import cache_folder


def file_digest(file: Path) -> str:
    """Returns a file's SHA-256. Gigabytes take seconds, so it is kept until the file changes."""
    key = hashlib.sha256(json.dumps(fingerprint_of(file)).encode()).hexdigest()
    note = cache_folder() / "digests" / key[:32]
    with suppress(OSError):
        return note.read_bytes().hex()
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").digest()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with replacing(note) as stream:
            stream.write(digest)
    return digest.hex()
