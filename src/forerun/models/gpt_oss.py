"""Builds gpt-oss: experts with a clamped gate, attention sinks, and a window in even layers."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import answers, gguf, llama
from forerun.models.blocks import layer_windows
from forerun.models.experts import EXPERT_KEYS, Experts
from forerun.models.family import Family, Naming
from forerun.models.rope import rotary_angles

DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
KEYS = Keys(
    llama.BIASED,
    EXPERT_KEYS,
    read="sliding_window layer_types swiglu_limit",
    harmless="experts_per_token",  # It repeats num_experts_per_tok.
    only={"swiglu_alpha": [1.702]},
)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = replace(llama.decoder(config, tensors), has_sinks=True)
    experts = Experts.read(config, 128, "intermediate_size")
    experts = replace(experts, has_bias=True, limit=config.number("swiglu_limit", 7))
    angles = rotary_angles(config, model.head_dim)
    windows = layer_windows(config, [layer % 2 == 0 for layer in range(model.num_layers)])
    return model.head(model.layers(model.embed(), angles, windows, mlp=experts))


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    """Leaves YaRN's ramp unrounded, which older files do not ask for."""
    base = file.config["rope_theta"]
    file.own.choice("rope.freq_base_swa", [base], base)
    return {"rope_scaling": {"truncate": False, **(file.config["rope_scaling"] or {})}}


GGUF = gguf.Architecture(
    ("gpt_oss",),
    "gpt_oss",
    tensors=gguf.LATE_NORM | {"self_attn.sinks": "attn_sinks"},
    expert_sizes={gguf.EXPERT_WIDTH: "intermediate_size"},
    window_period=2,
    read=_from_gguf,
    read_keys="rope.freq_base_swa",
)
OLLAMA = gguf.Dialect(
    "gptoss",
    usual_architecture="gpt-oss",
    values={gguf.PRE: lambda _: "gpt-4o"},
    defaults={gguf.PRE: "gpt-4o", "rope.scaling.type": "yarn"},
    widths={"expert_feed_forward_length": r"ffn_down_exps\.weight"},
    tensors={
        r"attn_out\.(weight|bias)": r"attn_output.\1",
        "attn_sinks": "attn_sinks.weight",
        r"ffn_norm\.weight": "post_attention_norm.weight",
    },
    refused=r"ffn_gate_up_exps\..+",  # In the first files, the rows of the two take turns.
)
RENAMINGS = {
    r"\.mlp\.router\.": ".mlp.gate.",
    r"_blocks_(blocks|scales)$": r"_\1",
    r"\.sinks$": ".sinks.weight",
}
HARMONY = answers.AnswerFormat(
    (
        answers.CallRegion(
            rf"(<\|channel\|>\w+)? ?to=functions\.{answers.NAME}"
            r"(<\|channel\|>\w+)? ?(<\|constrain\|>)? ?\w*<\|message\|>",
            answers.JsonArguments(),
        ),
    ),
    (
        answers.CallSyntax(
            r"(\A|<\|channel\|>\w+|<\|start\|>assistant) ?(?P<call>to=functions)",
            (
                "to=functions.NAME <|constrain|>json<|message|>",
                "to=functions.NAME<|channel|>commentary json<|message|>",
                "to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>",
            ),
            separator=None,
            lead="<|channel|>commentary ",
        ),
    ),
    answers.Reasoning("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    hidden=(
        r"<\|channel\|>(final|commentary)( ?<\|constrain\|> ?\w+)?<\|message\|>",
        r"<\|start\|>assistant",
        r"<\|end\|>",
    ),
    content_lead="<|channel|>final<|message|>",
    endings=("<|return|>", "<|call|>"),
)


FAMILY = Family(
    {"GptOssForCausalLM": "gpt_oss"},
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS, interleaves_experts=True),
    answer_formats={"<|channel|>": HARMONY},
    in_gguf={"gpt-oss": GGUF},
    in_ollama=[OLLAMA],
)
