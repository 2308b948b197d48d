"""Builds Phi-3 and Phi-4, with stacked projections, partial rotary embeddings and a window."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.family import Family
from forerun.models.keys import DECODER
from forerun.models.rope import rotary_angles

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
KEYS = Keys(
    DECODER,
    read="sliding_window layer_types",
    harmless="resid_pdrop embd_pdrop",
    only={"full_attn_mod": [1], "interpolate_factor": [1]},
    unsupported="attention_bias mlp_bias lm_head_bias",
)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = replace(Decoder.read(config, tensors), is_stacked=True)
    angles = rotary_angles(config, model.head_dim, may_be_partial=True)
    windows = layer_windows(config, [True] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows))


GGUF = gguf.Architecture(
    ("phi3",),
    tensors={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    stacks_qkv=True,
    has_frequency_tensors=True,
)
# A model without LongRoPE has its two tensors all the same, with nothing in them.
OLLAMA = gguf.Dialect(
    "phi3",
    lambda file: any(not all(tensor.shape) for tensor in file.tensors.values()),
    tensors={r"rope_factors_(long|short)\.weight": None},
)

FAMILY = Family(
    {"Phi3ForCausalLM": "phi3"}, build, KEYS, DEFAULTS, in_gguf={"phi3": GGUF}, in_ollama=[OLLAMA]
)
