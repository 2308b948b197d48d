"""Backends run a model's graph for one step."""

from forerun.backends.cpu import CpuBackend
from forerun.backends.eager import EagerBackend
from forerun.backends.step import Backend

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "eager": EagerBackend}
