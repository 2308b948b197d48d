"""Hashes a checkpoint's files, which tells one model from another wherever they lie."""

import hashlib
import json
from contextlib import suppress

from forerun.checkpoints.model_file import ModelFile
from forerun.files import replacing
from forerun.machine import cache_folder

PIECE_BYTES = 1 << 22


def file_digest(file: ModelFile) -> str:
    """Returns the SHA-256 of the version of a file that was opened, or raises if that is gone.

    Gigabytes take seconds, so it is kept under the file's identity.
    """
    key = hashlib.sha256(json.dumps(file.identity).encode()).hexdigest()
    note, digest = cache_folder() / "digests" / key[:32], hashlib.sha256()
    with suppress(OSError):
        if len(known := note.read_bytes()) == digest.digest_size:
            return known.hex()
    with file.opened():
        for offset in range(0, file.size, PIECE_BYTES):
            digest.update(file.read(offset, PIECE_BYTES).data)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with replacing(note) as stream:
            stream.write(digest.digest())
    return digest.hexdigest()
