"""Runs a model over the ranks of the job that this process is part of. The first rank leads."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller
from typing import Any, NoReturn, TypeVar

import numpy as np

from forerun.backends.platform import Platform
from forerun.backends.step import Backend, NamedRows, Step, StepResult
from forerun.config.engine import EngineConfig
from forerun.graph.graph import LOGITS
from forerun.parallel.identity import describe
from forerun.parallel.world import World, patiently
from forerun.runner.loading import backend_config, cache_size, paged_bytes
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.runner.self_test import tested_platform
from forerun.runner.sizing import CacheSize

Result = TypeVar("Result")
_is_taken = False


class LeadingBackend:
    """Sends each step to all ranks, and joins their slices of the logits."""

    runs_multi_step = False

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
        result = self._own.run(step._replace(outputs={LOGITS, *step.outputs}))
        peaks = [
            (row.item(token), self._first_token + token if token >= 0 else -1)
            for row, token in zip(result.logits, result.argmax_ids, strict=True)
        ]
        logits = result.logits if LOGITS in step.outputs else None
        return result.outputs, self._world.comm.gather((peaks, logits))


def _send(world: World, order: Step | Callable[[Backend], object] | None) -> None:
    """Sends the other ranks a step, an action for their backends, or None for the end."""
    for rank in range(1, world.size):
        world.comm.send(order, rank)


class Member:
    """A Member is this process as one of the ranks."""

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
        self._given = config
        self._own: dict[str, Any] = {"num_threads": threads, "dump_plan": folder}

    def start(self, load: Callable[[], tuple[Model, int]]) -> Runner:
        """Loads this rank's shard, and returns the runner. It returns on the first rank only.

        `load` gives the whole model, and the memory that others on this rank have spoken for.
        """
        world = self.world

        def plan() -> tuple[Model, Model, Platform, EngineConfig, int]:
            platform = Platform.of(self._given, world.local_rank)
            page_size = platform.page_size(self._given.block_size)
            whole, other_bytes = load()  # It enables LoRA for a model that comes with an adapter.
            config = replace(self._given, block_size=page_size, **self._own)
            platform = tested_platform(platform, whole, config)
            own = whole.sharded(world.rank, world.size)
            memory = platform.available_memory(config.gpu_memory_utilization) - other_bytes
            memory //= world.local_size if platform.is_on_host else 1
            return whole, own, platform, config, memory

        whole, own, platform, config, memory = world.together(plan)
        size = world.together(lambda: cache_size(own, config, platform, memory))
        settings = {"backend": platform.backend, "block_size": config.block_size}
        settings |= {"max_num_batched_tokens": config.max_num_batched_tokens}
        settings |= {"way to run ops": platform.is_op_by_op and (platform.device is None,)}
        world.require_same(world.together(lambda: describe(whole, config)) | settings)
        pages, lengths, states = zip(*world.gathered(size), strict=True)
        size = CacheSize(tuple(map(min, zip(*pages, strict=True))), min(lengths), min(states))

        def build() -> Backend:
            is_paged = paged_bytes(own, platform, memory) > 0
            packed = own.packed_weights(config.num_threads or 1, is_paged)
            parts = backend_config(own, config, size, packed, is_paged)
            return platform.build(replace(parts, ranks=world))

        head = own.graph.head and own.graph.head.shard
        assert head
        backend = LeadingBackend(world, world.together(build), head.first_row)
        weight_bytes = max(world.gathered(own.layout.size))
        if world.rank:
            backend.follow()
        return Runner(whole, backend, size, config, platform, weight_bytes)
