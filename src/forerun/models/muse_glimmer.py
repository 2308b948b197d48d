"""Builds Muse Glimmer's text model, whose attention has a gate, and RoPE only in local layers."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.elementwise import Activate, Multiply
from forerun.graph.ops.norm import Normalize
from forerun.graph.ops.rope import Rope
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import answers, blocks, gguf, rope
from forerun.models.family import Family
from forerun.models.keys import DECODER, WITH_IMAGES

WINDOW_PERIOD = 4
DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}
KEYS = Keys(
    DECODER,
    WITH_IMAGES,
    read="""attention_bias hidden_activation sliding_window layer_types layer_rope_theta
    final_logit_softcapping qk_scale_factor output_multiplier post_norm_eps""",
    harmless="out_hidden_size projector_hidden_size projector_hidden_act",
)


def _norm(late_epsilon: float, x: Op, weight: Weight, epsilon: float) -> Op:
    """Applies any of its norms. Those of a layer's residual are zero-centered."""
    if not weight.name.endswith("layernorm.weight"):
        return blocks.rms_norm(x, weight, epsilon)
    return blocks.zero_centered_norm(
        x, weight, late_epsilon if ".post_" in weight.name else epsilon
    )


@dataclass(frozen=True)
class GatedAttention:
    """Builds one layer's attention, whose norms on queries and keys have no weights."""

    angles: Op | None
    window: int
    query_gain: float | None  # With None, the gains are tensors, as in GGUF files.

    def __call__(self, model: blocks.Decoder, x: Op, layer: int) -> Op:
        name, size = f"model.layers.{layer}.self_attn", model.head_dim

        def positioned(y: Op, part: str, gain: float) -> Op:
            if self.query_gain is None:
                y = model.norm(y, f"{name}.{part}_norm", size)
            else:
                y = Normalize(y, model.epsilon, gain, size)
            return Rope(y, self.angles, size) if self.angles else y

        queries = blocks.linear(x, f"{name}.q_proj", model.heads * size, model.qkv_bias)
        keys, values = model.keys_and_values(x, layer)
        cache = KvCache(layer, model.kv_heads, size, self.window)
        stored = StoreKv(positioned(keys, "k", 1.0), values, cache)
        mixed = Attend(
            positioned(queries, "q", self.query_gain or 1), stored, model.attention_scale
        )
        gate = Activate(blocks.linear(x, f"{name}.gate_proj", mixed.width), Activation.SIGMOID)
        gated = Multiply(mixed, gate)
        return blocks.linear(gated, f"{name}.o_proj", x.width, model.output_bias, row_parallel=True)


