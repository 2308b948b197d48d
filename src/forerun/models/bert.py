"""Builds BERT, RoBERTa and XLM-RoBERTa, which embed texts or score pairs of them."""

import base64
from collections.abc import Collection
from typing import Any

from forerun.graph.graph import HIDDEN_STATE, POSITIONS, TOKEN_TYPES, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add
from forerun.graph.ops.rows import Embed, Input, Lookup, Select
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf
from forerun.models.blocks import linear, sensitive_linear
from forerun.models.encoder import Encoder, table
from forerun.models.family import Family, Naming
from forerun.models.keys import ANY_MODEL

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
    kinds = config.size("type_vocab_size", 2)
    types = table("embeddings.token_type_embeddings.weight", kinds, model.width)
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
    dense = "classifier.dense" if is_roberta else "pooler.dense"
    pooled = sensitive_linear(hidden, dense, hidden.width, bias=True)
    name = "classifier.out_proj" if is_roberta else "classifier"
    return sensitive_linear(Activate(pooled, Activation.TANH), name, labels, bias=True)


def labels_in(file: gguf.Stored) -> gguf.Values:
    """Returns a classifier's labels. A file that names none has one."""
    labels = file.own.get("classifier.output_labels")
    if not isinstance(labels, list):
        return {"num_labels": 1}
    return {"num_labels": len(labels), "id2label": {str(i): str(x) for i, x in enumerate(labels)}}


def _from_gguf(file: gguf.Stored) -> gguf.Values:
    values = {"layer_norm_eps": file.config["rms_norm_eps"]}
    values["type_vocab_size"] = file.own.values.get("tokenizer.ggml.token_type_count")
    head = {"cls.weight", "cls.output.weight"}
    if head.isdisjoint(file.tensors):
        return values
    if not head.issubset(file.tensors):
        raise file.own.error(
            "it lacks one of the two matrices of a reranker's head, so its scores would be wrong. "
            "llama.cpp's converter leaves out BERT's pooler; use the original model."
        )
    return values | labels_in(file) | {"architectures": ["BertForSequenceClassification"]}


def _from_base64(value: Any) -> Any:
    is_text = isinstance(value, list) and value and isinstance(value[0], str)
    return list(base64.b64decode("".join(value))) if is_text else value


GGUF_TENSORS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.LayerNorm": "token_embd_norm",
    **{f"attention.self.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
}
# RoBERTa's files are of this architecture too.
GGUF = gguf.Architecture(
    ("bert",),
    is_encoder=True,
    tensors=GGUF_TENSORS,
    read=_from_gguf,
    read_keys="classifier.output_labels",
)
OLLAMA = gguf.Dialect("bert", values={"tokenizer.ggml.precompiled_charsmap": _from_base64})
RENAMINGS = {
    r"^(bert|roberta)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}

FAMILY = Family(
    {"BertModel": "bert", "RobertaModel": "roberta", "XLMRobertaModel": "xlm-roberta"},
    build,
    KEYS,
    DEFAULTS,
    Naming(RENAMINGS),
    in_gguf={"bert": GGUF},
    in_ollama=[OLLAMA],
    context_length=context_length,
    classify=classified,
)
