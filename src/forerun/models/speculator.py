"""Builds IBM's and Snowflake's speculators, which guess tokens from the target's hidden state.

Each draft token is one run of a graph. It reads the newest token and the states, and gives logits
and the next states. The first states are the target's hidden state and, for an LSTM, zeros.
"""

import math
from dataclasses import dataclass

from forerun.graph.graph import HIDDEN_STATE, LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, Multiply, Scale
from forerun.graph.ops.linear import Linear
from forerun.graph.ops.norm import Normalize, RmsNorm
from forerun.graph.ops.rows import Embed, Input, Select
from forerun.graph.weights import Weight
from forerun.layout import Activation
from forerun.model_config import ModelConfig
from forerun.models.blocks import linear

MLP_ARCHITECTURES = ("MLPSpeculatorPreTrainedModel", "ArcticMLPSpeculatorPreTrainedModel")
STACKED_ARCHITECTURES = (
    "ArcticLSTMSpeculatorPreTrainedModel",
    "MLPVariantSpeculatorPreTrainedModel",
)
GATES = ("forget", "input", "cell", "output")
EPSILON = 1e-6
CELL = "cell"  # an LSTM's second state, beside the hidden one


def is_speculator(config: ModelConfig) -> bool:
    is_named = "Speculator" in str(config.get("architectures"))
    return is_named or config.get("model_type") == "mlp_speculator"


def embedding_weight(steps: int, width: int) -> float:
    """Returns the weight of a token's embedding, beside a projected state of weight 1."""
    kept = math.pow(0.5, 0.5 / steps)
    return math.sqrt((1 - kept**2) * width / 2) / kept


def _widths(config: ModelConfig, key: str) -> list[int]:
    """Reads widths from a number, a list, or text such as "4096.4096"."""
    value = config.get(key)
    if isinstance(value, str):
        value = [int(part) if part.isdecimal() else part for part in value.split(".")]
    items = value if isinstance(value, list) and value else [value]
    return [ModelConfig({key: item}, config.source).size(key) for item in items]


def _norm(x: Op, name: str) -> Op:
    weight, bias = (Weight(f"{name}.{part}", (x.width,)) for part in ("weight", "bias"))
    return RmsNorm(x, weight, EPSILON, bias)


def _gelu(x: Op) -> Op:
    return Activate(x, Activation.GELU)


@dataclass(frozen=True)
class Speculator:
    """Holds a speculator's sizes and options, and builds the graphs of its steps."""

    kind: str  # mlp, sum_rnn or sum_lstm
    steps: int
    vocabulary: int
    hidden_size: int  # the target's
    embedding_widths: list[int]
    projection_widths: list[int]
    inner_widths: list[int]
    ties_steps: bool
    ties_gates: bool
    scales_input: bool

    @classmethod
    def read(cls, config: ModelConfig) -> "Speculator":
        named = config.get("architectures", MLP_ARCHITECTURES[0])
        name = named[0] if isinstance(named, list) and named else named
        if name in MLP_ARCHITECTURES:
            kind, hidden_size = "mlp", config.size("emb_dim")
            widths = [[config.size("inner_dim", 0, least=0) or hidden_size]] * 3
        elif name in STACKED_ARCHITECTURES:
            kind = config.choice("method", ["sum_rnn", "sum_lstm"], "sum_rnn")
            hidden_size = config.size("input_hidden_dim")
            widths = [_widths(config, key) for key in ("emb_dim", "proj_dim", "inner_dim")]
        else:
            supported = ", ".join(MLP_ARCHITECTURES + STACKED_ARCHITECTURES)
            raise config.error(f"the architecture {name} is no speculator (supported: {supported})")
        embedding, projection, inner = widths
        is_too_deep = kind == "sum_lstm" and max(map(len, widths)) > 1
        if is_too_deep or not embedding[-1] == projection[-1] == inner[0]:
            raise config.error(f"emb_dim, proj_dim and inner_dim of {widths} do not fit {kind}")
        return cls(
            kind,
            config.size("n_predict", most=255),
            config.size("vocab_size"),
            hidden_size,
            embedding,
            projection,
            inner,
            config.flag("tie_weights", False),
            config.flag("tie_lstm_embs", False),
            config.flag("scale_input", False),
        )

    def graphs(self, head_rows: int) -> list[Graph]:
        """Returns each step's graph; tied steps share one. The head may have only some tokens."""
        count = 2 if self.ties_steps else self.steps
        distinct = [self._graph(step, head_rows) for step in range(count)]
        return [distinct[min(step, len(distinct) - 1)] for step in range(self.steps)]

    def _graph(self, step: int, head_rows: int) -> Graph:
        own = 0 if self.ties_steps else step
        state: Op = Input(HIDDEN_STATE, self.inner_widths[-1] if step else self.hidden_size)
        if self.scales_input and not step:
            state = Normalize(state, EPSILON, math.sqrt(0.5))
        if self.kind == "sum_lstm":
            states = self._lstm(state, Input(CELL, self.inner_widths[0]), own, step)
        else:
            states = {HIDDEN_STATE: self._recurrent(state, own, step)}
        hidden = states[HIDDEN_STATE]
        head = Weight(f"head.{own}.weight", (head_rows, hidden.width), 0, self.vocabulary)
        return Graph({LOGITS: Linear(Select(hidden), head), **states}, head)

    def _embedded(self, name: str) -> Op:
        return Embed(Weight(f"{name}.weight", (self.vocabulary, self.embedding_widths[0])))

    def _weighted(self, embedded: Op) -> Op:
        return Scale(embedded, embedding_weight(self.steps, self.inner_widths[-1]))

    def _recurrent(self, state: Op, own: int, step: int) -> Op:
        def deepened(x: Op, name: str, widths: list[int]) -> Op:
            for depth, width in enumerate(widths[1:], 1):
                x = linear(_gelu(_norm(x, f"{name}.{3 * depth - 2}")), f"{name}.{3 * depth}", width)
            return x

        first = "" if self.kind == "mlp" else ".0"
        embedded = self._embedded(f"emb.{own}{first}")
        embedded = deepened(embedded, f"emb.{own}", self.embedding_widths)
        projected = linear(state, f"proj.{step}{first}", self.projection_widths[0])
        projected = deepened(projected, f"proj.{step}", self.projection_widths)
        x = _norm(Add(self._weighted(embedded), projected), f"ln.{own}{first}")
        for depth, width in enumerate(self.inner_widths[1:], 1):
            x = _norm(linear(_gelu(x), f"ln.{own}.{3 * depth - 1}", width), f"ln.{own}.{3 * depth}")
        return _gelu(x)

    def _lstm(self, state: Op, cell: Op, own: int, step: int) -> dict[str, Op]:
        embedded = {gate: self._weighted(self._embedded(f"{gate}_emb.{own}")) for gate in GATES}
        sums = {
            gate: Add(
                embedded["forget" if self.ties_gates else gate],
                linear(state, f"{gate}_proj.{step}", cell.width),
            )
            for gate in GATES
        }

        def gated(gate: str, x: Op) -> Op:
            return Multiply(Activate(sums[gate], Activation.SIGMOID), x)

        added = gated("input", _gelu(_norm(sums["cell"], f"cell_ln.{own}")))
        cell = Add(gated("forget", cell), added)
        return {HIDDEN_STATE: gated("output", _gelu(_norm(cell, f"state_ln.{own}"))), CELL: cell}
