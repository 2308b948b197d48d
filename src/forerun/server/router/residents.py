"""Decides which models are loaded: on demand, within the memory, and not for longer than asked."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from forerun import machine
from forerun.capabilities import Capability
from forerun.checkpoints.stores.catalog import Listed
from forerun.engine import Footprint
from forerun.errors import logger
from forerun.server.errors import ApiError
from forerun.server.host import Loaded
from forerun.server.options import Options
from forerun.server.router.process import Spare, Worker, WorkerError
from forerun.server.router.worker import Fit


@dataclass(eq=False)
class Resident:
    """A Resident is a model from the first request for it until its process has ended."""

    listed: Listed
    keep_alive: float
    loading: "asyncio.Task[None]" = field(init=False)
    worker: Worker = field(init=False)
    capability: Capability | None = None
    footprint: Footprint = Footprint(0, 0, 0, 0)  # noqa: RUF009
    context: int = 0  # It is 0 until the model has loaded.
    weights: str = ""
    users: int = 0  # the requests that it answers, or that wait for it to load
    last_used: float = 0
    timer: asyncio.TimerHandle | None = None
    is_retired: bool = False  # It takes no new request, and ends once it has none.
    ending: "asyncio.Task[None] | None" = None
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)

    def loaded(self) -> Loaded | None:
        idle = 0 if self.users else time.monotonic() - self.last_used
        on_gpu, on_cpu, _, cache = self.footprint
        size = on_gpu + on_cpu - (0 if on_gpu else cache)  # RAM is taken only as a cache fills.
        facts = self.context, self.weights, size, on_gpu, self.keep_alive - idle
        return Loaded(*facts) if self.context else None


class Residents:
    """Lends out loaded models. They are let in one at a time, in the order of their requests."""

    def __init__(
        self,
        describe: Callable[[Listed], tuple[object, ...]],
        options: Options,
        keep_alive: float,
        most: int | None,
    ) -> None:
        """`describe` gives the arguments of the worker's method of that name."""
        self._describe, self._options = describe, options
        self._keep_alive, self._most = keep_alive, most or math.inf
        self.by_name: dict[str, Resident] = {}  # those that take requests
        self._admitted: list[Resident] = []  # those that hold memory
        self._admitting, self._ram, self.spare = asyncio.Lock(), 0, Spare()
        self._changed = asyncio.Event()  # A model has become idle, or has ended.

    def holding(self, name: str) -> Resident | None:
        """Returns a model that is loaded, also if it only finishes its last answers."""
        own = (e for e in self._admitted if e.listed.name == name and e.context and not e.ending)
        return next(own, None)

    @asynccontextmanager
    async def using(self, listed: Listed, keep_alive: float | None) -> AsyncIterator[Resident]:
        """Loads a model if need be, and keeps it for the block. Changed files are loaded anew."""
        resident = self.by_name.get(listed.name)
        if resident and resident.listed != listed:
            self.retire(resident)
        if not resident or resident.is_retired:
            resident = self.by_name[listed.name] = Resident(listed, self._keep_alive)
            resident.loading = asyncio.create_task(self._load(resident))
            resident.loading.add_done_callback(_take_error)
        resident.keep_alive = resident.keep_alive if keep_alive is None else keep_alive
        resident.users += 1
        if resident.timer:
            resident.timer.cancel()
        try:
            await asyncio.shield(resident.loading)
            yield resident
        finally:
            resident.users, resident.last_used = resident.users - 1, time.monotonic()
            if not resident.users:
                self._on_idle(resident)

    def _on_idle(self, resident: Resident) -> None:
        self._note_change()
        if resident.is_retired or not resident.keep_alive:
            self.retire(resident)
        elif resident.keep_alive < math.inf:
            loop = asyncio.get_running_loop()
            resident.timer = loop.call_later(resident.keep_alive, self.retire, resident)

    def retire(self, resident: Resident) -> None:
        """Unloads a model once it has answered the requests that it has."""
        resident.is_retired = True
        if self.by_name.get(resident.listed.name) is resident:
            del self.by_name[resident.listed.name]
        if resident.timer:
            resident.timer.cancel()
        if not resident.users and not resident.ending:
            resident.ending = asyncio.create_task(self._end(resident))
            resident.ending.add_done_callback(lambda _: resident.has_ended.set())

    async def close(self) -> None:
        for resident in {*self.by_name.values(), *self._admitted}:
            resident.users = 0
            resident.loading.cancel()
            self.retire(resident)
            await resident.has_ended.wait()
        await self.spare.close()

    async def _end(self, resident: Resident) -> None:
        await asyncio.wait([resident.loading])
        if hasattr(resident, "worker"):
            await resident.worker.stop()
        if resident in self._admitted:
            self._admitted.remove(resident)
        if resident.context:
            logger.info("unloaded %s", resident.listed.name)
        self._note_change()

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _load(self, resident: Resident) -> None:
        name, began = resident.listed.name, time.monotonic()
        try:
            while resident.users and resident not in self._admitted:
                async with self._admitting:
                    changed = await self._admit(resident) if resident.users else None
                    if resident.footprint.gpu_bytes:  # A card shows only what has been taken.
                        await self._map(resident)
                if changed:
                    await changed.wait()
            if resident in self._admitted:
                await self._map(resident)
                logger.info("loaded %s in %.2f s", name, time.monotonic() - began)
        except WorkerError as error:
            logger.warning("%s does not load: %s", name, error)
            raise ApiError(f"{name} does not load: {error}", 500) from None
        finally:
            if not resident.context:
                self.retire(resident)
            self.spare.refill()

    async def _map(self, resident: Resident) -> None:
        if not resident.context:
            options = self._options._replace(names=[resident.listed.name])
            resident.context, resident.weights = await resident.worker.call("load", options)

    async def _admit(self, resident: Resident) -> asyncio.Event | None:
        """Lets a model in if it fits. Otherwise it has another make way, and returns what to wait
        for. Only one of its own kind makes way for its comfort, so a chat model, an embedder and a
        reranker stay together wherever they can.
        """
        if not resident.capability:
            worker = resident.worker = await self.spare.take()
            worker.on_exit = lambda: self.retire(resident)
            resident.capability = await worker.call("describe", *self._describe(resident.listed))
        if not (others := list(self._admitted)):
            self._ram = machine.available_memory()
        left = max(0, self._ram - sum(each.footprint.cpu_bytes for each in others))
        fit, footprint = await resident.worker.call("fit", left, not others)
        if others != self._admitted:
            return None
        alike = [e for e in others if e.capability == resident.capability or e.is_retired]
        must_evict = fit is Fit.NO or len(others) >= self._most
        if not must_evict and (fit is Fit.WELL or not alike):
            resident.footprint = footprint
            self._admitted.append(resident)
            return None
        if not resident.users:  # Its clients have left.
            return None
        victim = min(
            others if must_evict else alike,
            key=lambda e: (bool(e.users), not e.is_retired, e not in alike, e.last_used),
        )
        self.retire(victim)
        return self._changed


def _take_error(task: "asyncio.Task[None]") -> None:
    """Keeps asyncio from reporting a failure that is logged already, if no client waits for it."""
    if not task.cancelled():
        task.exception()
