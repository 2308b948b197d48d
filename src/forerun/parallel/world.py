"""Defines the ranks of an MPI job, and what they do together."""

import ctypes
import os
import signal
import time
from collections.abc import Callable
from functools import cached_property, reduce
from operator import add
from typing import Any, NoReturn, TypeVar

import numpy as np

from forerun import machine
from forerun.errors import ModelError, import_extra
from forerun.parallel.launcher import launched
from forerun.system import system

Result = TypeVar("Result")
# MPI's own waits spin. Ours do for about as long as a step's bookkeeping takes, and then sleep.
SPIN_SECONDS, LONGEST_SLEEP = 0.002, 0.01


def require_ranks() -> None:
    if not system.HAS_RANKS:
        raise ValueError("several ranks need Linux or macOS; on Windows, use WSL2")


def import_mpi() -> Any:
    require_ranks()
    try:
        return import_extra("mpi4py.MPI", "mpi")
    except RuntimeError as error:  # It found no MPI library.
        raise ImportError(f"mpi4py does not start: {error}".replace("\n", "; ")) from None


def patiently(is_done: Callable[[], object]) -> None:
    """Waits until `is_done()`, spinning at first and then sleeping."""
    began = time.perf_counter()
    while not is_done():
        waited = time.perf_counter() - began
        if waited < SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 32, LONGEST_SLEEP))


class World:
    """A World is the ranks of the MPI job, as one of them sees it."""

    def __init__(self) -> None:
        self._mpi = mpi = import_mpi()
        self.comm = mpi.COMM_WORLD
        self.rank, self.size = self.comm.rank, self.comm.size
        if self.size != launched()[0]:
            raise OSError(
                f"the launcher started {launched()[0]} ranks, but MPI sees {self.size}. Use the "
                "mpiexec of the library that mpi4py loads, or srun with --mpi=pmi2 or pmix."
            )
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            raise OSError("MPI must allow calls from any thread (MPI_THREAD_SERIALIZED)")
        self._local = self.comm.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = self._local.rank, self._local.size
        if self.rank:  # The first rank decides what Ctrl-C ends.
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def take_cores(self, threads: int | None) -> int:
        """Keeps to this rank's share of its machine. Returns its number of threads."""
        masks = self._local.allgather(machine.affinity())
        sharers = masks.count(masks[self.local_rank])
        if sharers < len(masks):  # The launcher has bound them.
            return threads or max(1, machine.usable_cores() // sharers)
        share = max(1, machine.usable_cores() // self.local_size)
        own = machine.divide_cores(self.local_size)[self.local_rank]
        if own and (threads or 0) <= share:
            os.sched_setaffinity(0, own)
            share = min(share, machine.usable_cores())
        return threads or share

    def gathered(self, value: Result) -> list[Result]:
        """Returns every rank's value. It sleeps while it waits, as some may be long in coming."""
        patiently(self.comm.Ibarrier().Test)
        values: list[Result] = self.comm.allgather(value)
        return values

    def together(self, action: Callable[[], Result]) -> Result:
        """Runs `action` on each rank. If it fails on any, the first raises and the others exit."""
        result, failure = None, None
        try:
            result = action()
        except (ValueError, OSError, ImportError, MemoryError) as error:
            failure = f"rank {self.rank} on {self._mpi.Get_processor_name()}: {error}"
        except BaseException:
            self.abort()
        if failures := list(filter(None, self.gathered(failure))):
            raise SystemExit(0) if self.rank else ModelError(failures[0])
        return result  # type: ignore[return-value]

    def require_same(self, description: dict[str, object]) -> None:
        first = self.gathered(description)[0]

        def compare() -> None:
            if differing := [key for key, value in first.items() if description[key] != value]:
                raise ValueError(f"it differs from rank 0 in its {differing[0]}")

        self.together(compare)

    def abort(self) -> NoReturn:
        """Ends all ranks, since an error on one would leave the others waiting."""
        import traceback

        traceback.print_exc()
        self.comm.Abort(1)
        raise SystemExit(1)

    @cached_property
    def native_gather(self) -> tuple[int, int, int, int]:
        """Returns for the core MPI_Allgather's address, MPI_BYTE, the communicator and its size."""
        extension = self._mpi.__spec__.origin
        function = ctypes.cast(ctypes.CDLL(extension).MPI_Allgather, ctypes.c_void_p).value
        assert function
        return function, self._mpi.BYTE.handle, self.comm.handle, self.size

    def all_reduce(self, tensor: Any) -> Any:
        """Sums over the ranks in rank order, since a library's order changes with the size."""
        if not isinstance(tensor, np.ndarray):
            from forerun.parallel import distributed

            return distributed.all_reduce(self, tensor)
        parts = np.empty((self.size, *tensor.shape), tensor.dtype)
        self.comm.Allgather(np.ascontiguousarray(tensor), parts)
        return reduce(add, parts)
