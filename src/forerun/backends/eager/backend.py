"""Runs a graph op by op, and moves each value to where the next kernel wants it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.eager.kernels import Kernels, Rows, Space
from forerun.backends.eager.paired import paired
from forerun.backends.eager.spaces import HOST, Arrays
from forerun.backends.step import Step, StepResult
from forerun.errors import logger
from forerun.graph.graph import LAYER_STATES, LOGITS
from forerun.graph.images import with_images
from forerun.graph.lora import Adapter, with_low_rank_products
from forerun.graph.op import CachingKernel, Kernel, Op, Tensor, UnsupportedOpError
from forerun.graph.ops.rows import Input, Select


class _Call(NamedTuple):
    op: Op
    kernel: Kernel
    space: Space
    spent: list[Op]  # the values that nothing reads after it


class EagerBackend(Backend):
    """Runs a step by calling one kernel for each op, in the graph's order."""

    def __init__(
        self, config: BackendConfig, arrays: Arrays, choices: Mapping[str, Sequence[Kernels]]
    ) -> None:
        """Binds each op to the first of its name's `choices` that has a kernel for it. One graph
        serves all steps, so it has whatever any of them may need.
        """
        graph, self._config = config.graph, config
        if config.image_rules:
            graph = with_images(graph, config.image_rules)
        self._graph = paired(with_low_rank_products(graph) if config.takes_adapters else graph)
        self._arrays, self._adapters = arrays, dict[bytes, Adapter | None]()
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
            logger.info("on %s: %s", label, ", ".join(names))

    def _place(self, op: Op, choices: Mapping[str, Sequence[Kernels]]) -> tuple[Kernel, Space]:
        arrays = self._arrays
        if isinstance(op, Input):
            given = self._config.input
            return lambda rows: given(rows.step, op.name, op.width)[: len(rows.tokens)], HOST
        if isinstance(op, Select):
            return lambda rows, x: x[arrays.put(rows.selected)], arrays
        for kernels in choices[op.custom_op]:
            if kernel := kernels.bind(op):
                self.places[kernels.label][op.custom_op] = None
                return kernel, kernels.space
        raise ValueError(f"{choices[op.custom_op][-1].label} has no kernel for {op.custom_op}")

    def cache_parts(self, group: int | None, index: int) -> list[Tensor]:
        kernels: list[object] = [call.kernel for call in self._calls]
        caching = (kernel for kernel in kernels if isinstance(kernel, CachingKernel))
        return [part for kernel in caching for part in kernel.cache_parts(group, index)]

    def run(self, step: Step) -> StepResult:
        if step.image_rules not in (None, self._config.image_rules):
            raise UnsupportedOpError("this backend was built without these images")
        if step.adapters:
            if not self._config.takes_adapters:
                raise UnsupportedOpError("this backend was built without adapters")
            self._adapters = {key: new or self._adapters[key] for key, new in step.adapters.items()}
        rows, graph = Rows(step._replace(adapters=self._adapters)), self._graph
        layers = [graph.layer_inputs[layer] for layer in step.layers]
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
                    if source not in layers:
                        copies.pop(source, None)
        xp, ids = self._arrays.xp, [-1] * len(rows.selected)
        if LOGITS in graph.outputs:
            logits = value(graph.outputs[LOGITS], self._arrays)
            ids = xp.where(xp.isfinite(xp.amax(logits, axis=1)), logits.argmax(axis=1), -1).tolist()
        wanted = {n: value(graph.outputs[n], HOST) for n in step.outputs if n != LAYER_STATES}
        if layers:
            wanted[LAYER_STATES] = np.concatenate([value(op, HOST) for op in layers], axis=1)
        return StepResult(ids, {name: np.ascontiguousarray(each) for name, each in wanted.items()})
