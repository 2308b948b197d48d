"""Turns a family's graph into one whose rows are pooled into an embedding or a score."""

from forerun.graph.graph import HIDDEN_STATE, Graph
from forerun.graph.ops.elementwise import Activate
from forerun.layout import Activation
from forerun.models import bert
from forerun.models.blocks import sensitive_linear
from forerun.settings import ModelConfig
from forerun.tasks import Pooling, Task


def for_pooling(graph: Graph, config: ModelConfig, pooling: Pooling) -> Graph:
    """Returns the graph without its logits. A reranker's hidden state is one column of scores."""
    x = graph.outputs[HIDDEN_STATE]
    if not graph.is_encoder:  # Some embedders turn a decoder's mask off, in code of their own.
        config.choice("is_causal", [True], True)
    if pooling.task is Task.SCORE:
        x = bert.score(config, x) if graph.is_encoder else sensitive_linear(x, "score", 1)
        x = Activate(x, Activation.SIGMOID) if pooling.normalizes else x
    return Graph({HIDDEN_STATE: x})
