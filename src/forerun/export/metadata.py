"""Translates a model's config into GGUF's metadata."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from forerun.checkpoints.gguf import naming
from forerun.checkpoints.gguf.config import config_of
from forerun.checkpoints.gguf.generation import OTHER_SETTINGS_KEY, SUPPRESSED_KEY
from forerun.errors import ModelError
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend, StoreKv
from forerun.graph.ops.experts import Route
from forerun.graph.ops.norm import Normalize, RmsNorm
from forerun.graph.ops.recurrent import Scan
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.weights import Weight
from forerun.model_config import ModelConfig
from forerun.models import GGUF_ARCHITECTURES, family_of, gguf
from forerun.models.rope import SCALINGS, Rotary
from forerun.runner.model import Model

PART_NAMES = {RopeCosSin: "RoPE", Attend: "Attention", StoreKv: "Attention"}
# These keys of a generation config tell of its origin, or are written with the tokenizer.
NO_SETTINGS = (
    "transformers_version", "_from_model_config", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


class Description(NamedTuple):
    """Holds all that a GGUF file says of a model, beside its weights and tokenizer."""

    architecture: str
    metadata: dict[str, Any]
    divisors: dict[str, list[float]]  # of the rotary frequencies, by tensor
    constants: dict[str, list[float]]  # other vectors that are no weights of the graph


def describe(model: Model) -> Description:
    """Returns a model's GGUF description, and raises if a reader of it would run another model."""
    config, graph, name = model.config, model.graph, architecture_of(model)
    architecture, built = GGUF_ARCHITECTURES[name], gguf.Built(config, graph)
    attention = next(op for op in graph.ops if isinstance(op, Attend))
    own: dict[str, Any] = {
        "vocab_size": model.vocabulary,
        "context_length": model.context_length,
        "block_count": len(graph.layers),
        "embedding_length": model.hidden_size,
        "feed_forward_length": max(built.mlp_widths),
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.cache.heads,
        "attention.key_length": attention.cache.head_dim,
        "attention.value_length": attention.cache.head_dim,
        "attention.layer_norm_rms_epsilon": next(
            op.epsilon for op in graph.ops if isinstance(op, RmsNorm)
        ),
    }
    own |= {key: config.number(theirs, 1) for key, theirs in architecture.numbers.items()}
    sizes = architecture.sizes.items()
    own |= {key: config.size(theirs) for key, theirs in sizes if config.get(theirs)}
    if route := next((op for op in graph.ops if isinstance(op, Route)), None):
        own |= {"expert_count": route.scores.width, "expert_used_count": route.choices}
        sizes = architecture.expert_sizes.items()
        own |= {key: config.size(theirs) for key, theirs in sizes if config.get(theirs)}
    if scan := next((op for op in graph.ops if isinstance(op, Scan)), None):
        own["ssm.inner_size"] = scan.width
    windows, period = [cache.window for cache in built.caches], architecture.window_period
    usual = [not period or (layer + 1) % period > 0 for layer in range(len(windows))]
    if any(windows):
        own["attention.sliding_window"] = max(windows)
        if (pattern := [window > 0 for window in windows]) != usual:
            own["attention.sliding_window_pattern"] = pattern
    own |= architecture.write(built)
    rope = Rotary.read(architecture.global_rope(config))
    rope_keys, divisors = _rope(rope, own.get("rope.dimension_count", own["attention.key_length"]))
    if divisors and not architecture.has_frequency_tensors:
        raise config.error(f"GGUF's {name} has no place for this RoPE scaling")

    stated = (own | {key: value for key, value in rope_keys.items() if key not in own}).items()
    metadata = {f"{name}.{key}": value for key, value in stated if value is not None}
    metadata |= _generation_keys(model.checkpoint.generation_config)
    description = Description(name, metadata, divisors, architecture.constants(built))
    _require_same_model(model, description)
    return description


