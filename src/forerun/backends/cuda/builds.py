"""Keeps compiled kernels in Forerun's cache, where each may be made again at will."""

import hashlib
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from tqdm import tqdm

from forerun.errors import logger
from forerun.files import replacing
from forerun.machine import cache_folder

DIGEST_BYTES = 32


def cached(name: str, doing: str, make: Callable[[], bytes]) -> bytes:
    """Returns what `make` gives, from the cache if that has it whole. A progress line says what it
    is `doing`.
    """
    path = cache_folder() / "kernels" / name
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            return stored[DIGEST_BYTES:]
    progress = tqdm(desc=doing, bar_format="{desc}: {elapsed}", delay=0.5)
    with progress, ThreadPoolExecutor(1) as executor:
        work = executor.submit(make)
        while wait([work], 0.5).not_done:
            progress.update()
        made = work.result()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), replacing(path, secrets.token_hex(4)) as file:
            file.write(hashlib.sha256(made).digest() + made)
    except OSError as error:
        logger.warning("cannot write %s, so the next start is slow too: %s", path, error.strerror)
    return made
