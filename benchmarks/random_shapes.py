"""Gives a shape the formats of a GGUF file, with random weights, for Forerun and for llama.cpp."""

import re
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from gpu import shape_folder

from forerun.checkpoints.packed import PackedLayout
from forerun.graph.weights import Weight
from forerun.quantization.formats import FORMATS
from forerun.runner.model import Model


def _format_name(model: Model, weight: Weight, mixture: str) -> str:
    """Returns a matrix's format. Q4_K_M gives more bits to the head, and to two matrices in half of
    the layers: the first and the last eighth, and every third between.
    """
    if mixture != "q4_k_m":
        return mixture
    layers = len(model.graph.layers)
    if found := re.search(r"\.(\d+)\..*(v|down)_proj", weight.name):
        layer, eighth = int(found[1]), layers // 8
        if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2:
            return "q6_k"
    return "q6_k" if weight == model.graph.head else "q4_k"


def random_model(shape: str, mixture: str) -> Model:
    """Returns a shape in one format, or in q4_k_m. The tiny one grows to whole units."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}
    overrides = sizes if shape == "tiny" else {}
    model = Model.to_generate(shape_folder(shape), load_format="dummy", hf_overrides=overrides)
    formats = {w: FORMATS[_format_name(model, w, mixture)] for w in model.layout.formats}
    return replace(model, layout=PackedLayout.of(model.graph.weights, formats))


def write_gguf(model: Model, path: Path) -> None:
    """Writes a Llama or a Qwen3 with no tokenizer. Its scales are small, so all stays finite."""
    values, cache, layers = model.config.values, model.graph.caches[0], len(model.graph.layers)
    architecture = gguf.MODEL_ARCH[values["model_type"].upper()]
    writer = gguf.GGUFWriter(path, values["model_type"], use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(model.context_length)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(values["intermediate_size"])
    writer.add_head_count(values["num_attention_heads"])
    writer.add_head_count_kv(cache.heads)
    writer.add_key_length(cache.head_dim)
    writer.add_value_length(cache.head_dim)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    names, generator = gguf.get_tensor_name_map(architecture, layers), np.random.default_rng(0)
    for weight in model.graph.weights:
        name = str(names.get_name(weight.name, try_suffixes=[".weight"]))
        if weight not in model.layout.formats:
            writer.add_tensor(name, np.ones(weight.shape, np.float32))
            continue
        kind = gguf.GGMLQuantizationType[model.layout.formats[weight].name.upper()]
        row = generator.integers(
            0, 8, gguf.quant_shape_to_byte_shape(weight.shape, kind)[1], np.uint8
        )
        writer.add_tensor(name, np.tile(row, (weight.shape[0], 1)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
