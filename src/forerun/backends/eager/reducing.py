"""Provides the eager backend's kernel for the all-reduce between ranks."""

from typing import NamedTuple

from forerun.backends.backend import Ranks
from forerun.backends.eager.kernels import Space
from forerun.graph.op import Kernel, Op
from forerun.graph.ops.rows import AllReduce


class Reducing(NamedTuple):
    space: Space
    ranks: Ranks
    label: str = "the ranks"

    def bind(self, op: Op) -> Kernel | None:
        return (lambda _, x: self.ranks.all_reduce(x)) if isinstance(op, AllReduce) else None
