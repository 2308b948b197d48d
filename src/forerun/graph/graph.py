"""Represents a model as a graph of ops, with named inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from forerun.errors import ModelError
from forerun.graph.caches import CacheGroup, KvCache
from forerun.graph.op import Op
from forerun.graph.ops.attention import Attend
from forerun.graph.ops.elementwise import Activate, Scale
from forerun.graph.ops.recurrent import Recurrent
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.ops.rows import Input
from forerun.graph.weights import Weight

LOGITS = "logits"  # A step takes the argmax of each row of this output.
HIDDEN_STATE = "hidden_state"  # A decoder's is what its head reads.
LAYER_STATES = "layer_states"  # the inputs of some of a decoder's layers, side by side
# These name inputs. Each holds integers.
POSITIONS = "positions"  # with a column for each axis
TOKEN_TYPES = "token_types"  # 1 in the second text of a pair


@dataclass(frozen=True, eq=False)
class Graph:
    outputs: Mapping[str, Op]
    head: Weight | None = None  # the matrix that gives the logits
    layer_inputs: tuple[Op, ...] = ()  # the residual that enters each layer, and leaves the last

    @cached_property
    def ops(self) -> list[Op]:
        """Returns every op, after its inputs. It loops, as models outgrow Python's stack."""
        ordered: dict[Op, None] = {}
        stack = list(self.outputs.values())
        while stack:
            missing = [op for op in stack[-1].inputs().values() if op not in ordered]
            if missing:
                stack.extend(reversed(missing))
            else:
                ordered[stack.pop()] = None
        return list(ordered)

    @cached_property
    def layers(self) -> list[list[Op]]:
        """Returns the ops of each of a decoder's layers."""
        ends = [self.ops.index(op) + 1 for op in self.layer_inputs]
        return [self.ops[begin:end] for begin, end in pairwise(ends)]

    @cached_property
    def inputs(self) -> dict[str, Input]:
        return {op.name: op for op in self.ops if isinstance(op, Input)}

    @cached_property
    def weights(self) -> list[Weight]:
        """Returns the weights in the order of their last use, in which a step streams them."""
        backwards = (weight for op in reversed(self.ops) for weight in reversed(op.weights()))
        return list(dict.fromkeys(backwards))[::-1]

    @cached_property
    def caches(self) -> list[KvCache]:
        return list(dict.fromkeys(cache for op in self.ops for cache in op.caches()))

    @cached_property
    def cache_groups(self) -> list[CacheGroup]:
        """Returns the caches by rising window, after any that have none."""
        return [
            CacheGroup(window, tuple(cache for cache in self.caches if cache.window == window))
            for window in sorted({cache.window for cache in self.caches})
        ]

    @cached_property
    def state_floats(self) -> int:
        """Returns the size of one slot of recurrent state, which has a part for each such op."""
        return sum(op.state_floats for op in self.ops if isinstance(op, Recurrent))

    @cached_property
    def is_encoder(self) -> bool:
        """Says whether a row sees later ones, so that an input must run whole in one step."""
        return any(isinstance(op, Attend) and not op.is_causal for op in self.ops)

    @property
    def logit_scale(self) -> float:
        """Returns the factor from the head's products to the logits, where no soft cap binds."""
        op, scale = self.outputs[LOGITS], 1.0
        while isinstance(op, Scale | Activate):  # A cap's tanh has the slope 1.
            op, scale = op.x, scale * (op.factor if isinstance(op, Scale) else 1)
        return scale

    def has(self, kind: type[Op]) -> bool:
        return any(isinstance(op, kind) for op in self.ops)

    def group_of(self, cache: KvCache) -> int:
        return [group.window for group in self.cache_groups].index(cache.window)

    @cached_property
    def short_rope_limit(self) -> int | None:
        """Returns the most tokens that LongRoPE's short factors serve, or None with one set."""
        angles = (op for op in self.ops if isinstance(op, RopeCosSin))
        switching = (op for op in angles if op.long_frequencies not in ((), op.frequencies))
        return next((op.short_limit for op in switching), None)

    def rewritten(self, rule: Callable[[Op, Op], Op]) -> Graph:
        """Replaces each op by rule(the op, a copy of it that reads the replaced inputs)."""
        replaced: dict[Op, Op] = {}
        for op in self.ops:
            replaced[op] = rule(op, op.with_inputs(replaced.__getitem__))
        outputs = {name: replaced[op] for name, op in self.outputs.items()}
        return Graph(outputs, self.head, tuple(replaced[op] for op in self.layer_inputs))

    def require_readable(self, layers: Sequence[int]) -> None:
        """Raises unless these layers' inputs are as wide as the embedding, as drafters expect."""
        if any(self.layer_inputs[layer].width != self.layer_inputs[0].width for layer in layers):
            raise ModelError(
                "EAGLE-3 and DFlash cannot read the layers of a model that has several residual "
                "streams. Use suffix decoding, a draft model or an LSTM speculator."
            )

    def with_layer_outputs(self, layers: Sequence[int]) -> Graph:
        """Returns the graph that also gives these layers' inputs, each under its number."""
        self.require_readable(layers)
        # `ops` begins with the last output, so the order of the ops stays as it is.
        added = {str(layer): self.layer_inputs[layer] for layer in layers}
        return Graph({**added, **self.outputs}, self.head)
