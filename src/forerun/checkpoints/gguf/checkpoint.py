"""Reads a GGUF file, or a set of them, as the checkpoint that it was converted from."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.gguf import naming, ollama
from forerun.checkpoints.gguf.config import config_of
from forerun.checkpoints.gguf.fused import with_qkv_apart
from forerun.checkpoints.gguf.generation import generation_config_of
from forerun.checkpoints.gguf.header import Header, Tensor, read_header
from forerun.checkpoints.source import RowReader, expert_count_fault, has_shape
from forerun.checkpoints.tensor_names import is_spare
from forerun.errors import ModelError
from forerun.graph.weights import Weight
from forerun.layout import MAX_HEAD_DIM
from forerun.models import GGUF_ARCHITECTURES
from forerun.quantization.blocks import Rows, floats_of, scaled
from forerun.quantization.choice import FP8

SCALED_TYPES = ("nvfp4", FP8)
# Of these tensors beside such a matrix, all but the first serve to round activations and caches.
SCALE_ENDINGS = ("scale", "input_scale", "k_scale", "v_scale")


def decoded(name: str, tensor: Tensor, data: NDArray[np.uint8]) -> Rows:
    if tensor.type.read is None:
        raise _unreadable(name, tensor)
    with np.errstate(all="ignore"):  # Values that are not finite are refused later, by name.
        return tensor.type.read(tensor.type.name, data)


def _unreadable(name: str, tensor: Tensor) -> ModelError:
    return ModelError(
        f"{tensor.file}: the tensor {name} has the unsupported type {tensor.type.name}; "
        "use another quantization of the model"
    )


def floats_in(name: str, tensor: Tensor) -> NDArray[np.float32]:
    """Returns all of a small tensor."""
    return _vector(name, tensor, tensor.stored_bytes.read()).reshape(tensor.shape)


def rows_in(name: str, tensor: Tensor, begin: int, end: int) -> Rows:
    return decoded(name, tensor, tensor.stored_bytes[begin:end])


def _vector(name: str, tensor: Tensor, data: NDArray[np.uint8]) -> NDArray[np.float32]:
    return floats_of(decoded(name, tensor, data)).reshape(-1)


class GgufCheckpoint:
    """Presents a GGUF model's config and tensors under Hugging Face's names."""

    def __init__(self, path: Path) -> None:
        self.files, metadata, tensors = ollama.translated(read_header(path))
        self.path, self.metadata = self.files[0].path, metadata
        metadata.choice("general.type", ["model"], "model")
        name = metadata.choice("general.architecture", GGUF_ARCHITECTURES, None)
        self._architecture = GGUF_ARCHITECTURES[name]
        self._tensors = with_qkv_apart(tensors, self._architecture)
        divisors = {n: self._divisors(n) for n in naming.FREQUENCY_TENSORS if n in self._tensors}
        vocabulary = self.tensor("token_embd.weight").shape[0]
        own = {n: t for n, t in self._tensors.items() if not ollama.ENCODER_TENSORS.match(n)}
        self.config = config_of(metadata, own, vocabulary, divisors)
        self.generation_config = generation_config_of(metadata)
        # Only these three are looked for: the config says what else there is.
        mtp = f"model.layers.{self.config.size('num_hidden_layers')}.eh_proj.weight"
        sought = "model.embed_tokens.weight", "lm_head.weight", mtp
        self.names = [
            n for n in sought if naming.tensor_name(self._architecture, n) in self._tensors
        ]

    @property
    def is_only_mtp(self) -> bool:
        """Says whether the file has a model's MTP layer, and not its first layer."""
        has_mtp = any(name.endswith(".eh_proj.weight") for name in self.names)
        return has_mtp and not any(name.startswith("blk.0.") for name in self._tensors)

    def own_projector(self) -> Header | None:
        """Returns the image encoder, if it lies in the model's file, as in Ollama's."""
        if not any(name.startswith("v.") for name in self._tensors):
            return None
        return ollama.projector_in(Header(self.files, self.metadata, self._tensors))

    def rows_of(self, name: str) -> int:
        """Returns the rows of the tensor that has this name in the file, or 0 if there is none."""
        return self._tensors[name].shape[0] if name in self._tensors else 0

    def stored_format(self, weight: Weight) -> str:
        name, weight = self._place(weight)
        tensor, shape = self.tensor(name), weight.stored_shape
        if not has_shape(tensor.shape, shape):
            raise self.metadata.error(
                f"the tensor {name} has the shape {list(tensor.shape)}, "
                f"but the metadata implies {list(shape)}{expert_count_fault(weight, tensor.shape)}"
            )
        if tensor.type.read is None:
            raise _unreadable(name, tensor)
        return tensor.type.name

    def check_unused(self, used: Collection[Weight]) -> None:
        names = {self._place(weight)[0] for weight in used}
        for name in [each for each in names if self.tensor(each).type.name in SCALED_TYPES]:
            names |= {name.removesuffix("weight") + ending for ending in SCALE_ENDINGS}
        blocks = self.metadata.size(f"{self.metadata.get('general.architecture')}.block_count")
        drafting_layers = range(self.config.size("num_hidden_layers"), blocks)
        for name in self._tensors:
            is_encoder = ollama.ENCODER_TENSORS.match(name)
            layer = re.match(r"blk\.(\d{1,9})\.", name)
            is_drafter = layer and int(layer[1]) in drafting_layers
            is_known = name in names or name in naming.FREQUENCY_TENSORS
            if not (is_known or is_encoder or is_drafter or is_spare(name, self.config)):
                raise self.metadata.error(f"the tensor {name:.80} is not supported")

    @contextmanager
    def reading(self, weight: Weight) -> Iterator[RowReader]:
        name, weight = self._place(weight)
        tensor, head_dim = self.tensor(name), self.config.size("head_dim")
        count = weight.stacked_rows or weight.shape[0]
        order = naming.stored_rows(self._architecture, weight.name, count, head_dim)
        rows, data = order[weight.first_row :], tensor.stored_bytes
        if weight.expert is not None:
            data = data.reshape(weight.experts, -1, *data.shape[1:]).at(weight.expert)
        if len(weight.shape) == 1:
            yield lambda begin, end: _vector(name, tensor, data.read())[rows[begin:end]]
            return
        scale = self._scale(name, weight)
        with tensor.file.opened():
            yield lambda begin, end: scaled(decoded(name, tensor, data[rows[begin:end]]), scale)

    def _scale(self, name: str, weight: Weight) -> float:
        """Returns the factor of a whole matrix, which a tensor beside it may hold."""
        own = name.removesuffix("weight") + "scale"
        if self._tensors[name].type.name not in SCALED_TYPES or own not in self._tensors:
            return 1
        if own.split(".", 2)[-1] in self._architecture.tensors.values():
            return 1  # The family has a weight of this name, which its graph applies.
        tensor = self._tensors[own]
        if tensor.shape != (weight.experts or 1,):
            raise ModelError(f"{tensor.file}: the tensor {own} has the shape {list(tensor.shape)}")
        return float(floats_in(own, tensor)[weight.expert or 0])

    def _place(self, weight: Weight) -> tuple[str, Weight]:
        """Returns the name of a weight's tensor, and the weight as a part of that."""
        name = naming.tensor_name(self._architecture, weight.name)
        for pair, both in naming.FUSED_TENSORS.items():
            for is_second, part in enumerate(pair):
                fused = name.replace(f".{part}.", f".{both}.")
                if name not in self._tensors and fused in self._tensors:
                    own = weight.stacked_rows or weight.shape[0]
                    rows = max(own + 1, (0, *self._tensors[fused].shape)[-2])
                    first = weight.first_row + (rows - own if is_second else 0)
                    return fused, weight._replace(first_row=first, stacked_rows=rows)
        return name, weight

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ModelError(f"the tensor {name} is missing from {self.metadata.source}")
        return self._tensors[name]

    def _divisors(self, name: str) -> list[float]:
        tensor = self._tensors[name]
        if len(tensor.shape) != 1 or not 0 < tensor.shape[0] <= MAX_HEAD_DIM:
            raise ModelError(f"{tensor.file}: the tensor {name} has the shape {list(tensor.shape)}")
        return [float(value) for value in floats_in(name, tensor)]
