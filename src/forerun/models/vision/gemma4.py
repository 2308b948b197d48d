"""Builds Gemma 4's image encoder, which scales an image to a fixed number of tokens."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import ClassVar

import numpy as np

from forerun.graph.graph import POSITIONS
from forerun.graph.images import ImageRules
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, Clamp, Gather, Multiply, Scale, Slice
from forerun.graph.ops.norm import Normalize, RmsNorm
from forerun.graph.ops.rope import Rope
from forerun.graph.ops.rows import Input, Lookup
from forerun.graph.weights import Weight
from forerun.model_config import Keys
from forerun.models.blocks import linear
from forerun.models.encoder import table
from forerun.models.vision import parts

ROOT = "model.vision_tower"


class Gemma4(parts.Vision):
    DEFAULTS: ClassVar = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    OWN_KEYS: ClassVar = {"hidden_act": "hidden_activation", "layer_norm_eps": "rms_norm_eps"}
    KEYS = Keys(
        parts.ENCODER_KEYS,
        read="""hidden_activation rms_norm_eps num_key_value_heads pooling_kernel_size standardize
        position_embedding_size use_clipped_linears""",
        harmless="default_output_length",  # The processor's max_soft_tokens decides.
        unsupported="attention_bias",
    )
    PROCESSOR_DEFAULTS: ClassVar = {
        "resample": 3,
        "do_normalize": False,
        "image_mean": 0,
        "image_std": 1,
    }
    TOKENS: ClassVar = {
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
    }

    def __init__(self, settings: parts.VisionSettings, tokens: Mapping[str, str]) -> None:
        super().__init__(settings, tokens)
        own = self.config
        own.choice("num_key_value_heads", [self.model.heads], self.model.heads)
        self.merge = own.size("pooling_kernel_size", 3, most=16)
        self._squares = self.processor.size(
            "max_soft_tokens", 280, parts.MOST_PATCHES // self.merge**2
        )
        self.most_patches = self._squares * self.merge**2
        self.filler = settings.text.size("pad_token_id", 0, least=0)
        is_bidirectional = bool(settings.text.get("use_bidirectional_attention"))
        self.rules = ImageRules(is_bidirectional=is_bidirectional)

    def cut(self, image: parts.Image) -> parts.Cut:
        unit, (width, height) = self.patch_size * self.merge, image.size
        ratio = math.sqrt(self._squares * unit**2 / (width * height))
        across, down = (math.floor(ratio * side / unit) for side in image.size)
        if not down:
            across, down = min(width // height, self._squares), 1
        elif not across:
            across, down = 1, min(height // width, self._squares)
        across = max(across, 1)
        piece = np.asarray(self.resized(image, across * unit, down * unit))
        run = self.placeholder * (across * down)
        return parts.Cut([piece], self.tokens["boi_token_id"] + run + self.tokens["eoi_token_id"])

    def inputs(self, piece: parts.Pixels) -> dict[str, parts.Rows]:
        """Here a patch is [row, column, colour], with values from -1 to 1."""
        inputs = super().inputs(piece)
        count = len(inputs[parts.PATCHES])
        patches = inputs[parts.PATCHES].reshape(count, 3, -1).swapaxes(1, 2).reshape(count, -1)
        return inputs | {parts.PATCHES: 2 * (patches - np.float32(0.5))}

    def encoded(self) -> Op:
        model, positions = self.model, Input(POSITIONS, 2)
        size = self.config.size("position_embedding_size", 10240)
        places = table(f"{ROOT}.patch_embedder.position_embedding_table", 2 * size, model.width)
        places = places._replace(is_reshaped=True)
        x: Op = Add(Lookup(places, positions, 1), Lookup(places, positions, 0, first=size))
        x = Add(x, self.patch_embedding(f"{ROOT}.patch_embedder.input_proj", bias=False))
        angles = self.axial_angles(positions, (1, 0), 100)
        for layer in range(model.num_layers):
            name = f"{ROOT}.encoder.layers.{layer}"
            mixed = self._attention(self._norm(x, f"{name}.input_layernorm"), name, angles)
            x = Add(x, self._norm(mixed, f"{name}.post_attention_layernorm"))
            normed = self._norm(x, f"{name}.pre_feedforward_layernorm")
            gate = self._linear(normed, f"{name}.mlp.gate_proj", model.mlp_width)
            up = self._linear(normed, f"{name}.mlp.up_proj", model.mlp_width)
            inner = Multiply(Activate(gate, model.activation), up)
            down = self._linear(inner, f"{name}.mlp.down_proj", model.width)
            x = Add(x, self._norm(down, f"{name}.post_feedforward_layernorm"))
        return x

    def projected(self, squares: Op) -> Op:
        width, count = self.model.width, self.merge**2
        patches: list[Op] = [Slice(squares, each * width, width) for each in range(count)]
        x: Op = Scale(reduce(Add, patches), math.sqrt(width) / count)
        if self.config.flag("standardize", False):  # Any index names the only row of these tables.
            bias = Lookup(table(f"{ROOT}.std_bias", 1, width), x)
            scale = Lookup(table(f"{ROOT}.std_scale", 1, width), x)
            x = Multiply(Add(x, Scale(bias, -1)), scale)
        normed = Normalize(x, self.model.epsilon, 1.0)
        return linear(normed, "model.embed_vision.embedding_projection", self.text_width)

    def _attention(self, x: Op, layer: str, angles: Op) -> Op:
        name, size = f"{layer}.self_attn", self.model.head_dim
        width = self.model.heads * size
        # Each half of a head turns by itself. In this order, its pairs lie as Rope takes them.
        order = np.arange(width).reshape(-1, 2, 2, size // 4).swapaxes(1, 2).reshape(-1)

        def turned(part: str) -> Op:
            projected = self._linear(x, f"{name}.{part}_proj", width)
            normed = self._norm(projected, f"{name}.{part}_norm", size)
            return Rope(Gather(normed, tuple(order.tolist())), angles, size)

        values = Normalize(self._linear(x, f"{name}.v_proj", width), self.model.epsilon, 1.0, size)
        mixed = self.model.attention(turned("q"), turned("k"), values, scale=1.0)
        return self._linear(mixed, f"{name}.o_proj", x.width)

    def _norm(self, x: Op, name: str, size: int | None = None) -> Op:
        return RmsNorm(x, Weight(f"{name}.weight", (size or x.width,)), self.model.epsilon)

    def _linear(self, x: Op, name: str, channels: int) -> Op:
        def clamped(values: Op, side: str) -> Op:
            if not self.config.flag("use_clipped_linears", False):
                return values
            least = Weight(f"{name}.{side}_min", (1,), is_bound=True)
            most = Weight(f"{name}.{side}_max", (1,), is_bound=True)
            return Clamp(values, least, most)

        return clamped(linear(clamped(x, "input"), f"{name}.linear", channels), "output")
