"""Writes a model as one GGUF file, a few rows at a time."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forerun.checkpoints.convert import converted
from forerun.checkpoints.gguf import naming
from forerun.errors import logger
from forerun.export.metadata import describe
from forerun.files import replacing
from forerun.graph.weights import Weight
from forerun.machine import require_disk_space
from forerun.models import GGUF_ARCHITECTURES
from forerun.models.gguf import Architecture
from forerun.quantization.blocks import floats_of
from forerun.quantization.choice import choose_format
from forerun.quantization.formats import QUANTIZATIONS
from forerun.quantization.ggml import NUMBERS, TYPES, write_rows
from forerun.runner.model import Model

FILE_TYPES = {
    "float32": "ALL_F32",
    "float16": "MOSTLY_F16",
    "bfloat16": "MOSTLY_BF16",
    "q4_0": "MOSTLY_Q4_0",
    "q8_0": "MOSTLY_Q8_0",
}


@dataclass(frozen=True)
class _Tensor:
    weight: Weight  # the whole of it, even if the model reads it in parts
    format: str

    @property
    def shape(self) -> tuple[int, ...]:
        shape, run = self.weight.stored_shape, self.weight.run
        return (shape[0] // run, run) if run else shape

    @property
    def size(self) -> int:
        kind = TYPES[NUMBERS[self.format]]
        return self.weight.num_values // kind.unit_values * kind.unit_bytes


def write_gguf(
    model: Model, format_name: str, extra: Mapping[str, Any], path: Path, threads: int
) -> None:
    """Writes a model to `path`. `extra` is further metadata, such as the tokenizer's."""
    description = describe(model)
    architecture = GGUF_ARCHITECTURES[description.architecture]
    tensors, vectors = tensors_of(model, format_name), description.divisors | description.constants
    # Tied weights that go by the head's name are GGUF's embedding.
    is_tied = not any(each.weight.name == "model.embed_tokens.weight" for each in tensors)
    metadata = {
        "general.file_type": int(gguf.LlamaFileType[FILE_TYPES[format_name]]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **description.metadata,
        **extra,
    }
    total = sum(tensor.size for tensor in tensors)
    with replacing(path) as file, ThreadPoolExecutor(min(threads, 8)) as executor:
        require_disk_space(path.parent, total, "The GGUF file", "write it elsewhere")
        writer = gguf.GGUFWriter(file.name, description.architecture)
        for key, value in metadata.items():
            writer.add_key_value(key, value, value_type(key, value))
        for name, vector in vectors.items():
            writer.add_tensor_info(name, [len(vector)], np.dtype("<f4"), 4 * len(vector))
        for tensor in tensors:
            name = naming.tensor_name(architecture, tensor.weight.name)
            name = "token_embd.weight" if is_tied and name == "output.weight" else name
            kind = gguf.GGMLQuantizationType(NUMBERS[tensor.format])
            writer.add_tensor_info(name, tensor.shape, np.dtype("<f4"), tensor.size, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

        def align() -> None:
            file.write(bytes(-file.seek(0, 2) % writer.data_alignment))

        for vector in vectors.values():
            align()
            file.write(np.array(vector, "<f4").data)
        with tqdm(total=total, desc="Quantizing", unit="B", unit_scale=True, delay=0.5) as progress:
            for tensor in tensors:
                align()
                for piece in _pieces(model, architecture, tensor, executor):
                    progress.update(file.write(piece.data))
        align()


def tensors_of(model: Model, format_name: str) -> list[_Tensor]:
    tensors, unblocked = {}, 0
    for part in model.graph.weights:
        format = format_name if len(part.shape) == 2 and not part.is_sensitive else "float32"
        if model.stored[part] == "mxfp4":  # It is smaller than any format that could be written.
            format = "mxfp4"
        if format in QUANTIZATIONS:
            columns, is_head = part.shape[1], part == model.graph.head
            format = choose_format("float32", "auto", format, columns, is_head).name
            if columns % TYPES[NUMBERS[format]].unit_values:
                format, unblocked = "float16", unblocked + 1
        shape = part.stored_shape[-len(part.shape) :]
        whole = part._replace(shape=shape, first_row=0, stacked_rows=0)
        tensors[whole] = _Tensor(whole, format)
    if unblocked:
        logger.warning(
            "%d matrices are written as float16, since their rows are not whole blocks", unblocked
        )
    return list(tensors.values())


def value_type(key: str, value: Any) -> gguf.GGUFValueType:
    if isinstance(value, int) and not isinstance(value, bool) and not key.endswith("top_k"):
        return gguf.GGUFValueType.UINT32
    return gguf.GGUFValueType.get_type(value)


def _pieces(
    model: Model, architecture: Architecture, tensor: _Tensor, executor: Executor
) -> Iterator[NDArray[np.uint8]]:
    weight, by_head = tensor.weight, architecture.head_order(model.graph, tensor.weight)
    if by_head is not None and "out_proj" in weight.name:
        return converted(
            model.checkpoint,
            weight,
            tensor.format,
            lambda rows: write_rows(tensor.format, floats_of(rows)[:, by_head]),
            executor,
        )
    encode, head_dim = partial(write_rows, tensor.format), model.graph.caches[0].head_dim
    pieces = converted(model.checkpoint, weight, tensor.format, encode, executor)
    rows = by_head
    if rows is None:
        rows = np.argsort(naming.stored_rows(architecture, weight.name, weight.shape[0], head_dim))
    if (np.diff(rows) == 1).all():
        return pieces
    return iter([np.concatenate(list(pieces)).reshape(len(rows), -1)[rows]])
