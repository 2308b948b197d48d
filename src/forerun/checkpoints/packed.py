"""Packs weights in the kernels' layout, into a file of the weight cache that is then mapped.

A file is a header, then each weight at a cache-line boundary. It holds nothing that the checkpoint
does not, so one that fails its check is simply written again.
"""

import hashlib
import json
import mmap
import re
import secrets
import socket
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

import numpy as np
from filelock import Timeout
from numpy.typing import NDArray
from tqdm import tqdm

from forerun.checkpoints.convert import converted
from forerun.checkpoints.source import Checkpoint
from forerun.checkpoints.weight_cache import SUFFIX, make_room, remove_useless
from forerun.checkpoints.weight_file_header import HEADER_BYTES, LAYOUT_VERSION, WeightFileHeader
from forerun.errors import logger
from forerun.files import lock_for, open_to_read, replacing
from forerun.graph.weights import Weight
from forerun.machine import cache_folder, require_disk_space, reserve_memory
from forerun.quantization.formats import Format, matrix_bytes, pack_matrix
from forerun.quantization.ggml import write_rows
from forerun.system import system

ALIGNMENT = 64
# Another writer counts as stopped if its file does not grow for these seconds, plus the time that a
# slow disk needs to flush the file.
PATIENCE, SLOW_DISK_BYTES_PER_SECOND = 3.0, 200e6
# These keys of a config decide no byte of the weights. Any other may.
INCIDENTAL_KEYS = re.compile(r"_.*|rope_.*|max_position_embeddings")
REMEDY = "set FORERUN_CACHE to another folder"
_mapped: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()  # by this process


@dataclass(frozen=True)
class PackedLayout:
    """Says where each weight lies in the file. A vector has no format, and is plain float32."""

    formats: Mapping[Weight, Format]
    extents: Mapping[Weight, tuple[int, int]]
    size: int

    @classmethod
    def of(cls, weights: list[Weight], formats: Mapping[Weight, Format]) -> "PackedLayout":
        extents = {}
        end = HEADER_BYTES
        for weight in weights:
            begin = end + -end % ALIGNMENT
            format = formats.get(weight)
            size = matrix_bytes(format, *weight.shape) if format else 4 * weight.shape[0]
            end = begin + size * max(1, weight.experts)
            extents[weight] = begin, end
        return cls(formats, extents, end)

    def views(self, packed: NDArray[np.uint8]) -> dict[Weight, NDArray[np.uint8]]:
        return {weight: packed[begin:end] for weight, (begin, end) in self.extents.items()}

    def bytes_of(self, weight: Weight) -> int:
        begin, end = self.extents[weight]
        return end - begin


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key, default=repr).encode()).hexdigest()


