"""Reads llama.cpp's projector file (mmproj), which holds the image encoder of a GGUF model."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoints.gguf.checkpoint import floats_in, rows_in
from forerun.checkpoints.gguf.header import Header, Tensor
from forerun.checkpoints.gguf.ollama import PIXEL_LIMITS
from forerun.checkpoints.source import RowReader, has_shape
from forerun.errors import ModelError
from forerun.graph.weights import Weight
from forerun.model_config import ModelConfig

KERNEL, SECOND_KERNEL = "v.patch_embd.weight", "v.patch_embd.weight.1"
# This leads from the last parts of Hugging Face's name for a module to the file's.
LAYER_MODULES = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **dict.fromkeys(("self_attn.o_proj", "attn.proj"), "attn_out"),
    **dict.fromkeys(("layer_norm1", "norm1", "input_layernorm"), "ln1"),
    **dict.fromkeys(("layer_norm2", "norm2", "pre_feedforward_layernorm"), "ln2"),
    **dict.fromkeys(("mlp.fc1", "mlp.linear_fc1", "mlp.up_proj"), "ffn_up"),
    **dict.fromkeys(("mlp.fc2", "mlp.linear_fc2", "mlp.down_proj"), "ffn_down"),
    "attn.qkv": "attn_qkv",
    "mlp.gate_proj": "ffn_gate",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
MODULES = {
    **dict.fromkeys(("patch_embedding", "patch_embed.proj", "input_proj"), "v.patch_embd"),
    **dict.fromkeys(("position_embedding", "pos_embed"), "v.position_embd"),
    **dict.fromkeys(("post_layernorm", "merger.norm"), "v.post_ln"),
    "modality_projection.proj": "mm.model.fc",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "embedding_projection": "mm.input_projection",
    "vision_tower": "v",
}
# Each of llama.cpp's projector types leads from its decoders' architectures to Hugging Face's
# model types.
KINDS = {
    "idefics3": {"llama": "idefics3"},
    "qwen3vl_merger": {
        **dict.fromkeys(("qwen35", "qwen35moe", "qwen4exp"), "qwen3_5"),
        **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), "qwen3_vl"),
    },
    "gemma4v": {"gemma4": "gemma4"},
}


def may_read_images(metadata: ModelConfig) -> bool:
    """Says whether a model's file is of a family whose projector is supported."""
    architecture = metadata.get("general.architecture")
    if architecture == "llama":
        return "<fake_token_around_image>" in metadata.get("tokenizer.ggml.tokens", ())
    return any(architecture in decoders for decoders in KINDS.values())


