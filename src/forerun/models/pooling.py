"""Turns a family's graph into one whose rows are pooled into an embedding or labels' logits."""

from forerun.graph.graph import HIDDEN_STATE, Graph
from forerun.graph.ops.elementwise import Activate
from forerun.layout import Activation
from forerun.models import bert
from forerun.models.blocks import concatenated, sensitive_linear
from forerun.settings import ModelConfig
from forerun.tasks import Pooling


def for_pooling(graph: Graph, config: ModelConfig, pooling: Pooling) -> Graph:
    """Returns the graph without its logits. A classifier's hidden state is the labels' logits, and
    then their sigmoids, so that each request can take either.
    """
    x, labels = graph.outputs[HIDDEN_STATE], pooling.labels
    if labels:
        is_bert = graph.is_encoder
        x = bert.classified(config, x, labels) if is_bert else sensitive_linear(x, "score", labels)
        x = concatenated(x, Activate(x, Activation.SIGMOID))
    return Graph({HIDDEN_STATE: x})
