"""Builds BERT, RoBERTa and XLM-RoBERTa, which embed texts or score pairs of them."""

from collections.abc import Collection

from forerun.graph.graph import HIDDEN_STATE, POSITIONS, TOKEN_TYPES, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add
from forerun.graph.ops.rows import Embed, Input, Lookup, Select
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.models.blocks import linear, sensitive_linear
from forerun.models.encoder import Encoder, table
from forerun.models.keys import ANY_MODEL
from forerun.settings import Keys, ModelConfig

DEFAULTS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512}
KEYS = Keys(
    ANY_MODEL,
    read="layer_norm_eps type_vocab_size",
    harmless="hidden_dropout_prob attention_probs_dropout_prob classifier_dropout embedding_size",
    only={"position_embedding_type": ["absolute"]},
    unsupported="is_decoder add_cross_attention",
)


def _is_roberta(config: ModelConfig) -> bool:
    return "roberta" in config.text("model_type", "")


def context_length(config: ModelConfig) -> int:
    """Returns the positions that a text can use. RoBERTa counts them from its padding's id on."""
    unused = config.size("pad_token_id", 1, least=0) + 1 if _is_roberta(config) else 0
    return config.size("max_position_embeddings", least=unused + 1) - unused


def _embedded(model: Encoder, config: ModelConfig) -> Op:
    places = config.size("max_position_embeddings")
    words = Weight("embeddings.word_embeddings.weight", (config.size("vocab_size"), model.width))
    types = table(
        "embeddings.token_type_embeddings.weight", config.size("type_vocab_size", 2), model.width
    )
    positions = table("embeddings.position_embeddings.weight", places, model.width)
    x = Add(Embed(words), Lookup(types, Input(TOKEN_TYPES, 1)))
    x = Add(x, Lookup(positions, Input(POSITIONS, 1), first=places - context_length(config)))
    return model.norm(x, "embeddings.LayerNorm")


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    model = Encoder.read(config)
    x = _embedded(model, config)
    for layer in range(model.num_layers):
        name = f"encoder.layer.{layer}"
        queries, keys, values = (
            linear(x, f"{name}.attention.self.{part}", model.heads * model.head_dim, bias=True)
            for part in ("query", "key", "value")
        )
        mixed = model.attention(queries, keys, values)
        x = Add(x, linear(mixed, f"{name}.attention.output.dense", model.width, bias=True))
        x = model.norm(x, f"{name}.attention.output.LayerNorm")
        x = Add(x, model.mlp(x, f"{name}.intermediate.dense", f"{name}.output.dense"))
        x = model.norm(x, f"{name}.output.LayerNorm")
    return Graph({HIDDEN_STATE: Select(x)})


def classified(config: ModelConfig, hidden: Op, labels: int) -> Op:
    """Applies a classifier's head, whose result for the first token is the input's logits."""
    is_roberta = _is_roberta(config)
    pooled = sensitive_linear(
        hidden, "classifier.dense" if is_roberta else "pooler.dense", hidden.width, bias=True
    )
    name = "classifier.out_proj" if is_roberta else "classifier"
    return sensitive_linear(Activate(pooled, Activation.TANH), name, labels, bias=True)
