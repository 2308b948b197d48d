"""A model over the ranks of the job that this process is part of. The first rank leads."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller
from typing import NoReturn, TypeVar

import numpy as np

from forerun.backends.step import Backend, Step, StepResult
from forerun.backends.target import Target
from forerun.config.engine import EngineConfig
from forerun.parallel.identity import describe
from forerun.parallel.world import World, patiently
from forerun.runner.loading import Started, cache_size, setup_of
from forerun.runner.model import Model
from forerun.runner.sizing import CacheSize

Result = TypeVar("Result")
_is_taken = False


class LeadingBackend:
    """Sends each step to all ranks, and joins their slices of the logits."""

    runs_ahead = False

    def __init__(self, world: World, own: Backend, first_token: int) -> None:
        self._world, self._own, self._first_token = world, own, first_token
        self.device_bytes = sum(world.gathered(own.device_bytes))
        if not world.rank:
            self.close = weakref.finalize(self, _send, world, None)

    def prepare(self, rows: int) -> None:
        self.on_ranks(methodcaller("prepare", rows))

    def on_ranks(self, action: Callable[[Backend], Result]) -> list[Result]:
        """Calls `action` with each rank's own backend, and returns what it gave on each."""
        try:
            _send(self._world, action)
            return self._world.gathered(action(self._own))
        except BaseException:
            self._world.abort()

    def run(self, step: Step) -> StepResult:
        try:
            _send(self._world, step)
            states, parts = self._run_part(step)
        except BaseException:
            self._world.abort()
        picks = []
        for row in zip(*(peaks for peaks, _ in parts), strict=True):
            _, token = max(row, key=lambda peak: peak[0])  # the first, and so the lowest, of a tie
            picks.append(token if all(each >= 0 for _, each in row) else -1)
        logits = np.concatenate([each for _, each in parts], axis=1) if step.wants_logits else None
        return StepResult(picks, logits, states)

    def follow(self) -> NoReturn:
        """Until the first rank is done. Then this process ends."""
        comm = self._world.comm
        try:
            while True:
                patiently(lambda: comm.iprobe(0))
                order = comm.recv(source=0)
                if order is None:
                    break
                if isinstance(order, Step):
                    self._run_part(order)
                else:
                    self._world.gathered(order(self._own))
        except BaseException:
            self._world.abort()
        raise SystemExit(0)

    def _run_part(self, step: Step) -> tuple[list[np.ndarray], list[tuple]]:  # type: ignore[type-arg]
        picks, logits, states, _ = self._own.run(step._replace(wants_logits=True))
        assert logits is not None
        peaks = [
            (row.item(pick), self._first_token + pick if pick >= 0 else -1)
            for row, pick in zip(logits, picks, strict=True)
        ]
        return list(states), self._world.comm.gather((peaks, logits if step.wants_logits else None))


def _send(world: World, order: Step | Callable[[Backend], object] | None) -> None:
    """Sends the other ranks a step, an action for their backends, or None for the end."""
    for rank in range(1, world.size):
        world.comm.send(order, rank)


class Member:
    """This process, as one of the ranks."""

    def __init__(self, config: EngineConfig) -> None:
        global _is_taken
        if _is_taken:
            raise ValueError("the ranks of an MPI job serve one LLM, and an earlier one took them")
        _is_taken = True
        self.world = world = World()
        if world.size != config.tensor_parallel_size:
            raise ValueError(
                f"tensor_parallel_size is {config.tensor_parallel_size}, "
                f"but the launcher started {world.size} ranks"
            )
        folder = config.dump_plan and config.dump_plan / f"rank-{world.rank}"
        threads = world.take_cores(config.num_threads)
        self._config = replace(config, num_threads=threads, dump_plan=folder)

    def start(self, load: Callable[[], tuple[Model, int]]) -> Started:
        """`load` gives the whole model, and the memory that others on this rank have spoken for.
        It returns on the first rank only.
        """
        world = self.world

        def plan() -> tuple[Model, Model, Target, EngineConfig, CacheSize]:
            target = Target.of(self._config, world.local_rank)
            config = replace(self._config, block_size=target.page_size(self._config.block_size))
            whole, other_bytes = load()
            own = whole.sharded(world.rank, world.size)
            memory = target.available_memory(config.gpu_memory_utilization) - other_bytes
            memory //= world.local_size if target.is_on_host else 1
            return whole, own, target, config, cache_size(own, config, target, memory)

        whole, own, target, config, size = world.together(plan)
        settings = {"backend": target.backend, "block_size": config.block_size}
        settings |= {"max_num_batched_tokens": config.max_num_batched_tokens}
        settings |= {"way to run ops": target.is_op_by_op and (target.device is None,)}
        world.require_same(world.together(lambda: describe(whole, config)) | settings)
        size = min(world.gathered(size))

        def build() -> Backend:
            packed = own.packed_weights(config.num_threads or 1)
            return target.build(replace(setup_of(own, config, size, packed), ranks=world))

        head = own.graph.weights[-1].part
        assert head
        backend = LeadingBackend(world, world.together(build), head.first_row)
        weight_bytes = max(world.gathered(own.layout.size))
        if world.rank:
            backend.follow()
        return Started(backend, size, config, target, weight_bytes)
