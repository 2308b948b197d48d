"""Hosts one model, which stays loaded in the server's own process."""

import asyncio
import math
from collections.abc import Iterable
from typing import Any

from prometheus_client.core import Metric

from forerun.checkpoints.stores.catalog import Listed
from forerun.checkpoints.stores.outline import outline_of
from forerun.server.host import Card, Host, Loaded
from forerun.server.ollama.showing import shown
from forerun.server.served import Served


class OneModel(Host):
    def __init__(self, served: Served) -> None:
        self.served, self.title = served, served.names[0]
        model = served.engine.model
        self._listed = Listed.at(self.title, "", model.checkpoint.path)
        self._outline = outline_of(model.checkpoint.path)._replace(capability=model.capability)

    async def cards(self) -> list[Card]:
        return [await self.card(name) for name in (*self.served.names, *self.served.adapters)]

    async def card(self, name: str | None) -> Card:
        name, engine = self.served.known_name(name), self.served.engine
        on_gpu = int(engine.metrics()["device_memory_bytes"])
        size = max(engine.model.layout.size, on_gpu + engine.placement.cpu_weight_bytes)
        loaded = Loaded(engine.max_model_len, engine.model.format_name, size, on_gpu, math.inf)
        parent = self.title if name in self.served.adapters else None
        return Card(self._listed._replace(name=name), self._outline, loaded, parent)

    async def shown(self, card: Card) -> dict[str, Any]:
        engine = self.served.engine
        facts = engine.model, engine.tokenizer, bool(engine.inputs.images.encoder)
        return await asyncio.to_thread(shown, *facts, engine.max_model_len)

    async def metrics(self) -> Iterable[Metric]:
        return list(self.served.metrics.registry.collect())

    async def close(self) -> None:
        self.served.client.close()

    def failure(self) -> str | None:
        return self.served.client.failure

    def check(self) -> None:
        self.served.engine.check()
