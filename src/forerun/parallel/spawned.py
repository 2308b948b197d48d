"""Runs a model on ranks that Forerun starts itself, on this machine.

The caller's process is none of them. It starts mpiexec, and passes steps to the first rank over a
private socket. So MPI, which ends every rank when one fails, can never end the caller.
"""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from operator import methodcaller
from pathlib import Path
from typing import Any

from forerun import machine
from forerun.backends.backend import Backend
from forerun.backends.choice import able_platform, chosen_platform
from forerun.backends.platform import Platform
from forerun.backends.step import Step, StepResult
from forerun.config.arguments import EngineArgs
from forerun.errors import ModelError, missing_extra
from forerun.parallel.ranks import LaunchedTeam
from forerun.parallel.team import Team
from forerun.parallel.world import import_mpi, require_ranks
from forerun.runner.model import Model
from forerun.runner.placement import Placement
from forerun.runner.runner import Runner

PARTING_SECONDS = 3
DECISIONS = ("size", "weight_bytes", "disk_bytes", "image_rules")  # that the ranks are given
# By these a launcher finds a scheduler's hosts, and would start ranks there.
SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "LSB_", "LSF_", "PE_HOSTFILE", "HYDRA_HOST_FILE")
# Open MPI 4 and 5 would bind each of two ranks to one core, and refuse more ranks than cores.
OPEN_MPI_SETTINGS = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def _mpiexec() -> str:
    """Returns the path of mpiexec. That of pip's MPI comes first, since mpi4py prefers it."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    program = shutil.which("mpiexec", path=folders)
    if not program or not find_spec("mpi4py"):
        raise missing_extra("MPI", "mpi")
    return program


def _stop(process: subprocess.Popen[bytes], connection: Connection | None, owner: int) -> None:
    if os.getpid() != owner:  # A forked child leaves its parent's ranks alone.
        return
    if connection:
        connection.close()
    for insist in (process.terminate, process.kill):
        with suppress(subprocess.TimeoutExpired):
            process.wait(PARTING_SECONDS if connection or insist == process.kill else 0)
            return
        insist()
    process.wait()


class SpawnedBackend(Backend):
    """Starts the ranks with mpiexec, and passes each call on to the first of them."""

    is_sharded = True

    def __init__(self, count: int) -> None:
        kept = {k: v for k, v in os.environ.items() if not k.startswith(SCHEDULER_PREFIXES)}
        environment = OPEN_MPI_SETTINGS | kept
        if count > machine.usable_cores():  # MPICH's waits would spin on cores that others need.
            environment.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            address = str(Path(folder) / "ranks")
            listener.bind(address)
            listener.listen()
            self.process = subprocess.Popen(
                [_mpiexec(), "-n", str(count), sys.executable, "-P", "-m", __name__, address],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C is the caller's.
            )
            try:
                while not select.select([listener], [], [], 0.1)[0]:
                    if self.process.poll() is not None:
                        raise self._death()
            except BaseException:
                _stop(self.process, None, os.getpid())
                raise
            self._connection = Connection(listener.accept()[0].detach())
        self._owner = os.getpid()
        self._stop = weakref.finalize(self, _stop, self.process, self._connection, self._owner)

    def close(self) -> None:
        self._stop()

    def prepare(self, rows: int) -> None:
        self.ask(methodcaller("prepare", rows))

    def on_ranks(self, action: Callable[[Backend], Any]) -> Any:
        return self.ask(methodcaller("on_ranks", action))

    def run(self, step: Step) -> StepResult:
        result: StepResult = self.ask(methodcaller("run", step))
        return result

    def ask(self, order: object) -> Any:
        if os.getpid() != self._owner:
            raise RuntimeError("a forked process cannot use its parent's ranks")
        try:
            self._connection.send(order)
            return self._connection.recv()
        except BaseException as error:  # Whatever it is, the two ends are out of step.
            self.close()
            if isinstance(error, EOFError | OSError):
                raise self._death() from None
            raise

    def check(self) -> None:
        if self.process.poll() is not None:
            raise self._death()

    def _death(self) -> OSError:
        return OSError(
            f"a rank has died, and the others with it (mpiexec ended with status "
            f"{self.process.poll()}). Load the model again."
        )


def _version(model: Model) -> object:
    """Returns what must be equal for two processes to have opened one version of a model."""
    config = json.dumps(model.checkpoint.config.values, default=repr)
    return config, [file.identity for file in model.checkpoint.files]


class SpawnedTeam(Team):
    """A SpawnedTeam is ranks on this machine that the caller's process starts, once it has placed
    the model for them.
    """

    def __init__(self, config: EngineArgs) -> None:
        require_ranks()
        super().__init__(config)
        self._threads = config.num_threads  # for each rank, if the user has set them

    def memory(self, platform: Platform) -> int:
        count = self.config.tensor_parallel_size
        if platform.is_on_host:
            return super().memory(platform) // count
        return min(map(super().memory, (chosen_platform(self.config, n) for n in range(count))))

    def start(self, placement: Placement) -> Runner:
        model, config, platform = placement.model, placement.config, placement.platform
        # The ranks read only the model's local files.
        shared = replace(
            config,
            model=model.checkpoint.path.absolute(),
            num_threads=self._threads,
            hf_token=None,
            speculative_config=None,
            backend=config.backend if platform.is_op_by_op else platform.name,
        )
        decided = {name: getattr(placement, name) for name in DECISIONS}
        backend = SpawnedBackend(config.tensor_parallel_size)
        answer = backend.ask((shared, _version(model), decided))
        if isinstance(answer, Exception):
            backend.close()
            raise answer
        threads, backend.device_bytes = answer
        config = replace(config, num_threads=threads * config.tensor_parallel_size)
        return Runner(replace(placement, config=config), backend)


def _exit_when_closed(connection: Connection, is_loaded: threading.Event) -> None:
    """Exits if the caller dies during a long load, when nothing else here is listening."""
    while not is_loaded.wait(0.2):
        if connection.poll() and not is_loaded.is_set():
            os._exit(1)


def _serve(address: str) -> None:
    comm, connection, is_loaded = import_mpi().COMM_WORLD, None, threading.Event()
    if not comm.rank:
        client = socket.socket(socket.AF_UNIX)
        client.connect(address)
        connection = Connection(client.detach())
    config, version, decided = comm.bcast(connection and connection.recv())
    if connection:
        watch = partial(_exit_when_closed, connection, is_loaded)
        threading.Thread(target=watch, daemon=True).start()

    def placed() -> Placement:
        model = Model.of(config)
        if _version(model) != version:
            raise ModelError(f"{model.name} was changed while the ranks started. Load it again.")
        chosen = chosen_platform(config, team.local_rank)
        model = model.laid_out_for(chosen, config.tensor_parallel_size)
        platform = able_platform(chosen, model.graph, model.layout, config)
        return Placement(model, team.config, platform, **decided)

    try:
        team = LaunchedTeam(config)
        runner = team.start(team.together(placed))
    except ModelError as error:
        assert connection
        return connection.send(error)
    finally:
        is_loaded.set()
    assert connection
    with suppress(EOFError, ConnectionError):
        backend = runner.backend
        connection.send((runner.num_threads, backend.device_bytes))
        while True:
            connection.send(connection.recv()(backend))


if __name__ == "__main__":
    _serve(sys.argv[1])
