"""Keeps the weight cache: weights in the kernels' layout, written once and memory-mapped.

A file is a header, then each weight at a cache-line boundary. It holds nothing that the checkpoint
does not, so one that fails its check is simply written again.
"""

import hashlib
import json
import logging
import mmap
import re
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forerun.checkpoints.convert import converted
from forerun.checkpoints.source import Checkpoint, fingerprint_of
from forerun.checkpoints.weight_file_header import HEADER_BYTES, WeightFileHeader
from forerun.files import lock_for, replacing
from forerun.graph.weights import Weight
from forerun.machine import ask_for_huge_pages, cache_folder, require_disk_space
from forerun.quantization.formats import Format, matrix_bytes, pack_matrix
from forerun.quantization.ggml import write_rows

LAYOUT_VERSION = 3  # Raise it whenever the same checkpoint would give other bytes.
SUFFIX = ".weights"
ALIGNMENT = 64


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

    def bytes_of(self, weight: Weight) -> int:
        begin, end = self.extents[weight]
        return end - begin


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


class WeightFile:
    """Writes, checks and maps one model's file in the weight cache."""

    def __init__(self, label: str, checkpoint: Checkpoint, layout: PackedLayout) -> None:
        self._checkpoint, self._layout = checkpoint, layout
        formats = [format.name for format in layout.formats.values()]
        files = list(map(fingerprint_of, checkpoint.files))
        settings = repr(checkpoint.config.get("quantization_config"))
        version = _digest([LAYOUT_VERSION, files, list(layout.extents), formats, settings])
        self._stamp = WeightFileHeader(version, LAYOUT_VERSION, list(files[0]), layout.size)
        # The name leaves out all that can go stale, so that a newer file replaces the older.
        parts = [(weight.shape, weight.shard) for weight in layout.extents if weight.shard]
        ending = f"-{_digest([[path for path, *_ in files], formats, parts])[:16]}{SUFFIX}"
        stem = re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII)[-100:]
        self.path = min(cache_folder().glob(f"*{ending}"), default=cache_folder() / (stem + ending))

    def is_ready(self) -> bool:
        """Says whether the file is current and sound. Only one that was written to or copied since
        it was made is read to its end.
        """
        stamp = WeightFileHeader.read(self.path)
        with suppress(OSError):
            if stamp and (stamp.key, stamp.size) == (self._stamp.key, self._stamp.size):
                return stamp.is_untouched(self.path) or stamp.is_intact(self.path)
        return False

    def map(self, threads: int, huge_pages: bool = True) -> NDArray[np.uint8]:
        """Maps the file's bytes with no copy, and writes the file first if need be."""
        if not self.is_ready():
            self._create(threads)
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if huge_pages:
            ask_for_huge_pages(mapping)
        return np.frombuffer(mapping, np.uint8)

    def _create(self, threads: int) -> None:
        remedy = "set FORERUN_CACHE to another folder"
        try:
            with lock_for(self.path):
                if self.is_ready():  # Another process wrote it while this one waited.
                    return
                if (stamp := WeightFileHeader.read(self.path)) and stamp.key == self._stamp.key:
                    logging.getLogger("forerun").warning(
                        "%s is damaged, and is made again", self.path
                    )
                with replacing(self.path) as file:
                    require_disk_space(self.path.parent, self._layout.size, "Packing", remedy)
                    self._write(file, threads)
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(
                f"cannot write the weight cache in {self.path.parent}: {error.strerror}. "
                f"Fix that, or {remedy}."
            ) from None

    def _write(self, file: BinaryIO, threads: int) -> None:
        checksum, total = 0, self._layout.size - file.write(bytes(HEADER_BYTES))
        progress = tqdm(total=total, desc="Packing weights", unit="B", unit_scale=True, delay=0.5)
        with progress, ThreadPoolExecutor(min(threads, 8)) as executor:
            for weight, (begin, _) in self._layout.extents.items():
                gap = np.zeros(begin - file.tell(), np.uint8)
                for piece in chain([gap], self._pieces(weight, executor)):
                    progress.update(file.write(piece.data))
                    checksum = zlib.crc32(piece.data, checksum)
        self._stamp._replace(checksum=checksum).write(file)

    def _pieces(self, weight: Weight, executor: Executor) -> Iterator[NDArray[np.uint8]]:
        if format := self._layout.formats.get(weight):
            name, pack = format.name, partial(pack_matrix, format)
        else:
            name, pack = "float32", partial(write_rows, "float32")
        return converted(self._checkpoint, weight, name, pack, executor)
