"""Runs a graph op by op, and moves each value to where the next kernel wants it."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.eager.kernels import Kernels, Rows, Space
from forerun.backends.eager.paired import paired
from forerun.backends.eager.spaces import HOST, Arrays
from forerun.backends.step import Step, StepResult
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.op import Kernel, Op, Tensor
from forerun.graph.ops.rows import Input, Select


class _Call(NamedTuple):
    op: Op
    kernel: Kernel
    space: Space
    spent: list[Op]  # the values that nothing reads after it


class EagerBackend:
    """Runs a step by calling one kernel for each op, in the graph's order."""

    runs_multi_step = False

    def __init__(
        self, graph: Graph, arrays: Arrays, choices: Mapping[str, Sequence[Kernels]]
    ) -> None:
        """Binds each op to the first of its name's `choices` that has a kernel for it."""
        self._graph, self._arrays = paired(graph), arrays
        last_reader = {x: op for op in self._graph.ops for x in op.inputs().values()}
        self._calls: list[_Call] = []
        self.places: defaultdict[str, dict[str, None]] = defaultdict(dict)  # op names, by label
        for op in self._graph.ops:
            spent = [x for x in op.inputs().values() if last_reader[x] is op]
            spent = [x for x in spent if x not in self._graph.outputs.values()]
            self._calls.append(_Call(op, *self._place(op, choices), spent))
        spaces = {call.space.name: call.space for call in self._calls if call.space is not HOST}
        self.device_bytes = sum(space.held_bytes for space in spaces.values())
        for label, names in self.places.items():
            logging.getLogger("forerun").info("on %s: %s", label, ", ".join(names))

    def _place(self, op: Op, choices: Mapping[str, Sequence[Kernels]]) -> tuple[Kernel, Space]:
        arrays = self._arrays
        if isinstance(op, Input):
            return lambda rows: rows.step.input(op.name)[: len(rows.tokens)], HOST
        if isinstance(op, Select):
            return lambda rows, x: x[arrays.put(rows.selected)], arrays
        for kernels in choices[op.custom_op]:
            if kernel := kernels.bind(op):
                self.places[kernels.label][op.custom_op] = None
                return kernel, kernels.space
        raise ValueError(f"{choices[op.custom_op][-1].label} has no kernel for {op.custom_op}")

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

        with np.errstate(all="ignore"):  # NaN logits are reported through the argmax ids.
            for op, kernel, space, spent in self._calls:
                if op.selected and not len(rows.selected):
                    copies[op] = {HOST: np.empty((0, op.width), np.float32)}
                    continue
                inputs = [value(source, space) for source in op.inputs().values()]
                copies[op] = {space: kernel(rows, *inputs)}
                for source in spent:
                    copies.pop(source, None)
        xp, ids = self._arrays.xp, [-1] * len(rows.selected)
        if LOGITS in graph.outputs:
            logits = value(graph.outputs[LOGITS], self._arrays)
            ids = xp.where(xp.isfinite(xp.amax(logits, axis=1)), logits.argmax(axis=1), -1).tolist()
        wanted = {name: value(graph.outputs[name], HOST) for name in step.outputs}
        return StepResult(ids, {name: np.ascontiguousarray(each) for name, each in wanted.items()})