class WeightFile:
    """Writes, checks and maps one model's file in the weight cache."""

    def __init__(self, label: str, checkpoint: Checkpoint, layout: PackedLayout) -> None:
        self._checkpoint, self._layout = checkpoint, layout
        formats = [format.name for format in layout.formats.values()]
        files = [file.identity for file in checkpoint.files]
        config = checkpoint.config.values
        settings = {key: config[key] for key in config if not INCIDENTAL_KEYS.fullmatch(key)}
        key = _digest([LAYOUT_VERSION, files, list(layout.extents), formats, settings])
        self._source = files[0].path
        self._header = WeightFileHeader(
            key,
            LAYOUT_VERSION,
            [self._source, *files[0].version],
            layout.size,
            host=socket.gethostname(),
        )
        # The name leaves out all that can go stale, so that a newer file replaces the older.
        parts = [(weight.shape, weight.shard) for weight in layout.extents if weight.shard]
        ending = f"-{_digest([[file.path for file in files], formats, parts])[:16]}{SUFFIX}"
        stem = re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII)[-100:]
        self.path = min(cache_folder().glob(f"*{ending}"), default=cache_folder() / (stem + ending))

    def map(self, threads: int, is_paged: bool = False) -> NDArray[np.uint8]:
        """Maps the file's bytes with no copy, and writes the file first if need be.

        If it cannot be written, the weights are packed in memory. Those that are paged, because
        they do not fit there, cannot do without the file.
        """
        mapping = self._mapping()
        remove_useless()
        if not mapping:
            try:
                mapping = self._created(threads)
            except OSError as error:
                problem = f"cannot write the weight cache in {self.path.parent}: "
                remedy = f"{error.strerror}. Fix that, or {REMEDY}."
                problem += remedy if error.errno else str(error)
                if is_paged:
                    raise OSError(problem) from None
                logger.warning("%s Until then, loading is slower.", problem)
                return self._in_memory(threads)
        if not is_paged:
            system.ask_for_huge_pages(mapping)
        _mapped[self.path] = mapping
        return np.frombuffer(mapping, np.uint8)

    def _mapping(self) -> mmap.mmap | None:
        """Maps the file if it is current and sound, through the handle that it was checked by.

        Only one that was written to or copied since it was made is read to its end.
        """
        with suppress(OSError), open_to_read(self.path) as file:
            header = self._own_header(file)
            if header and (header.is_untouched(file) or header.is_intact(file)):
                header.mark_untouched(file)  # This also tells when it was last used.
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return None

    def _own_header(self, file: BinaryIO) -> WeightFileHeader | None:
        header = WeightFileHeader.read(file)
        is_own = header and (header.key, header.size) == (self._header.key, self._header.size)
        return header if is_own else None

    def _created(self, threads: int) -> mmap.mmap:
        with self._turn():
            if mapping := self._mapping():  # Another process wrote it while this one waited.
                return mapping
            with suppress(OSError), open_to_read(self.path) as old:
                if self._own_header(old):
                    logger.warning("%s is damaged, and is made again", self.path)
            make_room(self._layout.size, self._source, list(_mapped))
            require_disk_space(self.path.parent, self._layout.size, "Packing", REMEDY)
            # A writer that was taken for stopped may finish first, and its file is as good.
            with suppress(FileExistsError), replacing(self.path, secrets.token_hex(4)) as file:
                self._write(file, threads)
            if mapping := self._mapping():
                return mapping
        raise OSError(f"another process has replaced {self.path.name}.")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Waits while another process writes the file, but not for one that has stopped."""
        lock, before = lock_for(self.path), -1
        patience = PATIENCE + self._layout.size / SLOW_DISK_BYTES_PER_SECOND
        while not lock.is_locked and (written := self._written_by_others()) != before:
            before = written
            with suppress(Timeout):
                lock.acquire(patience)
        try:
            yield
        finally:
            lock.release()

    def _written_by_others(self) -> int:
        with suppress(FileNotFoundError):
            return sum(f.stat().st_size for f in self.path.parent.glob(f"{self.path.name}.*"))
        return 0

    def _write(self, file: BinaryIO, threads: int) -> None:
        checksum = 0

        def append(piece: NDArray[np.uint8]) -> None:
            nonlocal checksum
            file.write(piece.data)
            checksum = zlib.crc32(piece.data, checksum)

        file.write(bytes(HEADER_BYTES))
        file.flush()
        self._pack(threads, append)
        self._header._replace(checksum=checksum).write(file)

    def _in_memory(self, threads: int) -> NDArray[np.uint8]:
        memory, end = reserve_memory(self._layout.size, huge_pages=True), HEADER_BYTES

        def append(piece: NDArray[np.uint8]) -> None:
            nonlocal end
            memory[end : end + piece.size] = piece.reshape(-1)
            end += piece.size

        self._pack(threads, append)
        memory.flags.writeable = False
        return memory

    def _pack(self, threads: int, append: Callable[[NDArray[np.uint8]], None]) -> None:
        """Hands all that follows the header to `append`, in order."""
        position, total = HEADER_BYTES, self._layout.size - HEADER_BYTES
        progress = tqdm(total=total, desc="Packing weights", unit="B", unit_scale=True, delay=0.5)
        with progress, ThreadPoolExecutor(min(threads, 8)) as executor:
            for weight, (begin, end) in self._layout.extents.items():
                gap = np.zeros(begin - position, np.uint8)
                for piece in chain([gap], self._pieces(weight, executor)):
                    append(piece)
                    progress.update(piece.nbytes)
                position = end

    def _pieces(self, weight: Weight, executor: Executor) -> Iterator[NDArray[np.uint8]]:
        if format := self._layout.formats.get(weight):
            name, pack = format.name, partial(pack_matrix, format)
        else:
            name, pack = "float32", partial(write_rows, "float32")
        return converted(self._checkpoint, weight, name, pack, executor)
