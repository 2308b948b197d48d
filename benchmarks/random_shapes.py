"""Gives a shape the formats of a GGUF file, with random weights, for Forerun and for llama.cpp."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gpu import shape_folder

from forerun.checkpoints.gguf import naming
from forerun.checkpoints.packed import PackedLayout
from forerun.config.arguments import EngineArgs
from forerun.engine.deployment import Deployment, describe
from forerun.export import gguf_file, metadata
from forerun.graph.weights import Weight
from forerun.models import GGUF_ARCHITECTURES
from forerun.quantization.formats import FORMATS
from forerun.runner.model import Model

MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}


def _format_name(model: Model, weight: Weight, mixture: str) -> str:
    """Returns a matrix's format. Q4_K_M gives more bits to the head, and to two matrices in half of
    the layers: the first and the last eighth, and every third between.
    """
    if weight.is_sensitive or mixture != "q4_k_m":
        return "float32" if weight.is_sensitive else mixture
    layers = len(model.graph.layers)
    if found := re.search(r"\.(\d+)\..*\b(v|down)_proj", weight.name):
        layer, eighth = int(found[1]), layers // 8
        if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2:
            return "q6_k"
    return "q6_k" if weight == model.graph.head else "q4_k"


def random_deployment(shape: str, mixture: str, **settings: Any) -> Deployment:
    """Returns a shape in one format, or in q4_k_m. The tiny one grows to whole units."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}
    settings = {"device": "cpu", "hf_overrides": sizes if shape == "tiny" else {}} | settings
    described = describe(EngineArgs(shape_folder(shape), load_format="dummy", **settings))
    model = described.model
    formats = {w: FORMATS[_format_name(model, w, mixture)] for w in model.layout.formats}
    model = replace(model, layout=PackedLayout.of(model.graph.weights, formats))
    return replace(described, model=model)


def random_model(shape: str, mixture: str) -> Model:
    return random_deployment(shape, mixture).model


def write_gguf(model: Model, path: Path) -> None:
    """Writes a model with no tokenizer. Its scales are small, so all stays finite."""
    name, values, *_ = metadata.describe(model)
    writer, generator = gguf.GGUFWriter(path, name), np.random.default_rng(0)
    for key, value in (values | {"tokenizer.ggml.model": "none"}).items():
        writer.add_key_value(key, value, gguf_file.value_type(key, value))
    for tensor in gguf_file.tensors_of(model, "float32"):
        stored, shape = (
            naming.tensor_name(GGUF_ARCHITECTURES[name], tensor.weight.name),
            tensor.shape,
        )
        format = _format_name(model, tensor.weight, "q4_k_m")
        if len(tensor.weight.shape) < 2 or format == "float32":
            noise = generator.random(shape, np.float32) / np.float32(shape[-1])
            writer.add_tensor(stored, -noise if tensor.weight.is_rate else noise)
            continue
        kind = gguf.GGMLQuantizationType[format.upper()]
        shape = gguf.quant_shape_to_byte_shape(shape, kind)
        row = generator.integers(0, 8, shape[-1], np.uint8)
        writer.add_tensor(stored, np.broadcast_to(row, shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
