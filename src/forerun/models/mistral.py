"""Builds Mistral, which is Llama with a sliding window."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import answers
from forerun.models.blocks import Decoder, layer_windows
from forerun.models.family import Family
from forerun.models.keys import DECODER
from forerun.models.rope import rotary_angles

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
KEYS = Keys(
    DECODER,
    read="sliding_window layer_types",
    unsupported="attention_bias mlp_bias bias qkv_bias llama_4_scaling ada_rms_norm_t_cond",
)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = Decoder.read(config, tensors)
    angles = rotary_angles(config, model.head_dim)
    windows = layer_windows(config, [True] * model.num_layers)
    return model.head(model.layers(model.embed(), angles, windows))


def _answers(head: str | None = None) -> answers.AnswerFormat:
    """Returns the format whose calls each begin with `head`, or else are a list. It reads both."""
    listed = answers.listed_calls("[TOOL_CALLS]")
    named = answers.CallRegion(
        rf"\[TOOL_CALLS\]\s*{answers.NAME}(\[CALL_ID\]\w*)?\[ARGS\]", answers.JsonArguments()
    )
    own = answers.CallSyntax(answers.trigger_of("[TOOL_CALLS]"), (f"[TOOL_CALLS]{head}",), "", "")
    syntaxes = (own,) if head else listed.syntaxes
    return replace(listed, regions=(named, *listed.regions), syntaxes=syntaxes)


ANSWERS = {
    "[CALL_ID]": _answers("NAME[CALL_ID]NONCE[ARGS]"),
    "[ARGS]": _answers("NAME[ARGS]"),
    "[TOOL_CALLS]": _answers(),
}

FAMILY = Family({"MistralForCausalLM": "mistral"}, build, KEYS, DEFAULTS, answer_formats=ANSWERS)
