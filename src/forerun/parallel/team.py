"""Defines the processes that load a model together, so that loading is the same for any number."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from forerun import machine
from forerun.backends.platform import Platform
from forerun.config.arguments import EngineArgs
from forerun.runner.placement import Placement
from forerun.runner.runner import Runner

Result = TypeVar("Result")


class Team:
    """A Team is the processes that share a model. This one is the caller's process alone."""

    rank = 0
    local_rank: int | None = None  # among the ranks of this machine

    def __init__(self, config: EngineArgs) -> None:
        self.config = replace(config, num_threads=config.num_threads or machine.usable_cores())

    def together(self, action: Callable[[], Result]) -> Result:
        """Runs `action` in each process. If it fails in any, it does so in all."""
        return action()

    def memory(self, platform: Platform) -> int:
        """Returns the bytes that each rank may take."""
        free = platform.available_memory(self.config.gpu_memory_utilization)
        return free if platform.is_on_host else min(free, self.config.gpu_memory_bytes or free)

    def start(self, placement: Placement) -> Runner:
        """Loads a placed model. It returns in the first process only."""
        return Runner(placement)
