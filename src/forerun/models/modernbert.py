"""Builds ModernBERT, whose local layers see a window on both sides of each token."""

from collections.abc import Collection

from forerun.graph.graph import HIDDEN_STATE, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, Multiply
from forerun.graph.ops.norm import LayerNorm
from forerun.graph.ops.rows import Embed, Select
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import bert, gguf
from forerun.models.blocks import (
    FULL,
    SLIDING,
    layer_kinds,
    linear,
    sensitive_linear,
    stacked_linears,
)
from forerun.models.encoder import ACTIVATIONS, Encoder
from forerun.models.family import Family, Naming
from forerun.models.keys import ANY_MODEL
from forerun.models.rope import rope_of_kind, rotary_angles

DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,
    "context_includes_scaling": True,
}
KEYS = Keys(
    ANY_MODEL,
    read="""hidden_activation norm_eps norm_bias attention_bias mlp_bias layer_types local_attention
    global_attn_every_n_layers rope_parameters rope_scaling global_rope_theta local_rope_theta
    classifier_pooling classifier_bias classifier_activation""",
    # Published configs have the last two, which transformers does not read.
    harmless="""cls_token_id sep_token_id initializer_cutoff_factor embedding_dropout mlp_dropout
    classifier_dropout decoder_bias deterministic_flash_attn sparse_prediction reference_compile
    sparse_pred_ignore_index repad_logits_with_grad layer_norm_eps position_embedding_type""",
    only={"is_causal": [False]},
    unsupported="sliding_window",
)
ROPE_BASES = {FULL: ("global_rope_theta", 160000.0), SLIDING: ("local_rope_theta", 10000.0)}
HEAD_ACTIVATIONS = ACTIVATIONS | {"tanh": Activation.TANH}
GGUF_POOLINGS = {1: "mean", 2: "cls"}


def _encoder(config: ModelConfig) -> Encoder:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu")
    epsilon = config.number("norm_eps", 1e-5)
    return Encoder.read(config.changed(hidden_act=activation, layer_norm_eps=epsilon))


def _norm(config: ModelConfig, x: Op, name: str) -> Op:
    bias = Weight(f"{name}.bias", (x.width,)) if config.flag("norm_bias", False) else None
    weight = Weight(f"{name}.weight", (x.width,))
    return LayerNorm(x, weight, bias, config.number("norm_eps", 1e-5))


def _angles(config: ModelConfig, kind: str, head_dim: int) -> Op:
    own = ModelConfig({"rope": rope_of_kind(config, kind)}, config.source).section("rope")
    rope = {**own.values, **config.section("rope_scaling").values}
    base = config.number(*ROPE_BASES[kind])
    settings = config.changed(rope_scaling=None, rope_parameters=rope, rope_theta=base)
    return rotary_angles(settings, head_dim)


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model, period = _encoder(config), config.size("global_attn_every_n_layers", 3)
    usual = [SLIDING if layer % period else FULL for layer in range(model.num_layers)]
    angles = {kind: _angles(config, kind, model.head_dim) for kind in ROPE_BASES}
    reaches = {FULL: 0, SLIDING: config.size("local_attention", 128) // 2 + 1}
    attention_bias, mlp_bias = (config.flag(f"{p}_bias", False) for p in ("attention", "mlp"))
    words = Weight("embeddings.tok_embeddings.weight", (config.size("vocab_size"), model.width))
    x = _norm(config, Embed(words), "embeddings.norm")
    for layer, kind in enumerate(layer_kinds(config, {FULL: FULL, SLIDING: SLIDING}, usual)):
        name, widths = f"model.layers.{layer}", [model.heads * model.head_dim] * 3
        y = _norm(config, x, f"{name}.attn_norm") if layer else x
        parts = stacked_linears(y, f"{name}.attn.Wqkv", widths, attention_bias)
        mixed = model.rotary_attention(parts, angles[kind], reaches[kind])
        x = Add(x, linear(mixed, f"{name}.attn.Wo", model.width, attention_bias))
        y = _norm(config, x, f"{name}.mlp_norm")
        gate, up = stacked_linears(y, f"{name}.mlp.Wi", [model.mlp_width] * 2, mlp_bias)
        inner = Multiply(Activate(gate, model.activation), up)
        x = Add(x, linear(inner, f"{name}.mlp.Wo", model.width, mlp_bias))
    return Graph({HIDDEN_STATE: Select(_norm(config, x, "final_norm"))})


def classified(config: ModelConfig, hidden: Op, labels: int) -> Op:
    """Applies a classifier's head, whose result for the first token is the input's logits."""
    if config.choice("classifier_pooling", GGUF_POOLINGS.values(), "cls") == "mean":
        assert isinstance(hidden, Select)
        hidden = Select(_encoder(config).mean(hidden.x))
    activation = HEAD_ACTIVATIONS[config.choice("classifier_activation", HEAD_ACTIVATIONS, "gelu")]
    x = sensitive_linear(hidden, "head.dense", hidden.width, config.flag("classifier_bias", False))
    x = _norm(config, Activate(x, activation), "head.norm")
    return sensitive_linear(x, "classifier", labels, bias=True)


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    own, window = file.own, file.config["sliding_window"]
    values = {
        "norm_eps": file.config["rms_norm_eps"],
        "norm_bias": "output_norm.bias" in file.tensors,
        "attention_bias": file.has(".attn_qkv.bias"),
        "hidden_activation": own.get("hidden_activation"),
        "sliding_window": None,
        "local_attention": window,
        "global_attn_every_n_layers": file.config.get("sliding_window_pattern") if window else 1,
        "global_rope_theta": file.config["rope_theta"],
        "local_rope_theta": own.get("rope.freq_base_swa"),
    }
    if "cls.output.weight" not in file.tensors:
        return values
    # Early files do not say how they pool, and llama.cpp then takes the mean.
    pooling = own.choice("classifier.pooling_type", GGUF_POOLINGS, 1)
    return values | {
        "architectures": ["ModernBertForSequenceClassification"],
        **bert.labels_in(file),
        "classifier_pooling": GGUF_POOLINGS[pooling],
        "classifier_activation": own.get("classifier.activation"),
        "classifier_bias": "cls.bias" in file.tensors,
    }


GGUF_TENSORS = {
    "embeddings.tok_embeddings": "token_embd",
    "embeddings.norm": "token_embd_norm",
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
    "final_norm": "output_norm",
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "classifier": "cls.output",
}
GGUF = gguf.Architecture(
    ("modernbert",),
    is_encoder=True,
    tensors=GGUF_TENSORS,
    stacks_qkv=True,
    read=_from_gguf,
    read_keys="""hidden_activation rope.freq_base_swa classifier.output_labels
    classifier.pooling_type classifier.activation""",
)

FAMILY = Family(
    {"ModernBertModel": "modernbert"},
    build,
    KEYS,
    DEFAULTS,
    Naming({r"^model\.": ""}),
    in_gguf={"modern-bert": GGUF},
    classify=classified,
)
