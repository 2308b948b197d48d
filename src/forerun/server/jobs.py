"""Tracks the work that the server has taken on, and bounds how much of it there is."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from forerun.engine import AsyncClient, Request, Update
from forerun.errors import EngineError, LogitsError
from forerun.server.errors import ApiError

Result = TypeVar("Result")
QUIET_SECONDS = 10  # A stream that has been silent for this long gets a ping.
SMALL_BODY_BYTES = 64 << 10
# Tokenizing takes over a hundred times a text's size in memory.
MOST_BYTES_IN_PREPARATION = 3 << 20
PREPARING_THREADS = 8  # in each lane
# A small body can stand for seconds of work if it has one of these.
SLOW_CONTENTS = {
    "images": re.compile(rb';base64,|"base64"|"images":\s?\[\s*"'),
    "grammars": re.compile(
        rb'"(?:grammar|structured_outputs|(?:json_)?schema|tools|format|guided_\w+)"'
    ),
}


class QueueSlots:
    """Counts the sequences that are being prepared, waiting, running or not yet read."""

    def __init__(self, most: int) -> None:
        self._most, self._taken = most, 0

    def take(self, count: int) -> None:
        if count > self._most:
            raise ApiError(f"n times the prompts is over --max-queue ({self._most})", param="n")
        if self._taken + count > self._most:
            raise ApiError(f"the queue of {self._most} sequences is full; try again", 429)
        self._taken += count

    def give_back(self, count: int) -> None:
        self._taken -= count


class PreparationBudget:
    """Bounds the bytes of the bodies that are being prepared. The smallest that waits goes next."""

    def __init__(self) -> None:
        self._used, self._waiting, self._changed = 0, list[int](), asyncio.Condition()

    @asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[None]:
        if size <= SMALL_BODY_BYTES:
            yield
            return

        def may_begin() -> bool:
            fits = not self._used or self._used + size <= MOST_BYTES_IN_PREPARATION
            return fits and size == min(self._waiting)

        async with self._changed:
            self._waiting.append(size)
            try:
                await self._changed.wait_for(may_begin)
            finally:
                self._waiting.remove(size)
                self._changed.notify_all()
            self._used += size
        try:
            yield
        finally:
            async with self._changed:
                self._used -= size
                self._changed.notify_all()


class Preparer:
    """Prepares requests on threads. Those with images, those with grammars and all others each
    have a lane of their own, so that a crowd of one kind holds up no other.
    """

    def __init__(self) -> None:
        self._lanes = {
            name: (PreparationBudget(), ThreadPoolExecutor(PREPARING_THREADS, f"forerun-{name}"))
            for name in (*SLOW_CONTENTS, "text")
        }

    async def run(self, work: Callable[[], Result], body: bytes) -> Result:
        kinds = (name for name, pattern in SLOW_CONTENTS.items() if pattern.search(body))
        budget, threads = self._lanes[next(kinds, "text")]
        async with budget.taken(len(body)):
            return await asyncio.get_running_loop().run_in_executor(threads, work)


class Job:
    """Runs the engine's requests for one HTTP request, and holds their slots until it closes."""

    def __init__(
        self, client: AsyncClient, requests: list[Request], slots: QueueSlots, count: int = 0
    ) -> None:
        """Takes a slot for each sample, unless there is another `count`."""
        self.requests, self.is_streamed = requests, requests[0].is_streamed
        self._client, self._slots = client, slots
        self._num_slots = count or sum(request.params.n for request in requests)
        slots.take(self._num_slots)
        self._stream = client.submit(requests)

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Yields the updates, and an empty list whenever there has been none for a while."""
        try:
            while (batch := await self._next_batch()) is not None:
                for _, result in batch:
                    for output in result.outputs:
                        if error := output._error:
                            raise ApiError(
                                str(error), 500 if isinstance(error, LogitsError) else 400
                            )
                yield batch
        except EngineError as error:
            raise ApiError(str(error), 500) from None
        finally:
            self.close()

    async def _next_batch(self) -> list[Update] | None:
        try:
            async with asyncio.timeout(QUIET_SECONDS):
                return await anext(self._stream, None)
        except TimeoutError:
            return []

    def close(self) -> None:
        self._client.abort(self.requests)
        self._slots.give_back(self._num_slots)
        self._num_slots = 0
