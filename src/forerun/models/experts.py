"""Builds a mixture of experts, which takes the place of a layer's MLP."""

from dataclasses import dataclass, replace

from forerun.graph.op import Op
from forerun.graph.ops.elementwise import Activate, Add, ClampedSwiglu, ScaleRows
from forerun.graph.ops.experts import Combine, ExpertLinear, Route
from forerun.graph.weights import Weight
from forerun.layout import MAX_EXPERTS, Activation
from forerun.model_config import Keys, ModelConfig
from forerun.models.blocks import Decoder, linear, scaled, sensitive_linear

COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
MLX_NAMES = {r"\.switch_mlp\.": ".experts."}  # MLX stacks each matrix of all experts.
NUMBERED_NAMES = {r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj."}
EXPERT_KEYS = Keys(
    read=" ".join(COUNT_KEYS) + " num_experts_per_tok",
    harmless="output_router_logits router_aux_loss_coef router_jitter_noise",
)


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
    latent_width: int = 0  # The experts work on a projection of this width.
    # These are Route's fields.
    is_sigmoid: bool = False
    has_correction: bool = False
    epsilon: float = 0.0
    factor: float = 1.0
    has_expert_factors: bool = False
    groups: int = 0
    kept_groups: int = 0

    @classmethod
    def read(cls, config: ModelConfig, default_count: int, width_key: str) -> "Experts":
        key = next((each for each in COUNT_KEYS if config.get(each) is not None), COUNT_KEYS[0])
        count = config.size(key, default_count, most=MAX_EXPERTS)
        return cls(count, config.size("num_experts_per_tok", most=count), config.size(width_key))

    def with_sigmoids(self, config: ModelConfig, epsilon: float, has_correction: bool) -> "Experts":
        """Returns the experts of a model that routes as DeepSeek's do, in one group."""
        config.choice("n_group", [1], 1)
        return replace(
            self,
            is_sigmoid=True,
            has_correction=has_correction,
            epsilon=epsilon,
            normalizes=config.flag("norm_topk_prob", True),
            factor=config.number("routed_scaling_factor", 1),
        )

    def __call__(self, model: Decoder, x: Op, layer: int) -> Op:
        if layer in self.dense_layers:
            return model.mlp(x, layer)
        name = f"model.layers.{layer}.mlp"
        routes = self.routes(x, name)
        if self.latent_width:
            latent = linear(x, f"{name}.fc1_latent_proj", self.latent_width)
            mixed = self.mixed(model, latent, routes, name)
            mixed = linear(mixed, f"{name}.fc2_latent_proj", x.width)
        else:
            mixed = self.mixed(model, x, routes, name)
        if not self.shared_width:
            return mixed
        shared = replace(model, mlp_width=self.shared_width).mlp(x, layer, "mlp.shared_expert")
        if self.gates_shared:
            score = sensitive_linear(x, f"{name}.shared_expert_gate", 1)
            shared = ScaleRows(shared, Activate(score, Activation.SIGMOID))
        return Add(mixed, shared)

    def routes(self, x: Op, name: str, score_scale: float = 1) -> Op:
        def vector(part: str, is_there: bool) -> Weight | None:
            return Weight(f"{name}.{part}", (self.count,)) if is_there else None

        return Route(
            scaled(sensitive_linear(x, f"{name}.gate", self.count, self.has_bias), score_scale),
            self.choices,
            self.normalizes,
            self.is_sigmoid,
            vector("gate.e_score_correction_bias", self.has_correction),
            self.epsilon,
            self.factor,
            vector("gate.per_expert_scale", self.has_expert_factors),
            self.groups,
            self.kept_groups,
        )

    def mixed(self, model: Decoder, x: Op, routes: Op, name: str) -> Op:
        """Returns the weighted sum of the chosen experts' results."""

        def product(source: Op, part: str, *shape: int) -> Op:
            module = f"{name}.experts.{part}_proj"
            weight = Weight(f"{module}.weight", shape, experts=self.count)
            offsets = Weight(f"{module}.bias", shape[:1], experts=self.count)
            bias = offsets if self.has_bias else None
            return ExpertLinear(source, routes, weight, bias, has_input_per_choice=part == "down")

        gate, up = (product(x, part, self.width, x.width) for part in ("gate", "up"))
        inner = ClampedSwiglu(gate, up, self.limit) if self.limit else model.activated(gate, up)
        return Combine(product(inner, "down", x.width, self.width), routes, x.width)
