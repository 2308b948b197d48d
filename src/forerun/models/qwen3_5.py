"""Builds Qwen3.5's text model, dense or with experts, in which most layers are recurrent."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.recurrent import Scan
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import answers, gguf, llama, qwen3_moe
from forerun.models.blocks import FULL, Decoder, layer_kinds, zero_centered_norm
from forerun.models.experts import EXPERT_KEYS, MLX_NAMES, Experts
from forerun.models.family import Family, Naming
from forerun.models.keys import WITH_IMAGES
from forerun.models.recurrent import RECURRENT, GatedDeltaNet, ScanSizes, gguf_sizes, gguf_tensors
from forerun.models.rope import rotary_angles

DEFAULTS = {
    "max_position_embeddings": 32768,
    "ignores_mrope": True,  # For text, the three axes of its RoPE all have the token's position.
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SCAN_KEYS = """linear_num_value_heads linear_num_key_heads linear_value_head_dim linear_key_head_dim
linear_conv_kernel_dim"""
KEYS = Keys(
    llama.BIASED,
    WITH_IMAGES,
    EXPERT_KEYS,
    read=f"""{SCAN_KEYS} layer_types full_attention_interval output_gate_type moe_intermediate_size
    shared_expert_intermediate_size mrope_section vision_start_token_id vision_end_token_id
    mtp_use_dedicated_embeddings""",
    harmless="mtp_num_hidden_layers mamba_ssm_dtype use_qk_norm",
    only={"attn_output_gate": [True], "norm_topk_prob": [True], "decoder_sparse_step": [1]},
    unsupported="layer_scale linear_allow_neg_eigval mlp_only_layers",
)
GATES = {"silu": Activation.SILU, "swish": Activation.SILU, "sigmoid": Activation.SIGMOID}


def decoder(config: ModelConfig, tensors: Collection[str]) -> tuple[Decoder, Op, Experts | None]:
    """Returns the decoder, its rotary angles and any experts, which its MTP layer has too."""
    experts = None
    if config.get("num_experts"):
        width = config.size("shared_expert_intermediate_size")
        experts = Experts.read(config, 256, "moe_intermediate_size")
        experts = replace(experts, shared_width=width, gates_shared=True)
        config = config.changed(intermediate_size=width)
    model = llama.decoder(config, tensors)
    model = replace(model, qk_norm="head", normalization=zero_centered_norm, gates_attention=True)
    return model, rotary_angles(config, model.head_dim, may_be_partial=True), experts


def recurrent_layers(config: ModelConfig, count: int, other_name: str = FULL) -> list[int]:
    """`other_name` is one more by which a config may call a layer of attention."""
    period = config.size("full_attention_interval", 4)
    usual = [RECURRENT if (layer + 1) % period else FULL for layer in range(count)]
    kinds = layer_kinds(config, {RECURRENT: RECURRENT, FULL: FULL, other_name: FULL}, usual)
    return [layer for layer, kind in enumerate(kinds) if kind == RECURRENT]


def delta_net(config: ModelConfig) -> GatedDeltaNet:
    return GatedDeltaNet(
        ScanSizes.read(config, SCAN_KEYS),
        config.flag("heads_take_turns", False),
        GATES[config.choice("output_gate_type", GATES, "silu")],
    )


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model, angles, experts = decoder(config, tensors)
    mixers = dict.fromkeys(recurrent_layers(config, model.num_layers), delta_net(config))
    return model.head(model.layers(model.embed(), angles, mlp=experts, mixers=mixers))


def _is_from_mlx(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Says whether the convolutions are [channels, taps, 1], which is how MLX itself tells."""
    own = (shape for name, shape in shapes.items() if name.endswith(".linear_attn.conv1d.weight"))
    return any(shape[2:] == (1,) and shape[1] > 1 for shape in own)


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    values: gguf.Values = {"linear_value_head_dim": file.value_dim}
    if isinstance(sections := file.own.get("rope.dimension_sections"), list):
        values["mrope_section"] = sections[:3]
    if file.own.get(key := "attention.recurrent_layers") is None:
        return values | {"full_attention_interval": file.own.size("full_attention_interval", 4)}
    return values | {"layer_types": [RECURRENT if each else FULL for each in file.by_layer(key)]}


