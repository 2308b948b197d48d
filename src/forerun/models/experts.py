"""Builds a mixture of experts, which takes the place of a layer's MLP."""

from dataclasses import dataclass, replace

from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, ClampedSwiglu, Multiply, ScaleRows
from forerun.graph.ops.experts import Combine, ExpertLinear, Route
from forerun.graph.ops.linear import Linear
from forerun.graph.weights import Weight
from forerun.layout import MAX_EXPERTS, Activation
from forerun.models.blocks import Decoder
from forerun.settings import ModelConfig

COUNT_KEYS = ("num_experts", "num_local_experts")


@dataclass(frozen=True)
class Experts:
    """Holds the sizes and options of a model's experts. Calling it builds one layer's."""

    count: int
    choices: int  # of each token
    width: int
    normalizes: bool = True  # The weights of a token's experts add up to 1.
    has_bias: bool = False
    limit: float | None = None  # of gpt-oss's clamped gate
    shared_width: int = 0  # of the expert that every token takes
    gates_shared: bool = False
    dense_layers: frozenset[int] = frozenset()  # These have a plain MLP.

    @classmethod
    def read(cls, config: ModelConfig, default_count: int, width_key: str) -> "Experts":
        key = next((each for each in COUNT_KEYS if config.get(each) is not None), COUNT_KEYS[0])
        count = config.size(key, default_count, most=MAX_EXPERTS)
        return cls(count, config.size("num_experts_per_tok", most=count), config.size(width_key))

    def __call__(self, model: Decoder, x: Op, layer: int) -> Op:
        if layer in self.dense_layers:
            return model.gated_mlp(x, layer)
        name = f"model.layers.{layer}.mlp"
        routes = Route(self._scores(x, f"{name}.gate", self.count), self.choices, self.normalizes)

        def product(source: Op, part: str, *shape: int) -> Op:
            module = f"{name}.experts.{part}_proj"
            weight = Weight(f"{module}.weight", shape, experts=self.count)
            bias = Weight(f"{module}.bias", shape[:1], experts=self.count)
            return ExpertLinear(
                source, routes, weight, bias if self.has_bias else None, part == "down"
            )

        gate, up = (product(x, part, self.width, x.width) for part in ("gate", "up"))
        gated: Op = Multiply(Activate(gate, model.activation), up)
        if self.limit:
            gated = ClampedSwiglu(gate, up, self.limit)
        mixed = Combine(product(gated, "down", x.width, self.width), routes, x.width)
        if not self.shared_width:
            return mixed
        shared = replace(model, mlp_width=self.shared_width).gated_mlp(
            x, layer, "mlp.shared_expert"
        )
        if self.gates_shared:
            score = self._scores(x, f"{name}.shared_expert_gate", 1)
            shared = ScaleRows(shared, Activate(score, Activation.SIGMOID))
        return Add(mixed, shared)

    def _scores(self, x: Op, name: str, count: int) -> Op:
        bias = Weight(f"{name}.bias", (count,)) if self.has_bias else None
        return Linear(x, Weight(f"{name}.weight", (count, x.width), is_router=True), bias)
