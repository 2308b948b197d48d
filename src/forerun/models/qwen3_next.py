"""Builds Qwen3-Next, which is Qwen3.5 with experts, and with its recurrent inputs fused."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Slice
from forerun.layout import Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import blocks, gguf, llama, qwen3_5, qwen3_moe
from forerun.models.experts import Experts
from forerun.models.family import Family
from forerun.models.recurrent import RECURRENT, GatedDeltaNet, ScanSizes, gguf_sizes
from forerun.models.rope import rotary_angles

DEFAULTS = qwen3_5.DEFAULTS | {
    "ignores_mrope": False,
    "intermediate_size": 5632,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
KEYS = Keys(
    llama.BIASED,
    qwen3_moe.ROUTING_KEYS,
    read=f"""{qwen3_5.SCAN_KEYS} layer_types full_attention_interval
    shared_expert_intermediate_size""",
    harmless="num_nextn_predict_layers mtp_num_hidden_layers mamba_ssm_dtype use_qk_norm",
    only={"attn_output_gate": [True], "output_gate_type": ["silu", "swish"]},
    unsupported="layer_scale linear_allow_neg_eigval",
)


@dataclass(frozen=True)
class FusedDeltaNet(GatedDeltaNet):
    """Builds a delta net whose input matrices hold all the rows of one key head after another."""

    is_apart: bool  # Most GGUF files have the features as Qwen3.5 does, but never the rates.

    def features(self, x: Op, name: str) -> list[Op]:
        if self.is_apart:
            return super().features(x, name)
        value_width, key_width = self.sizes.widths
        widths = [key_width, key_width, value_width, value_width]
        return self._parts(blocks.linear(x, f"{name}.in_proj_qkvz", sum(widths)), widths)

    def rates(self, x: Op, name: str) -> list[Op]:
        widths = [self.sizes.heads] * 2
        return self._parts(blocks.sensitive_linear(x, f"{name}.in_proj_ba", sum(widths)), widths)

    def _parts(self, fused: Op, widths: Sequence[int]) -> list[Op]:
        runs = [width // self.sizes.key_heads for width in widths]
        ends = zip(runs, accumulate(runs), strict=True)
        return [Slice(fused, end - run, run, sum(runs)) for run, end in ends]


def decoder(config: ModelConfig, tensors: Collection[str]) -> tuple[blocks.Decoder, Op, Experts]:
    """Returns the decoder, its rotary angles and its experts, which its MTP layer has too."""
    model = replace(
        llama.decoder(config, tensors),
        qk_norm="head",
        normalization=blocks.zero_centered_norm,
        gates_attention=True,
    )
    width = config.size("shared_expert_intermediate_size")
    experts = replace(qwen3_moe.experts_of(config, 512), shared_width=width, gates_shared=True)
    return model, rotary_angles(config, model.head_dim, may_be_partial=True), experts


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model, angles, experts = decoder(config, tensors)
    sizes = ScanSizes.read(config, qwen3_5.SCAN_KEYS)
    mixer = FusedDeltaNet(sizes, False, Activation.SILU, config.flag("features_are_apart", False))
    mixers = dict.fromkeys(qwen3_5.recurrent_layers(config, model.num_layers), mixer)
    return model.head(model.layers(model.embed(), angles, mlp=experts, mixers=mixers))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    values: gguf.Values = {
        "linear_value_head_dim": file.value_dim,
        "features_are_apart": not file.has(".ssm_in.weight"),
        "full_attention_interval": file.own.size("full_attention_interval", 4),
    }
    if file.own.get(key := "attention.recurrent_layers") is not None:
        values["layer_types"] = [RECURRENT if each else blocks.FULL for each in file.by_layer(key)]
    elif not all(heads := file.by_layer(gguf.KV_HEADS)):  # Ollama's early files say it so.
        values["layer_types"] = [blocks.FULL if each else RECURRENT for each in heads]
    return values


GGUF = gguf.Architecture(
    ("qwen3_next",),
    "qwen3_next",
    tensors={
        **qwen3_5.GGUF.tensors,
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
    },
    gates_attention=True,
    sizes=gguf_sizes(qwen3_5.SCAN_KEYS),
    expert_sizes=qwen3_moe.EXPERT_SIZES,
    settings={"norm_topk_prob": True},
    read=_from_gguf,
    read_keys="ssm.inner_size attention.recurrent_layers full_attention_interval",
    write=lambda model: {"attention.recurrent_layers": [not each for each in model.kv_heads]},
)
OLLAMA = [
    # Its later converters name Qwen3.5 and its pre-tokenizer, but keep this family's tensors.
    gguf.Dialect(
        "qwen35moe",
        gguf.has(r"blk\.\d+\.ssm_ba\.weight"),
        "qwen3next",
        values={gguf.PRE: gguf.instead_of("qwen35", "qwen2")},
    ),
    qwen3_5.OLLAMA._replace(architectures="qwen3next"),
]

FAMILY = Family(
    {"Qwen3NextForCausalLM": "qwen3_next"},
    build,
    KEYS,
    DEFAULTS,
    qwen3_5.FAMILY.naming,
    in_gguf={"qwen3next": GGUF},
    in_ollama=OLLAMA,
    mtp_layer=decoder,
)