def _rotating_layers(config: ModelConfig, usual: list[bool]) -> list[bool]:
    """Says which layers have RoPE. transformers gives them all one base, whatever the list says."""
    base = rope.Rotary.read(config).base
    bases = config.get("layer_rope_theta", [base * each for each in usual])
    if not isinstance(bases, list) or len(bases) != len(usual):
        raise config.error(f"layer_rope_theta must be a list of {len(usual)} numbers")
    if others := [each for each in bases if each not in (0, base)]:
        raise config.error(f"layer_rope_theta has {others[0]!r:.80}, but rope_theta is {base:g}")
    return [bool(each) for each in bases]


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    bias = config.flag("attention_bias", False)
    model = replace(
        blocks.Decoder.read(config, tensors, "hidden_activation"),
        qkv_bias=bias,
        output_bias=bias,
        normalization=partial(_norm, config.number("post_norm_eps")),
        mixer_norms=blocks.Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=blocks.Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
    local = [to_last % WINDOW_PERIOD > 0 for to_last in reversed(range(model.num_layers))]
    angles = rope.rotary_angles(config, model.head_dim)
    gain = None if config.flag("stores_gains", False) else config.number("qk_scale_factor")
    kinds = zip(_rotating_layers(config, local), blocks.layer_windows(config, local), strict=True)
    mixers = {
        layer: GatedAttention(angles if rotates else None, window, gain)
        for layer, (rotates, window) in enumerate(kinds)
    }
    residuals = model.layers(Normalize(model.embed(), model.epsilon, 1.0), None, mixers=mixers)
    cap = config.get("final_logit_softcapping") and config.number("final_logit_softcapping")
    return model.head(residuals, config.number("output_multiplier"), cap)


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    """Gives RoPE to the layers that slide, as llama.cpp does."""
    base = file.own.number("rope.freq_base_swa", file.config["rope_theta"])
    slides = file.by_layer(gguf.WINDOW_PATTERN)
    if "layer_types" not in file.config:
        period = file.config.get("sliding_window_pattern", WINDOW_PERIOD)
        slides = [(layer + 1) % period > 0 for layer in range(len(slides))]
    return {
        "sliding_window": file.own.size("attention.sliding_window"),
        "layer_types": [blocks.SLIDING if each else blocks.FULL for each in slides],
        "rope_theta": base,
        "layer_rope_theta": [base if each else 0 for each in slides],
        "output_multiplier": file.own.number("logit_scale"),
        "final_logit_softcapping": file.own.get("final_logit_softcapping", 30.0),
    }


def _to_gguf(model: gguf.Built) -> gguf.Values:
    return {
        "logit_scale": model.config.number("output_multiplier"),
        "final_logit_softcapping": float(model.config.get("final_logit_softcapping", 0)),
    }


def _gains(model: gguf.Built) -> dict[str, list[float]]:
    """Returns the weights that llama.cpp wants for the norms on queries and keys."""
    if model.config.flag("stores_gains", False):
        return {}
    return {
        f"blk.{layer}.attn_{part}_norm.weight": [gain] * cache.head_dim
        for layer, cache in enumerate(model.caches)
        for part, gain in (("q", model.config.number("qk_scale_factor")), ("k", 1.0))
    }


GGUF = gguf.Architecture(
    ("muse_glimmer",),
    tensors=gguf.LATE_NORM
    | {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    | {"self_attn.gate_proj": "attn_gate"},
    interleaves=True,
    constants=_gains,
    settings={"stores_gains": True},
    window_period=WINDOW_PERIOD,
    read=_from_gguf,
    read_keys="rope.freq_base_swa logit_scale final_logit_softcapping",
    write=_to_gguf,
)
# An answer is a run of messages, each to the model itself, to a tool or to the user.
_NEXT, _BODY = "<|start|>assistant", "<|message|>"
ANSWERS = answers.AnswerFormat(
    (
        answers.CallRegion(
            r"(to=[\w.:/-]{1,128}<\|message\|>\s*)?(<atem:function_calls>\s*)?"
            rf'<atem:invoke name="{answers.NAME}">',
            answers.TaggedArguments(
                r'<atem:parameter name="(?P<key>[^"\n]*)">',
                r"</atem:parameter>(?=\s*(<atem:parameter |</atem:invoke>|\Z))",
            ),
            r"</atem:invoke>(\s*</atem:function_calls>)?",
        ),
    ),
    (
        answers.CallSyntax(
            r"(\A|<\|start\|>assistant) ?to(?P<call>=NAME<\|message\|>)",
            (f'=NAME{_BODY}<atem:function_calls>\n<atem:invoke name="NAME">\n',),
            "</atem:invoke>\n</atem:function_calls>",
            f"<|eom|>{_NEXT} to",
            pairs=answers.Pairs('<atem:parameter name="KEY">', "</atem:parameter>\n"),
            lead=" to",
        ),
    ),
    answers.Reasoning(f" to=self{_BODY}", "<|eom|>", _NEXT),
    hidden=(r"( ?to=user)?<\|message\|>", r"<\|start\|>assistant", r"<\|eom\|>"),
    content_lead=f" to=user{_BODY}",
    endings=("<|eot|>",),
)

FAMILY = Family(
    {"MuseGlimmerForConditionalGeneration": "muse_glimmer"},
    build,
    KEYS,
    DEFAULTS,
    answer_formats={"<atem:invoke": ANSWERS},
    in_gguf={"muse-glimmer": GGUF},
)
