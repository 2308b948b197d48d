"""Defines what a family's module declares. docs/architecture.md shows how to add one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forerun.capabilities import Pooling
from forerun.graph.graph import HIDDEN_STATE, LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, Scale, Slice, concatenated
from forerun.graph.ops.linear import Linear
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models import gguf, rope
from forerun.models.answers import AnswerFormat
from forerun.models.blocks import Decoder, Sublayer, linear, sensitive_linear
from forerun.models.keys import check_keys, check_overrides

MtpLayer = tuple[Decoder, Op | None, Sublayer | None]  # with its angles, and its MLP


class Naming(NamedTuple):
    """Says how a family's folders differ from Llama's, and from Qwen's for experts."""

    renamings: Mapping[str, str] = {}  # patterns of tensors' names, which apply in order
    interleaves_experts: bool = False  # Gate and up take turns, and floats are stored by input.
    # This tells from the tensors' shapes that zero-centered norms have their 1 added already.
    has_whole_norms: Callable[[Mapping[str, tuple[int, ...]]], bool] = lambda _: False


@dataclass(frozen=True)
class Family:
    """A Family is all that sets one kind of model apart from the others."""

    architectures: Mapping[str, str]  # each of transformers' classes, with its model_type
    build: Callable[[ModelConfig, Collection[str]], Graph]  # It also gets the tensors' names.
    keys: Keys  # all that transformers or vLLM reads from its config
    defaults: Mapping[str, Any]  # transformers', where they are unusual
    naming: Naming = field(default_factory=Naming)
    answer_formats: Mapping[str, AnswerFormat] = field(default_factory=dict)  # by a marker
    in_gguf: Mapping[str, gguf.Architecture] = field(default_factory=dict)  # by GGUF's name
    # This names the architecture to write, where the model type does not decide that.
    gguf_name: Callable[[Graph], str | None] = lambda _: None
    in_ollama: Sequence[gguf.Dialect] = ()
    context_length: Callable[[ModelConfig], int] = rope.context_length
    # This applies a classifier's head to the hidden state, and gets the number of labels.
    classify: Callable[[ModelConfig, Op, int], Op] = lambda _, x, n: sensitive_linear(x, "score", n)
    mtp_layer: Callable[[ModelConfig, Collection[str]], MtpLayer] | None = None
    architecture: str = ""  # the one that a config names, which `family_of` fills in

    @property
    def model_type(self) -> str:
        return self.architectures[self.architecture]

    def for_pooling(self, graph: Graph, config: ModelConfig, pooling: Pooling) -> Graph:
        """Returns the graph without its logits. A classifier's hidden state is the labels' logits,
        and then their sigmoids, so that each request can take either.

        Each row goes through any dense layers by itself. `read_pooling` admits only those for which
        that comes to the same as pooling first.
        """
        x = _verdict(graph, config, pooling) if pooling.verdicts else graph.outputs[HIDDEN_STATE]
        for layer in pooling.dense:
            x = linear(x, layer.name, layer.width, layer.has_bias)
            if layer.activation != "Identity":
                x = Activate(x, Activation[layer.activation.upper()])
        if pooling.labels:
            x = x if pooling.verdicts else self.classify(config, x, pooling.labels)
            x = concatenated(x, Activate(x, Activation.SIGMOID))
        return Graph({HIDDEN_STATE: x})

    def settings(self, config: ModelConfig) -> ModelConfig:
        """Returns the text model's settings, with the defaults filled in, once they are checked."""
        text = config.section("text_config").values
        values = {**self.defaults, **config.values, **text}
        if config.get("eos_token_id") is not None:
            values["eos_token_id"] = config.get("eos_token_id")
        if config.get("tie_word_embeddings") is True:  # A head that is stored counts even so.
            values["tie_word_embeddings"] = True
        settings = ModelConfig(values, config.source)
        for overrides in config.overrides, config.overrides.get("text_config"):
            check_overrides(self.keys, overrides, self.model_type)
        check_keys(self.keys, settings, config)
        return settings


def _verdict(graph: Graph, config: ModelConfig, pooling: Pooling) -> Op:
    """Returns a decoder's logit for yes, less any for no. The rest of its head is never read."""
    if not (head := graph.head):
        raise config.error("a score from tokens' logits needs a model that has a head for them")
    name, count = ("score.weight", pooling.head_rows) if pooling.head_rows else (head.name, 0)
    count, width = count or head.shape[0], head.shape[1]
    if max(pooling.verdicts) >= count:
        raise config.error(f"the score's token {max(pooling.verdicts)} is outside the vocabulary")
    rows = [Weight(name, (1, width), row, count, is_sensitive=True) for row in pooling.verdicts]

    def rule(_: Op, op: Op) -> Op:
        is_head = isinstance(op, Linear) and op.weight == head
        return concatenated(*(Linear(op.inputs()["x"], row) for row in rows)) if is_head else op

    logits = graph.rewritten(rule).outputs[LOGITS]
    if len(rows) == 1:
        return logits
    return Add(Slice(logits, 0, 1), Scale(Slice(logits, 1, 1), -1))