class Projector:
    """Presents a projector's config, preprocessing and tensors under Hugging Face's names."""

    def __init__(self, file: Header, decoder: ModelConfig, text_width: int) -> None:
        """Raises unless it fits the model that has the metadata `decoder`."""
        self.files, metadata, self._tensors = file
        self.path, self.generation_config = self.files[0].path, dict[str, Any]()
        metadata.choice("general.architecture", ["clip"], None)
        own = metadata.prefixed("clip.vision.")
        architecture, stated = (
            decoder.get("general.architecture"),
            metadata.get("clip.projector_type"),
        )
        if metadata.source == decoder.source:  # An encoder in the model's own file has no type.
            stated = next(name for name, decoders in KINDS.items() if architecture in decoders)
        self._kind = own.choice("projector_type", KINDS, stated)
        model_type = KINDS[self._kind].get(architecture)
        # Qwen3.5's projectors have Qwen3-VL's type, and some its width too, but no deep features.
        self._deep_blocks = _deep_blocks(own, self._tensors)
        count = len(self._deep_blocks)
        wanted = decoder.get(f"{architecture}.n_deepstack_layers", count)
        if not model_type or own.size("projection_dim") != text_width or count != wanted:
            raise own.error(f"it is the projector of another model than {decoder.source}")
        # Early converters gave the two matrices of the MLP each other's names.
        width, down = own.size("embedding_length"), self._tensor("v.blk.0.ffn_down.weight").shape
        self._is_swapped = down[-1] == width != down[0]
        values = {
            "model_type": model_type,
            "scale_factor": own.get("projector.scale_factor"),
            "vision_config": self._vision_config(own),
        }
        self.config = ModelConfig(values, metadata.source)
        self.processor = ModelConfig(self._preprocessing(own), metadata.source)

    @property
    def names(self) -> Collection[str]:
        return ()

    def stored_format(self, weight: Weight) -> str:
        name, weight = self._place(weight)
        tensor = self._tensor(name)
        shape = (2, *tensor.shape) if self._has_two_frames(name) else tensor.shape
        if not has_shape(shape, weight.stored_shape, weight.is_reshaped):
            raise ModelError(
                f"{tensor.file}: the tensor {name} has the shape {list(tensor.shape)}, "
                f"but the metadata implies {list(weight.stored_shape)}"
            )
        return "float32" if weight.is_reshaped else tensor.type.name

    def check_unused(self, used: Collection[Weight]) -> None:
        known = {*(self._place(weight)[0] for weight in used), SECOND_KERNEL}
        if unknown := [name for name in self._tensors if name[:2] == "v." and name not in known]:
            raise ModelError(f"{self.path}: the tensor {unknown[0]:.80} is not supported")

    @contextmanager
    def reading(self, weight: Weight) -> Iterator[RowReader]:
        name, weight = self._place(weight)
        first = weight.first_row
        if weight.is_reshaped or len(weight.shape) == 1:
            values = self._whole(name).reshape(weight.stored_shape)
            yield lambda begin, end: values[first + begin : first + end]
        else:
            tensor = self._tensors[name]
            with tensor.file.opened():
                yield lambda begin, end: rows_in(name, tensor, first + begin, first + end)

    def _whole(self, name: str) -> NDArray[np.float32]:
        """Returns a tensor's values, in the order that they have on Hugging Face."""
        values = floats_in(name, self._tensor(name))
        if self._has_two_frames(name):
            return np.stack([values, floats_in(name, self._tensors[SECOND_KERNEL])], axis=2)
        return np.moveaxis(values, 1, -1) if (name, self._kind) == (KERNEL, "gemma4v") else values

    def _has_two_frames(self, name: str) -> bool:
        second = self._tensors.get(SECOND_KERNEL) if name == KERNEL else None
        return second is not None and second.shape == self._tensors[KERNEL].shape

    def _place(self, weight: Weight) -> tuple[str, Weight]:
        """Returns the name of a weight's tensor, and the weight as a part of that. Ollama has the
        queries, keys and values apart.
        """
        name = self._name(weight)
        if ".attn_qkv." not in name or name in self._tensors:
            return name, weight
        part = "qkv"[weight.first_row // weight.shape[0]]
        return name.replace("qkv", part), weight._replace(first_row=0, stacked_rows=0)

    def _name(self, weight: Weight) -> str:
        name = weight.name.replace(".linear.", ".")
        name = name.replace("position_embedding_table", "position_embedding.weight")
        module, _, ending = name.rpartition(".")
        if layer := re.search(r"\.(?:layers|blocks)\.(\d+)\.(.+)", module):
            own, swaps = LAYER_MODULES[layer[2]], {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            return f"v.blk.{layer[1]}.{swaps.get(own, own) if self._is_swapped else own}.{ending}"
        if merger := re.search(r"\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)", name):
            return f"v.deepstack.{self._deep_blocks[int(merger[1])]}.{merger[2]}"
        return next(f"{own}.{ending}" for key, own in MODULES.items() if module.endswith(key))

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ModelError(f"the tensor {name} is missing from {self.path}")
        return self._tensors[name]

    def _vision_config(self, own: ModelConfig) -> Mapping[str, Any]:
        width, heads = own.size("embedding_length"), own.size("attention.head_count")
        places = math.prod(self._tensor("v.position_embd.weight").shape) // width
        head_norm = self._tensors.get("v.blk.0.attn_q_norm.weight")
        return {
            "hidden_size": width,
            # Early files state another width than their tensors have.
            "intermediate_size": math.prod(self._tensor("v.blk.0.ffn_up.weight").shape) // width,
            "num_hidden_layers": own.size("block_count"),
            "num_attention_heads": heads,
            "head_dim": math.prod(head_norm.shape) if head_norm else None,
            "layer_norm_eps": own.get("attention.layer_norm_epsilon"),
            "image_size": own.get("image_size"),
            "patch_size": own.size("patch_size"),
            "spatial_merge_size": own.get("spatial_merge_size"),
            "num_position_embeddings": places,
            "position_embedding_size": places // 2,
            "pooling_kernel_size": own.get("projector.scale_factor"),
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self._tensors,
            "standardize": "v.std_scale" in self._tensors,
            "deepstack_visual_indexes": self._deep_blocks,
            "rope_parameters": {"rope_theta": own.get("rope.freq_base")},
        }

    def _preprocessing(self, own: ModelConfig) -> Mapping[str, Any]:
        colours = {key: own.get(key) for key in ("image_mean", "image_std")}
        if self._deep_blocks:  # Ollama's files state the processor's limits.
            limits = {key: own.get(theirs) or None for key, theirs in PIXEL_LIMITS.items()}
            return colours | {"size": limits}
        return colours | {"size": {"longest_edge": own.get("preproc_image_size")}}


def _deep_blocks(own: ModelConfig, tensors: Collection[str]) -> list[int]:
    """Returns the blocks that give deep features: those that are marked, or have a merger."""
    marks = own.get("is_deepstack_layers")
    marked = [block for block, mark in enumerate(marks) if mark] if isinstance(marks, list) else []
    mergers = (re.match(r"v\.deepstack\.(\d{1,9})\.", name) for name in tensors)
    return sorted({*marked, *(int(merger[1]) for merger in mergers if merger)})
