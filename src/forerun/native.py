"""Gives access to the C++ core, which is imported only when something needs it."""

from __future__ import annotations

import os
import weakref
from types import ModuleType
from typing import TYPE_CHECKING

from forerun.machine import usable_cores

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    from numpy.typing import NDArray

    from forerun._core import Isa, Pool

_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


def core() -> ModuleType:
    try:
        import forerun._core as module
    except ImportError as error:
        raise ImportError(
            f"Forerun's native core is not built ({error}). Run `pip install .` in the checkout."
        ) from error
    return module


def isa_name() -> str:
    """Returns the fastest instruction set of this CPU, unless FORERUN_ISA names another."""
    supported: list[str] = core().supported_isas()
    if not supported:
        raise ImportError("Forerun was built for another CPU. Run `pip install .` in the checkout.")
    forced = os.environ.get("FORERUN_ISA", "").strip().lower()
    if forced and forced not in supported:
        raise ValueError(
            f"FORERUN_ISA={forced} is not available; this build has these for this CPU: "
            f"{', '.join(supported)}"
        )
    return forced or supported[0]


def kernels() -> Isa:
    isa: Isa = core().Isa(isa_name())
    return isa


def spread_over_nodes(mapping: NDArray[np.uint8], nodes: Sequence[int]) -> None:
    if len(nodes) > 1:
        core().interleave(mapping, sum(1 << node for node in nodes if node < 64))


def thread_pool(size: int) -> Pool:
    """Returns the pool of this size. Models share it, so that threads never compete for cores."""
    pool = _pools.get(size)
    if pool is None:
        try:
            pool = _pools[size] = core().Pool(size, size > usable_cores())
        except RuntimeError as error:
            raise OSError(f"could not start {size} threads ({error}); lower num_threads") from None
    return pool
