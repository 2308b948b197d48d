"""Runs a graph op by op, and moves each value to where the next kernel wants it."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.eager.kernels import Kernel, Kernels, Rows, Space, Tensor, name_of, pair_gates
from forerun.backends.eager.spaces import HOST, Arrays
from forerun.backends.step import Step, StepResult
from forerun.graph import ops
from forerun.graph.ops import Graph, Op


class _Call(NamedTuple):
    op: Op
    kernel: Kernel
    space: Space
    spent: list[Op]  # the values that nothing reads after it


class EagerBackend:
    runs_ahead = False

    def __init__(
        self, graph: Graph, arrays: Arrays, choices: Mapping[str, Sequence[Kernels]]
    ) -> None:
        """An op runs on the first of its name's `choices` that has a kernel for it."""
        self._graph, self._arrays = pair_gates(graph), arrays
        last_reader = {x: op for op in self._graph.ops for x in op.inputs().values()}
        self._calls: list[_Call] = []
        self.places: defaultdict[str, dict[str, None]] = defaultdict(dict)  # op names, by label
        for op in self._graph.ops:
            spent = [x for x in op.inputs().values() if last_reader[x] is op]
            spent = [x for x in spent if x not in self._graph.states]
            self._calls.append(_Call(op, *self._place(op, choices), spent))
        spaces = {call.space.name: call.space for call in self._calls if call.space is not HOST}
        self.device_bytes = sum(space.held_bytes for space in spaces.values())
        for label, names in self.places.items():
            logging.getLogger("forerun").info("on %s: %s", label, ", ".join(names))

    def _place(self, op: Op, choices: Mapping[str, Sequence[Kernels]]) -> tuple[Kernel, Space]:
        arrays = self._arrays
        if isinstance(op, ops.Input):
            index = self._graph.inputs.index(op)
            return lambda rows: rows.step.inputs[index][: len(rows.tokens)], HOST
        if isinstance(op, ops.Select):
            return lambda rows, x: x[arrays.put(rows.selected)], arrays
        for kernels in choices[name_of(op)]:
            if kernel := kernels.bind(op):
                self.places[kernels.label][name_of(op)] = None
                return kernel, kernels.space
        raise ValueError(f"{choices[name_of(op)][-1].label} has no kernel for {name_of(op)}")

    def prepare(self, rows: int) -> None:
        pass

    def run(self, step: Step) -> StepResult:
        rows, graph = Rows(step), self._graph
        copies: dict[Op, dict[Space, Tensor]] = {}  # the first is where the value was made

        def value(op: Op, space: Space) -> Tensor:
            held = copies[op]
            if space not in held:
                if HOST not in held:
                    origin, tensor = next(iter(held.items()))
                    held[HOST] = origin.download(tensor)
                held[space] = space.upload(held[HOST])
            return held[space]

        with np.errstate(all="ignore"):  # NaN logits are reported through the picks.
            for op, kernel, space, spent in self._calls:
                if op.selected and not len(rows.selected):
                    copies[op] = {HOST: np.empty((0, op.width), np.float32)}
                    continue
                inputs = [value(source, space) for source in op.inputs().values()]
                copies[op] = {space: kernel(rows, *inputs)}
                for source in spent:
                    copies.pop(source, None)
        xp, logits = self._arrays.xp, value(graph.logits, self._arrays)
        picks = xp.where(xp.isfinite(xp.amax(logits, axis=1)), logits.argmax(axis=1), -1).tolist()
        wanted = np.ascontiguousarray(value(graph.logits, HOST)) if step.wants_logits else None
        return StepResult(picks, wanted, [value(op, HOST) for op in graph.states])
