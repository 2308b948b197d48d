"""Builds Qwen3, which is Qwen2 with a norm on each head's query and key, and without its biases."""

from collections.abc import Collection
from dataclasses import replace

from forerun.graph.graph import Graph
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, llama, qwen2
from forerun.models.family import Family

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
KEYS = Keys(llama.BIASED, qwen2.WINDOW_KEYS, harmless="use_qk_norm", only={"qk_norm": [True]})


def build(config: ModelConfig, tensors: Collection[str]) -> Graph:
    return qwen2.graph_of(replace(llama.decoder(config, tensors), qk_norm="head"), config)


# Qwen3-Reranker's files have a head of two rows.
GGUF = {
    "qwen3": gguf.Architecture(
        ("qwen3",), tensors={"score": "cls.output"}, read_keys="classifier.output_labels"
    )
}

FAMILY = Family({"Qwen3ForCausalLM": "qwen3"}, build, KEYS, DEFAULTS, in_gguf=GGUF)