def _generation_keys(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a generation config under GGUF's keys, and what they cannot hold under our own."""
    others = {k: v for k, v in generation.items() if v is not None and k not in NO_SETTINGS}
    keys: dict[str, Any] = {}
    for key, theirs in naming.SAMPLING_KEYS.items():
        if isinstance(value := others.get(theirs), int | float) and 0 <= value < 1e9:
            keys[f"general.sampling.{key}"] = (int if key == "top_k" else float)(others.pop(theirs))
    if suppressed := others.pop("suppress_tokens", None):
        keys[SUPPRESSED_KEY] = suppressed
    return keys | ({OTHER_SETTINGS_KEY: json.dumps(others)} if others else {})


def architecture_of(model: Model) -> str:
    """Returns the name of the GGUF architecture that a model is written as."""
    kind, entries = model.family.model_type, GGUF_ARCHITECTURES.items()
    names = (name for name, each in entries if kind in (*each.model_types, each.expert_type))
    if name := model.family.gguf_name(model.graph) or next(names, None):
        return name
    raise ModelError(f"GGUF has no architecture for {model.family.architecture}")


def _rope(rope: Rotary, head_dim: int) -> tuple[dict[str, Any], dict[str, list[float]]]:
    plain = rope.frequencies(head_dim)
    angles = SCALINGS[rope.kind](rope, plain)
    keys: dict[str, Any] = {"freq_base": rope.base, "dimension_count": 2 * len(plain)}
    lists = {}
    if rope.kind in ("linear", "yarn"):
        keys |= {"scaling.type": rope.kind, "scaling.factor": rope.stretch}
    if rope.kind in ("yarn", "longrope"):
        keys |= {"scaling.type": rope.kind, "scaling.original_context_length": rope.trained}
        implied = 1 + 0.1 * math.log(max(rope.stretch, 1)) if rope.kind == "yarn" else 1
        keys["scaling.attn_factor"] = angles.amplitude / implied
    for key in ("beta_fast", "beta_slow"):
        if rope.kind == "yarn" and rope.scaling.get(key):
            keys[f"scaling.yarn_{key}"] = rope.scaling.number(key)
    if rope.kind == "llama3":
        lists = {gguf.FREQUENCIES: angles.frequencies}
    if rope.kind == "longrope":
        lists[naming.SHORT_FREQUENCIES] = angles.frequencies
        lists[naming.LONG_FREQUENCIES] = angles.long_frequencies
    divisors = {name: np.divide(plain, scaled).tolist() for name, scaled in lists.items()}
    if rope.kind == "proportional":
        divisors = {gguf.FREQUENCIES: [1.0 if each else 1e30 for each in angles.frequencies]}
    return {f"rope.{key}": value for key, value in keys.items()}, divisors


def _require_same_model(model: Model, description: Description) -> None:
    """Reads the description back, and compares the graphs."""
    name, source = description.architecture, str(model.checkpoint.path)
    weights = [weight.name for weight in model.graph.weights]
    tensors = [naming.tensor_name(GGUF_ARCHITECTURES[name], each) for each in weights]
    metadata = ModelConfig(description.metadata | {"general.architecture": name}, source)
    config = config_of(metadata, tensors, model.vocabulary, description.divisors)
    family = family_of(config)
    again: Graph = family.build(family.settings(config), weights)
    for ours, theirs in zip(model.graph.ops, again.ops, strict=False):
        if field := _first_difference(ours, theirs):
            part = PART_NAMES.get(type(ours), type(ours).__name__)
            raise ModelError(f"{source}: GGUF's {name} cannot hold this model's {part} {field}")


def _first_difference(ours: Op, theirs: Op) -> str | None:
    for field, value in vars(ours).items():
        other = getattr(theirs, field, None)
        is_real = isinstance(value, float) or field.endswith("frequencies")
        if isinstance(value, Weight):
            value = value._replace(cut=None)  # The file has it as a tensor of its own.
        if isinstance(value, Op | dict) or value == other or field == "key_heads":
            continue  # The file's heads are put in its own order.
        if isinstance(ours, Normalize) and isinstance(theirs, RmsNorm) and field != "epsilon":
            continue  # Its gain is among the file's constants.
        if (
            isinstance(ours, RopeCosSin)
            and not ours.long_frequencies
            and field.startswith(("long", "short"))
        ):
            continue  # One list of divisors comes back as longrope with two equal ones.
        if not is_real or other is None or not np.allclose(value, other, rtol=1e-5, atol=0):
            return field
    return None
