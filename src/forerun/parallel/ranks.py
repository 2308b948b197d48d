"""Runs a model over the ranks of the job that this process is part of. The first rank leads."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller
from typing import Any, NoReturn, TypeVar

import numpy as np

from forerun.backends.backend import Backend
from forerun.backends.platform import Platform
from forerun.backends.step import NamedRows, Step, StepResult
from forerun.cache.sizing import CacheSize
from forerun.config.arguments import EngineArgs
from forerun.graph.graph import LOGITS
from forerun.parallel.identity import describe
from forerun.parallel.team import Team
from forerun.parallel.world import World, patiently
from forerun.runner.placement import Placement
from forerun.runner.runner import Runner, build_backend

Result = TypeVar("Result")
_is_taken = False


class LeadingBackend(Backend):
    """Sends each step to all ranks, and joins their slices of the logits."""

    is_sharded = True

    def __init__(self, world: World, own: Backend, first_token: int) -> None:
        self._world, self._own, self._first_token = world, own, first_token
        self.device_bytes = sum(world.gathered(own.device_bytes))
        if not world.rank:
            self._dismiss = weakref.finalize(self, _send, world, None)

    def close(self) -> None:
        self._dismiss()
        self._own.close()

    def prepare(self, rows: int) -> None:
        self.on_ranks(methodcaller("prepare", rows))

    def on_ranks(self, action: Callable[[Backend], Result]) -> list[Result]:
        try:
            _send(self._world, action)
            return self._world.gathered(action(self._own))
        except BaseException:
            self._world.abort()

    def run(self, step: Step) -> StepResult:
        try:
            _send(self._world, step)
            outputs, parts = self._run_part(step)
        except BaseException:
            self._world.abort()
        argmax_ids = []
        for row in zip(*(peaks for peaks, _ in parts), strict=True):
            _, token = max(row, key=lambda peak: peak[0])  # the first, and so the lowest, of a tie
            argmax_ids.append(token if all(each >= 0 for _, each in row) else -1)
        wanted = {name: outputs[name] for name in step.outputs}
        if LOGITS in wanted:
            wanted[LOGITS] = np.concatenate([logits for _, logits in parts], axis=1)
        return StepResult(argmax_ids, wanted)

    def follow(self) -> NoReturn:
        """Runs the first rank's orders until it is done, and then ends this process."""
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

    def _run_part(self, step: Step) -> tuple[NamedRows, list[Any]]:
        """Returns this rank's outputs and, on the first rank, each one's peaks and logits."""
        own = self._own
        result = own.run(step if own.picks else step._replace(outputs={LOGITS, *step.outputs}))
        tokens, logits = result.argmax_ids, result.top_logits
        if not own.picks:
            logits = [row.item(token) for row, token in zip(result.logits, tokens, strict=True)]
        peaks = [
            (logit, self._first_token + token if token >= 0 else -1)
            for logit, token in zip(logits, tokens, strict=True)
        ]
        rows = result.logits if LOGITS in step.outputs else None
        return result.outputs, self._world.comm.gather((peaks, rows))


def _send(world: World, order: Step | Callable[[Backend], object] | None) -> None:
    """Sends the other ranks a step, an action for their backends, or None for the end."""
    for rank in range(1, world.size):
        world.comm.send(order, rank)


class LaunchedTeam(Team):
    """A LaunchedTeam is the ranks that a launcher has started, of which this process is one."""

    def __init__(self, config: EngineArgs) -> None:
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
        self.config = replace(config, num_threads=threads, dump_plan=folder)
        self.rank, self.local_rank = world.rank, world.local_rank

    def together(self, action: Callable[[], Result]) -> Result:
        return self.world.together(action)

    def memory(self, platform: Platform) -> int:
        return super().memory(platform) // (self.world.local_size if platform.is_on_host else 1)

    def start(self, placement: Placement) -> Runner:
        world = self.world
        world.require_same(world.together(lambda: describe(placement)))
        sizes, rules = zip(*world.gathered((placement.size, placement.image_rules)), strict=True)
        placement = replace(placement, size=CacheSize.least(sizes), image_rules=rules[0])
        shard = placement.model.sharded(world.rank, world.size)
        own, _ = world.together(lambda: build_backend(placement, shard, world))
        assert shard.graph.head and shard.graph.head.shard
        backend = LeadingBackend(world, own, shard.graph.head.shard.first_row)
        if world.rank:
            backend.follow()
        return Runner(placement, backend)
