"""Hosts the models of a catalog, which may change while the server runs."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from prometheus_client.core import Metric

from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.stores import catalog
from forerun.checkpoints.stores.catalog import Listed
from forerun.checkpoints.stores.downloaded import remove
from forerun.checkpoints.stores.outline import Outline, outline_of
from forerun.config.arguments import EngineArgs
from forerun.server.errors import ApiError, unknown_model
from forerun.server.host import Card, Host
from forerun.server.options import Options
from forerun.server.router.process import WorkerError
from forerun.server.router.residents import Residents

FRESH_SECONDS = 1  # A request finds its model in a list that is at most this old.
MOST_PULLS = 4


class Routing(NamedTuple):
    """Holds the settings of a server of many models."""

    models: Callable[[], list[Listed]]
    args: EngineArgs  # of each model
    keep_alive: float = 300
    max_models: int | None = None
    allows_pull: bool = False
    may_download: bool = False  # what a model needs beside itself, such as an adapter's base


class ManyModels(Host):
    def __init__(self, routing: Routing, options: Options) -> None:
        self._routing, self._access = routing, HubAccess.of(routing.args)
        self.residents = Residents(self._described, options, routing.keep_alive, routing.max_models)
        self._listed, self._listed_at = routing.models(), time.monotonic()
        self._listing, self._inspecting = asyncio.Lock(), asyncio.Lock()
        self._shown: dict[str, tuple[Listed, dict[str, Any]]] = {}
        self._pulls: dict[str, asyncio.Task[None]] = {}
        count = len(self._runnable())
        self.title = f"{count} model{'s' * (count != 1)}"

    async def start(self) -> None:
        self.residents.spare.refill()

    async def close(self) -> None:
        await self.residents.close()

    async def cards(self) -> list[Card]:
        await self._refresh(0)
        return list(map(self._card, await asyncio.to_thread(self._runnable)))

    async def card(self, name: str | None) -> Card:
        await self._refresh(FRESH_SECONDS)
        if not name:
            if len(runnable := self._runnable()) == 1:
                return self._card(runnable[0])
            raise ApiError("model must name one of those that /v1/models lists", param="model")
        if not (listed := catalog.find(name, self._listed)):
            await self._refresh(0)
            listed = catalog.find(name, self._listed)
        if listed:
            return self._card(listed)
        raise unknown_model(name, [each.name for each in self._runnable()])

    async def shown(self, card: Card) -> dict[str, Any]:
        listed = card.listed
        if resident := self.residents.holding(listed.name):
            with suppress(WorkerError):
                return dict(await resident.worker.call("show"))
        async with self._inspecting:
            if self._shown.get(listed.name, (None,))[0] != listed:
                calls = ("describe", *self._described(listed)), ("show",)
                self._shown[listed.name] = listed, await self._errand(*calls)
        return self._shown[listed.name][1]

    async def metrics(self) -> Iterable[Metric]:
        workers = [each.worker for each in self.residents.by_name.values() if each.context]
        found = await asyncio.gather(*(w.call("metrics") for w in workers), return_exceptions=True)
        return [metric for own in found if isinstance(own, list) for metric in own]

    def pull(self, name: str) -> asyncio.Future[None]:
        if not self._routing.allows_pull:
            return super().pull(name)

        async def download() -> None:
            try:
                await self._refresh(0)
                if not catalog.find(name, self._listed):
                    await self._errand(("pull", name, self._access))
            finally:
                del self._pulls[name]

        if name not in self._pulls:
            if len(self._pulls) >= MOST_PULLS:
                raise ApiError(f"{MOST_PULLS} downloads are under way; try again", 429)
            self._pulls[name] = asyncio.create_task(download())
        return self._pulls[name]

    async def delete(self, name: str) -> None:
        if not self._routing.allows_pull:
            return await super().delete(name)
        await self._refresh(0)
        listed = (await self.card(name)).listed
        if listed.store != catalog.HUB:
            raise ApiError(f"{listed.name} belongs to {listed.store}, and is only read", 403)
        if resident := self.residents.by_name.get(listed.name):
            self.residents.retire(resident)
            await resident.has_ended.wait()
        await asyncio.to_thread(remove, self._access.cache(), listed.name)
        await self._refresh(0)

    def _described(self, listed: Listed) -> tuple[EngineArgs, bool]:
        return replace(self._routing.args, model=listed.source), self._routing.may_download

    def _runnable(self) -> list[Listed]:
        return [each for each in self._listed if not _outline(each).fault]

    def _card(self, listed: Listed) -> Card:
        resident, outline = self.residents.holding(listed.name), _outline(listed)
        if resident and resident.capability:
            outline = outline._replace(capability=resident.capability)
        return Card(listed, outline, resident.loaded() if resident else None)

    async def _refresh(self, most_age: float) -> None:
        """Lists the stores again. Requests that come meanwhile share the next listing."""
        oldest = time.monotonic() - most_age
        if self._listed_at <= oldest:
            async with self._listing:
                if self._listed_at <= oldest:
                    began = time.monotonic()
                    self._listed = await asyncio.to_thread(self._routing.models)
                    self._listed_at = began

    async def _errand(self, *calls: tuple[Any, ...]) -> Any:
        """Makes calls in a process of their own, and returns the last one's result."""
        try:
            worker = await self.residents.spare.take()
            try:
                return [await worker.call(*each) for each in calls][-1]
            finally:
                self.residents.spare.refill()
                await worker.stop()
        except WorkerError as error:
            raise ApiError(str(error), 500) from None


@lru_cache(maxsize=1024)
def _outline(listed: Listed) -> Outline:
    return outline_of(listed.path) if listed.path else Outline(fault="is unfinished")
