"""Builds the image encoder of SmolVLM and Idefics3, which sees tiles and then the whole image."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from forerun.arithmetic import ceil_div
from forerun.graph.graph import POSITIONS
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Add
from forerun.graph.ops.rows import Input, Lookup
from forerun.model_config import Keys
from forerun.models.blocks import linear
from forerun.models.encoder import table
from forerun.models.vision import parts

FENCE, WHOLE = "<fake_token_around_image>", "<global-img>"
LONGEST_EDGE = 4096


class SmolVlm(parts.Vision):
    DEFAULTS: ClassVar = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    KEYS = Keys(parts.ENCODER_KEYS, read="image_size")
    PROCESSOR_DEFAULTS: ClassVar = {"resample": 1, "image_mean": 0.5, "image_std": 0.5}
    TOKENS: ClassVar = {"image_token_id": "<image>"}

    def __init__(self, settings: parts.VisionSettings, tokens: Mapping[str, str]) -> None:
        super().__init__(settings, tokens)
        self.merge = settings.whole.size("scale_factor", 2)
        most = min(LONGEST_EDGE, math.isqrt(parts.MOST_PATCHES) * self.patch_size)
        self._tile = self.config.size("image_size", least=self.patch_size * self.merge, most=most)
        self._side = self._tile // (self.patch_size * self.merge) * self.merge  # in patches
        self.most_patches = self._side**2
        self.processor.section("max_image_size").choice("longest_edge", [self._tile], self._tile)
        self._longest = self.processor.section("size").size("longest_edge", 4 * self._tile)
        self._splits = self.processor.flag("do_image_splitting", True)

    def cut(self, image: parts.Image) -> parts.Cut:
        tile, longest = self._tile, min(self._longest, LONGEST_EDGE)
        run = self.placeholder * (self._side // self.merge) ** 2
        image = self.resized(image, *_fitted(image.size, longest, 2))
        pieces, text = [], ""
        if self._splits:
            image = self.resized(image, *_fitted(image.size, ceil_div(longest, tile) * tile, tile))
        if self._splits and max(image.size) > tile:
            pixels = np.asarray(image)
            for row in range(image.height // tile):
                for column in range(image.width // tile):
                    pieces.append(pixels[row * tile :, column * tile :][:tile, :tile])
                    text += f"{FENCE}<row_{row + 1}_col_{column + 1}>{run}"
                text += "\n"
            text += "\n"
        pieces.append(np.asarray(self.resized(image, tile, tile)))
        used = self._side * self.patch_size
        return parts.Cut(
            [each[:used, :used] for each in pieces], f"{text}{FENCE}{WHOLE}{run}{FENCE}"
        )

    def inputs(self, piece: parts.Pixels) -> dict[str, parts.Rows]:
        inputs = super().inputs(piece)
        rows, columns = inputs[POSITIONS].T
        return inputs | {POSITIONS: (rows * self._side + columns)[:, None]}

    def encoded(self) -> Op:
        model, root = self.model, "model.vision_model"
        places = table(f"{root}.embeddings.position_embedding.weight", self._side**2, model.width)
        patches = self.patch_embedding(f"{root}.embeddings.patch_embedding")
        x: Op = Add(Lookup(places, Input(POSITIONS, 1)), patches)
        for layer in range(model.num_layers):
            name = f"{root}.encoder.layers.{layer}"
            normed = model.norm(x, f"{name}.layer_norm1")
            queries, keys, values = (
                linear(normed, f"{name}.self_attn.{part}_proj", model.width, bias=True)
                for part in "qkv"
            )
            mixed = model.attention(queries, keys, values)
            x = Add(x, linear(mixed, f"{name}.self_attn.o_proj", model.width, bias=True))
            normed = model.norm(x, f"{name}.layer_norm2")
            x = Add(x, model.mlp(normed, f"{name}.mlp.fc1", f"{name}.mlp.fc2"))
        return model.norm(x, f"{root}.post_layernorm")

    def projected(self, squares: Op) -> Op:
        return linear(squares, "model.connector.modality_projection.proj", self.text_width)


def _fitted(size: tuple[int, int], longest: int, unit: int) -> tuple[int, int]:
    """Returns the size whose longer side is `longest`, and whose other is in whole units."""
    aspect = size[0] / size[1]
    shorter = int(longest / aspect if aspect >= 1 else longest * aspect)
    shorter = max(ceil_div(shorter, unit) * unit, 1 if unit == 2 else unit)
    return (longest, shorter) if aspect >= 1 else (shorter, longest)
