"""Defines what every protocol's answer does: be written whole, or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from typing import Any

from starlette.responses import Response, StreamingResponse

from forerun.engine import Update
from forerun.server.errors import ApiError
from forerun.server.jobs import QUIET_SECONDS, Job

Json = dict[str, Any]


def compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def named_events(events: Iterable[Json]) -> str:
    return "".join([f"event: {each['type']}\ndata: {compact(each)}\n\n" for each in events])


class Answer(ABC):
    """An Answer writes a job's outputs in one protocol."""

    stream_type = "text/event-stream"

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def is_streamed(self) -> bool:
        return self.job.is_streamed

    async def response(self) -> Response:
        if self.is_streamed:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(self.events(), headers=headers, media_type=self.stream_type)
        return Response(await self.whole(), media_type="application/json")

    @abstractmethod
    async def whole(self) -> str:
        """Returns the response as JSON."""

    @abstractmethod
    async def streamed(self, batch: list[Update]) -> str:
        """Returns the events that tell of these updates."""

    @abstractmethod
    def closing(self, error: ApiError | None) -> str:
        """Returns the last events."""

    def opening(self) -> str:
        return ""

    def ping(self, silence: float) -> str:
        """Returns what keeps a stream alive that has had no news for `silence` seconds. A comment
        will do for a proxy, but some clients time the wait for an event that they parse.
        """
        return ": ping\n\n"

    async def events(self) -> AsyncIterator[str]:
        told = spoke = time.monotonic()
        try:
            if text := self.opening():
                yield text
            async for batch in self.job.updates():
                text = await self.streamed(batch) if batch else ""
                if text:
                    yield text
                    told = spoke = time.monotonic()
                elif time.monotonic() - spoke >= QUIET_SECONDS:
                    yield self.ping(time.monotonic() - told)
                    spoke = time.monotonic()
        except ApiError as error:
            yield self.closing(error)
        else:
            yield self.closing(None)
