"""Defines the data with which a family describes its GGUF files, for reading and for writing.

The keys and tensors that most architectures share are in `checkpoints/gguf`, and need no mention.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.graph.caches import KvCache
from forerun.graph.graph import Graph
from forerun.graph.ops.attention import Attend
from forerun.graph.weights import Weight
from forerun.model_config import ModelConfig

Values = dict[str, Any]  # of a config, or of an architecture's keys
HEADS, KV_HEADS = "attention.head_count", "attention.head_count_kv"
MLP_WIDTH, WINDOW_PATTERN = "feed_forward_length", "attention.sliding_window_pattern"
EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
SIGMOID_GATING = 2  # as a value of expert_gating_func
FREQUENCIES = "rope_freqs.weight"  # This tensor holds divisors of the rotary frequencies.
LATE_NORM = {"post_attention_layernorm": "post_attention_norm"}
ARCHITECTURE, PRE = "general.architecture", "tokenizer.ggml.pre"
# Only Ollama writes these keys, and only it keeps encoders and `mtp.` tensors in the model's file.
OLLAMA_MARKS = (
    r"general\.parameter_count|tokenizer\.ggml\.(eos_token_ids|add_(padding|unknown)_token)"
    r"|\w+\.(vision|audio|mm)\..+|(v|a|mm|mtp)\..+"
)


def size_of_layers(own: ModelConfig, key: str, default: int | None = None) -> int:
    """Returns a size, which a file may give layer by layer. Then it is the first that is not 0."""
    sizes = own.get(key)
    if isinstance(sizes, list):
        if key == HEADS and len({str(each) for each in sizes if each}) > 1:
            raise own.error(
                f"{own.prefix}{key} differs from layer to layer, which is not supported"
            )
        own = own.changed(**{own.prefix + key: next(filter(None, sizes), None)})
    return own.size(key, default)


class Stored(NamedTuple):
    """Holds what a file says, and the config that its usual keys make."""

    own: ModelConfig  # the keys of its architecture
    tensors: Collection[str]
    divisors: Mapping[str, list[float]]
    config: Values

    def by_layer(self, key: str) -> list[Any]:
        count, values = self.config["num_hidden_layers"], self.own.get(key)
        if not isinstance(values, list):
            return [values] * min(count, len(self.tensors))
        if len(values) < count:
            raise self.own.error(f"{self.own.prefix}{key} has {len(values)} of {count} layers")
        return values[:count]

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    @property
    def value_dim(self) -> int:
        return self.own.size("ssm.inner_size") // self.own.size("ssm.time_step_rank")


class Built(NamedTuple):
    """Holds a model that is to be written."""

    config: ModelConfig
    graph: Graph

    @property
    def caches(self) -> list[KvCache]:
        """Returns the cache that each layer attends to. One without attention has no heads."""
        found = ([op.cache for op in ops if isinstance(op, Attend)] for ops in self.graph.layers)
        return [own[0] if own else KvCache(0, 0, 0) for own in found]

    @property
    def kv_heads(self) -> list[int]:
        return [cache.heads for cache in self.caches]

    @property
    def mlp_widths(self) -> list[int]:
        """Returns the width of each layer's dense MLP, or else of one expert, or else 0."""
        widths = []
        for ops in self.graph.layers:
            last = {w.name.partition(".mlp.")[2]: w.shape[-1] for op in ops for w in op.weights()}
            widths.append(last.get("down_proj.weight", last.get("experts.down_proj.weight", 0)))
        return widths


class Architecture(NamedTuple):
    """Says how one of GGUF's architectures maps to Hugging Face's models."""

    model_types: tuple[str, ...]  # Hugging Face's. A file that has a window is of the last.
    expert_type: str | None = None  # Hugging Face's model type, for a file that has experts
    is_encoder: bool = False
    merges_by_rank: bool = False  # Its tokenizer has SentencePiece's pieces, but goes by merges.

    # These describe its tensors.
    tensors: Mapping[str, str] = {}  # GGUF's name for each module or tensor that has an unusual one
    interleaves: bool = False  # Q and K have the two features of each rotary pair side by side.
    stacks_qkv: bool = False  # Hugging Face's checkpoints have Q, K and V as one tensor too.
    gates_attention: bool = False  # Q has twice the rows, since each head's query has a gate.
    has_frequency_tensors: bool = False  # llama.cpp reads them only for these.
    # This gives the file's order of a weight's rows, or of out_proj's columns, if it has its own.
    head_order: Callable[[Graph, Weight], NDArray[np.intp] | None] = lambda *_: None
    # This gives vectors that the file must have, by name, where the graph has only constants.
    constants: Callable[[Built], dict[str, list[float]]] = lambda _: {}

    # These describe its keys, without the architecture's prefix.
    numbers: Mapping[str, str] = {}  # further keys, and the config's for them
    sizes: Mapping[str, str] = {}  # likewise, for integers
    expert_sizes: Mapping[str, str] = {}  # likewise, in a file that has experts
    settings: Mapping[str, Any] = {}  # the config's values that llama.cpp takes for granted
    fixed: Mapping[str, tuple[Any, ...]] = {}  # keys that may have only these values
    window_period: int = 0  # llama.cpp's own. A model with another has its pattern written.
    read: Callable[[Stored], Values] = lambda _: {}  # It gives any other values of the config.
    read_keys: str = ""  # those that only `read` takes, with spaces between them
    write: Callable[[Built], Values] = lambda _: {}  # It gives any other keys, or None to omit one.
    # This gives the config as the global layers see it, where the others have their own RoPE.
    global_rope: Callable[[ModelConfig], ModelConfig] = lambda config: config


class Header(Protocol):
    """A Header is what a dialect sees of a file. Each tensor has a `shape`."""

    @property
    def metadata(self) -> ModelConfig: ...

    @property
    def tensors(self) -> Mapping[str, Any]: ...


class Dialect(NamedTuple):
    """Lists how some of Ollama's files differ from llama.cpp's.

    A key that does not begin with `tokenizer.` is one of the architecture's own. Tensors go by
    patterns of their names.
    """

    architectures: str  # a pattern
    applies: Callable[[Header], bool] = lambda _: True
    usual_architecture: str | None = None
    keys: Mapping[str, str | None] = {}  # llama.cpp's name for each, or None if it means nothing
    values: Mapping[str, Callable[[Any], Any]] = {}  # Each gives the usual value for a stored one.
    defaults: Mapping[str, Any] = {}
    widths: Mapping[str, str] = {}  # Each key's true value is the number of a tensor's columns.
    tensors: Mapping[str, str | None] = {}  # llama.cpp's name for each, or None if it has no use
    refused: str | None = None  # tensors that have a usual name and another layout


def own_keys(file: Header) -> ModelConfig:
    return file.metadata.prefixed(f"{file.metadata.get(ARCHITECTURE)}.")


def has(pattern: str) -> Callable[[Header], bool]:
    """Returns a test of whether a file has a key or a tensor of such a name."""
    matches = re.compile(pattern).fullmatch
    return lambda file: any(map(matches, [*file.metadata.values, *file.tensors]))


def instead_of(stored: str, usual: str) -> Callable[[Any], Any]:
    return lambda value: usual if value == stored else value
