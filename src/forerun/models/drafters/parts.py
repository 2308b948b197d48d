"""Defines what the drafters' graphs have in common, and what they know of their target."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from forerun.graph.graph import HIDDEN_STATE, LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.rows import Select
from forerun.graph.weights import Weight
from forerun.model_config import Keys, ModelConfig
from forerun.models import llama
from forerun.models.blocks import EMBEDDING, HEAD, Decoder
from forerun.models.family import Naming

SHARED = "target."  # It begins the name of a weight that is the target's.
CONFIDENCE = "confidence"  # DSpark's guess at the chance that a token is accepted
# A drafter changes no answer, so unknown keys pass. With these, its drafts would be of no use.
KEYS = Keys(
    llama.BIASED,
    read="final_logit_softcapping",
    harmless="num_experts num_local_experts n_routed_experts use_qk_norm",  # of the target
    only={"is_neox_style": [True], "attention_value_scale": [1], "is_causal": [False, True]},
    unsupported="swa_window_size",
)
NAMING = Naming(
    {r"^(model\.)?midlayer\.": "layers.0.", r"\.(attention_sink_bias|sinks)$": ".sinks.weight"}
)


class Target(NamedTuple):
    """Holds the facts about a model that its drafter is built and checked with."""

    name: str
    num_layers: int
    embedding: Weight
    head: Weight

    def require_fit(self, config: ModelConfig, what: str, wanted: object, found: object) -> None:
        if wanted != found:
            raise config.error(
                f"the drafter is for a {what} of {wanted}, but {self.name} has {found}"
            )

    def layers(self, config: ModelConfig, key: str, default: list[int], add: int = 0) -> list[int]:
        """Returns the layers whose inputs a drafter reads. Some configs count by outputs."""
        given = config.get(key)
        if given is not None and not (isinstance(given, list) and {*map(type, given)} <= {int}):
            raise config.error(f"{key} must be a list of layers, got {given!r:.80}")
        layers = [layer + add for layer in given] if given else default
        if wrong := [layer for layer in layers if not 0 <= layer <= self.num_layers]:
            raise config.error(
                f"the drafter reads the input of layer {wrong[0]}, "
                f"but {self.name} has {self.num_layers} layers"
            )
        return layers


class BlockShape(NamedTuple):
    """Describes the block of tokens that DFlash drafts in one pass."""

    size: int  # with the newest token
    mask_token: int
    first_row: int  # It predicts the first draft token.
    markov: Graph | None  # DSpark's, which gives a row its bias and confidence from the last token


class DrafterGraphs(NamedTuple):
    """Holds a drafter's two graphs, which share one cache.

    A drafter without a block drafts a chain. Its entry at a position is made from that token and
    the state before it, and both graphs give logits and the next HIDDEN_STATE.
    """

    layers: tuple[int, ...]  # of the target
    filling: Graph  # It fills the cache from the target's LAYER_STATES.
    drafting: Graph
    block: BlockShape | None = None

    @property
    def all(self) -> list[Graph]:
        return [self.filling, self.drafting, *filter(None, [self.block and self.block.markov])]


def layer_settings(config: ModelConfig) -> ModelConfig:
    """Returns a config with the sizes of its layers at the top, where some nest them."""
    nested = config.section("transformer_layer_config").values
    given = {key: value for key, value in config.values.items() if value is not None}
    defaults = {**llama.DEFAULTS, "ignores_mrope": True}
    return ModelConfig({**defaults, **given, **nested}, config.source)


def decoder_of(config: ModelConfig, tensors: Collection[str], target: Target) -> Decoder:
    """Returns a drafter's decoder, which has the target's embedding and head unless it has its own.

    It raises if the drafter was made for a model of other sizes.
    """
    KEYS.check(config)
    model = llama.decoder(config, tensors)
    vocabulary, width = target.head.shape
    read_width = config.size("target_hidden_size", model.width)
    target.require_fit(config, "hidden size", read_width, width)
    target.require_fit(config, "vocabulary", model.vocabulary, vocabulary)
    if EMBEDDING not in tensors or HEAD not in tensors:
        target.require_fit(config, "hidden size", model.width, width)
    has_norms = "model.layers.0.self_attn.q_norm.weight" in tensors
    return replace(
        model,
        embedding_name=EMBEDDING if EMBEDDING in tensors else SHARED + target.embedding.name,
        head_name=HEAD if HEAD in tensors else SHARED + target.head.name,
        qk_norm="head" if has_norms else None,
    )


def head_of(model: Decoder, config: ModelConfig) -> Weight:
    """Returns the head. One of the drafter's own may have rows for only some tokens."""
    rows = config.size("draft_vocab_size", model.vocabulary, most=model.vocabulary)
    rows = rows if model.head_name == HEAD else model.vocabulary
    return Weight(model.head_name, (rows, model.width))


def chain_step(state: Op, normed: Op, head: Weight) -> Graph:
    return Graph({LOGITS: Linear(Select(normed), head), HIDDEN_STATE: Select(state)}, head)
