"""Builds Qwen3.5's image encoder, which sees an image whole and at about its own size."""

import math
from collections.abc import Mapping
from functools import cached_property, reduce
from itertools import product
from typing import ClassVar

import numpy as np

from forerun.errors import ParameterError
from forerun.graph.graph import POSITIONS
from forerun.graph.images import NUM_AXES, ImageRules
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, ScaleRows, Slice
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Input, Lookup
from forerun.layout import Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models.blocks import linear, stacked_linears
from forerun.models.encoder import table
from forerun.models.vision import parts

# A patch's position embedding is a blend of four rows of a square table. These inputs say which.
CORNERS, SHARES = "corners", "shares"
MOST_ASPECT = 200
# This is llama.cpp's limit. The checkpoints allow four times as many, which takes 16 times as long.
USUAL_MOST_TOKENS = 4096
TOWER = "model.visual"


def mrope_sections(text: ModelConfig) -> tuple[int, ...]:
    """Returns the decoder's rotary pairs of each axis."""
    sections = _rope_of(text).over({"mrope_section": text.get("mrope_section", [11, 11, 10])})
    return tuple(map(int, sections.numbers("mrope_section", NUM_AXES)))


def _rope_of(text: ModelConfig) -> ModelConfig:
    return text.section("rope_scaling" if text.get("rope_scaling") else "rope_parameters")


class Qwen35(parts.Vision):
    DEFAULTS: ClassVar = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    OWN_KEYS: ClassVar = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}
    KEYS = Keys(
        parts.ENCODER_KEYS,
        read="depth num_heads spatial_merge_size temporal_patch_size num_position_embeddings",
        harmless="out_hidden_size",
        unsupported="deepstack_visual_indexes",
    )
    PROCESSOR_DEFAULTS: ClassVar = {"resample": 3, "image_mean": 0.5, "image_std": 0.5}
    TOKENS: ClassVar = {
        "image_token_id": "<|image_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }

    def __init__(self, settings: parts.VisionSettings, tokens: Mapping[str, str]) -> None:
        super().__init__(settings, tokens)
        own = self.config
        self.merge = own.size("spatial_merge_size", 2, most=16)
        self._frames = own.size("temporal_patch_size", 2, most=16)
        self._table_side = math.isqrt(own.size("num_position_embeddings", 2304))
        size, area = self.processor.section("size"), self.patch_size**2
        usual = USUAL_MOST_TOKENS * self.merge**2 * area
        usual = min(usual, size.size("longest_edge", usual, most=1 << 62))
        most = self.processor.size("max_pixels", usual, most=1 << 62)
        self._most = min(most, parts.MOST_PATCHES * area)
        self._least = min(self.processor.size("min_pixels", size.get("shortest_edge", 65536)), most)
        # Rounding a thin or a small image up to whole squares may pass the limit.
        self.most_patches = 4 * self._most // area + MOST_ASPECT * self.merge**2
        _rope_of(settings.text).choice("mrope_interleaved", [True], True)
        self.rules = ImageRules(mrope_sections(settings.text))

    @property
    def marker(self) -> str:
        start, end = (self.tokens[f"vision_{each}_token_id"] for each in ("start", "end"))
        return start + self.placeholder + end

    def cut(self, image: parts.Image) -> parts.Cut:
        if max(image.size) > MOST_ASPECT * min(image.size):
            raise ParameterError(f"one of its sides is over {MOST_ASPECT} times the other")
        unit, area = self.patch_size * self.merge, image.width * image.height
        squares = [round(side / unit) for side in image.size]
        if math.prod(squares) * unit**2 > self._most:
            ratio = math.sqrt(area / self._most)
            squares = [max(1, math.floor(side / ratio / unit)) for side in image.size]
        elif math.prod(squares) * unit**2 < self._least:
            ratio = math.sqrt(self._least / area)
            squares = [math.ceil(side * ratio / unit) for side in image.size]
        piece = np.asarray(self.resized(image, squares[0] * unit, squares[1] * unit))
        return parts.Cut([piece], self.placeholder * math.prod(squares))

    def inputs(self, piece: parts.Pixels) -> dict[str, parts.Rows]:
        inputs, last = super().inputs(piece), self._table_side - 1
        places = inputs[POSITIONS]
        exact = places * last / np.maximum(places[-1], 1)
        floor = np.floor(exact)
        corners, shares = [], []
        for step in np.array([*product((0, 1), repeat=2)], np.float32):
            rows, columns = np.minimum(floor + step, last).T
            corners.append(rows * self._table_side + columns)
            shares.append(np.multiply(*(1 - abs(exact - floor - step)).T))
        frames = inputs[parts.PATCHES].reshape(len(places), 3, 1, -1).repeat(self._frames, axis=2)
        return inputs | {
            parts.PATCHES: frames.reshape(len(places), -1),
            CORNERS: np.stack(corners, axis=1),
            SHARES: np.stack(shares, axis=1),
        }

    @cached_property
    def block_results(self) -> list[Op]:
        model, root, results = self.model, TOWER, list[Op]()
        places = table(f"{root}.pos_embed.weight", self._table_side**2, model.width)
        corners, shares = Input(CORNERS, 4), Input(SHARES, 4)
        blend: list[Op] = [
            ScaleRows(Lookup(places, corners, each), Slice(shares, each, 1)) for each in range(4)
        ]
        x = reduce(Add, [*blend, self.patch_embedding(f"{root}.patch_embed.proj", self._frames)])
        angles = self.axial_angles(Input(POSITIONS, 2), (0, 1), 1e4)
        for layer in range(model.num_layers):
            name = f"{root}.blocks.{layer}"
            normed = model.norm(x, f"{name}.norm1")
            *turned, values = stacked_linears(normed, f"{name}.attn.qkv", [model.width] * 3, True)
            queries, keys = (Rope(each, angles, model.head_dim) for each in turned)
            mixed = model.attention(queries, keys, values)
            x = Add(x, linear(mixed, f"{name}.attn.proj", model.width, bias=True))
            normed = model.norm(x, f"{name}.norm2")
            x = Add(x, model.mlp(normed, f"{name}.mlp.linear_fc1", f"{name}.mlp.linear_fc2"))
            results.append(x)
        return results

    def encoded(self) -> Op:
        return self.model.norm(self.block_results[-1], f"{TOWER}.merger.norm")

    def projected(self, squares: Op) -> Op:
        return self.merged(squares, f"{TOWER}.merger")

    def merged(self, squares: Op, name: str) -> Op:
        inner = linear(squares, f"{name}.linear_fc1", squares.width, bias=True)
        inner = Activate(inner, Activation.GELU)
        return linear(inner, f"{name}.linear_fc2", self.text_width, bias=True)
