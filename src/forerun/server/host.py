"""Defines what the routes that list models ask of a server, be it of one model or of many."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastapi import Request
from prometheus_client.core import Metric

from forerun.checkpoints.stores.catalog import Listed
from forerun.checkpoints.stores.outline import Outline
from forerun.server.errors import ApiError

NO_PULLING = "no request may download or remove a model, unless the server has --allow-pull"


class Loaded(NamedTuple):
    """Holds what is known of a model only while it is loaded."""

    context: int
    weights: str  # their format
    size: int
    gpu_size: int
    seconds_left: float


class Card(NamedTuple):
    """A Card describes a model that a request may name."""

    listed: Listed
    outline: Outline
    loaded: Loaded | None
    parent: str | None = None  # of an adapter


class Host(ABC):
    """A Host has a server's models."""

    title: str  # It completes "serving ...".

    @staticmethod
    def of(http: Request) -> "Host":
        host: Host = http.app.state.host
        return host

    @abstractmethod
    async def cards(self) -> list[Card]: ...

    @abstractmethod
    async def card(self, name: str | None) -> Card:
        """Returns the model that a request names, or raises an ApiError."""

    @abstractmethod
    async def shown(self, card: Card) -> dict[str, Any]:
        """Returns the answer of Ollama's /api/show, for which no weight is loaded."""

    @abstractmethod
    async def metrics(self) -> Iterable[Metric]: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def start(self) -> None:  # noqa: B027
        """Does what needs the event loop, before the first request."""

    def failure(self) -> str | None:
        """Returns why requests fail for now, if they do."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raises an OSError if the server can answer no more."""

    def pull(self, name: str) -> asyncio.Future[None]:
        raise ApiError(NO_PULLING, 403)

    async def delete(self, name: str) -> None:
        raise ApiError(NO_PULLING, 403)