def _to_gguf(model: gguf.Built) -> gguf.Values:
    pairs = next(op.width // 2 for op in model.graph.ops if isinstance(op, RopeCosSin))
    return {
        "attention.recurrent_layers": [not heads for heads in model.kv_heads],
        "rope.dimension_sections": [*((pairs + 2 - axis) // 3 for axis in range(3)), 0],
    }


def _head_order(graph: Graph, weight: Weight) -> NDArray[np.intp] | None:
    """Has the recurrent heads take turns in their keys, where in a folder neighbours share one."""
    if ".linear_attn." not in weight.name or ".norm." in weight.name:
        return None
    scan = next(op for op in graph.ops if isinstance(op, Scan))
    heads = np.argsort(scan.key_heads, kind="stable").reshape(max(scan.key_heads) + 1, -1).T
    size = weight.shape[-1 if "out_proj" in weight.name else 0]
    shared = 2 * scan.keys.width * (weight.run or 1) if re.search("qkv|conv1d", weight.name) else 0
    own = np.arange(shared, size).reshape(heads.size, -1)[heads.reshape(-1)]
    return np.concatenate([np.arange(shared), own.reshape(-1)])


_INPUTS = {"qkv": "attn_qkv", "z": "attn_gate", "a": "ssm_alpha", "b": "ssm_beta"}
GGUF = gguf.Architecture(
    ("qwen3_5", "qwen3_5_text"),
    tensors=gguf.LATE_NORM
    | gguf_tensors("linear_attn")
    | {f"linear_attn.in_proj_{ours}": theirs for ours, theirs in _INPUTS.items()},
    gates_attention=True,
    head_order=_head_order,
    sizes=gguf_sizes(SCAN_KEYS),
    settings={"heads_take_turns": True},
    fixed={"ssm.v_head_reordered": (True,), "rope.mrope_interleaved": (True,)},
    read=_from_gguf,
    read_keys="""ssm.inner_size rope.dimension_sections attention.recurrent_layers
    full_attention_interval""",
    write=_to_gguf,
)
GGUF_WITH_EXPERTS = GGUF._replace(
    model_types=("qwen3_5_moe",),
    expert_type="qwen3_5_moe_text",
    expert_sizes=qwen3_moe.EXPERT_SIZES,
)
OLLAMA = gguf.Dialect(
    "qwen35(moe)?",
    values={"feed_forward_length": lambda width: width or None},
    tensors={"ssm_dt": "ssm_dt.bias", r"mtp\..+": None},
)
ANSWERS = answers.AnswerFormat(
    (
        answers.CallRegion(
            rf"(<tool_call>\s*)?<function={answers.NAME}>",  # Models often leave out the outer tag.
            answers.TaggedArguments(
                r"<parameter=(?P<key>[^>\n]*)>\n?",
                r"\n?</parameter>(?=\s*(<parameter=|</function>|\Z))",
            ),
            r"</function>(\s*</tool_call>)?",
        ),
    ),
    tuple(
        answers.CallSyntax(
            trigger,
            (f"{before}<function=NAME>\n",),
            f"</function>{after}",
            pairs=answers.Pairs("<parameter=KEY>\n", "\n</parameter>\n"),
        )
        for trigger, before, after in (
            (answers.trigger_of("<tool_call>"), "<tool_call>\n", "\n</tool_call>"),
            ("<function=", "", ""),
        )
    ),
)


FAMILY = Family(
    {
        "Qwen3_5ForCausalLM": "qwen3_5_text",
        "Qwen3_5ForConditionalGeneration": "qwen3_5",
        "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
        "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    },
    build,
    KEYS,
    DEFAULTS,
    Naming(MLX_NAMES, has_whole_norms=_is_from_mlx),
    answer_formats={"<parameter=": ANSWERS},
    in_gguf={"qwen35": GGUF, "qwen35moe": GGUF_WITH_EXPERTS},
    in_ollama=[OLLAMA],
    mtp_layer=decoder,
)
