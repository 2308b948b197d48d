"""Defines the engine's client for asyncio, whose thread steps it and wakes those who wait."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Self

from forerun.engine.engine import Engine
from forerun.engine.lock import EngineLock
from forerun.engine.mailbox import Mailbox
from forerun.engine.request import Request, Update
from forerun.errors import EngineError, logger


class OutputStream:
    """Yields the updates of one caller's requests, as an asynchronous iterator."""

    def __init__(self, requests: Sequence[Request], mutex: threading.Lock) -> None:
        import asyncio  # It is slow to import, and a blocking program needs none of it.

        self.mailbox, self._mutex = Mailbox(requests), mutex
        self.loop, self.has_news = asyncio.get_running_loop(), asyncio.Event()
        self.failure: str | None = None
        self.woken_at = 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Update]:
        while True:
            self.has_news.clear()
            with self._mutex:
                updates, is_over = self.mailbox.take(), not self.mailbox.num_unfinished
            if updates:
                return updates
            if self.failure:
                raise EngineError(self.failure)
            if is_over:
                raise StopAsyncIteration
            await self.has_news.wait()


def _wake(streams: Iterable[OutputStream]) -> None:
    for stream in streams:
        stream.has_news.set()


class AsyncClient:
    """Steps the engine on a thread of its own, so that the event loop never waits for a step."""

    def __init__(
        self,
        engine: Engine,
        on_finish: Callable[[Request], None] = lambda _: None,
        wake_seconds: float = 0,
    ) -> None:
        """Starts the engine's thread, which calls `on_finish` for each request that has ended.

        It wakes about one stream every `wake_seconds`, and the others' tokens gather meanwhile,
        since each reader takes time from the steps. A first or a last token never waits.
        """
        self.engine, self._on_finish, self._wake_seconds = engine, on_finish, wake_seconds
        self._unwoken: set[OutputStream] = set()  # that have news
        self.failure: str | None = None  # of the last step
        self._streams: dict[Request, OutputStream] = {}
        self._mutex, self._has_orders, self._is_closed = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="forerun-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> OutputStream:
        """Starts requests. They run to their ends unless they are aborted, read or not."""
        stream = OutputStream(requests, self._mutex)
        if not self._is_closed and not self._thread.is_alive():
            raise EngineError("the engine's thread does not survive a fork; load it in the child")
        with self._mutex:
            if self._is_closed:
                raise EngineError("the engine has been shut down")
            self._streams.update(dict.fromkeys(requests, stream))
            self.engine.add_requests(requests)
        self._has_orders.set()
        return stream

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends the requests that are unfinished. Their last updates have the reason "abort"."""
        self.engine.abort(requests)
        self._has_orders.set()

    def close(self) -> None:
        """Waits for the step under way, fails the unfinished requests, and closes the engine."""
        self._is_closed = True
        self._has_orders.set()
        if threading.current_thread() is not self._thread:  # The garbage collector may call it.
            self._thread.join()

    def _run(self) -> None:
        lock = EngineLock()
        while not self._is_closed:
            self._has_orders.wait()
            self._has_orders.clear()
            while self.engine.has_work and not self._is_closed:
                try:
                    self._deliver(lock.run(self.engine.step))
                    self.failure = None
                except Exception as error:
                    logger.exception("a step failed")
                    self.failure = f"the engine failed: {str(error) or type(error).__name__}"
                    self._fail_all(self.failure)
        self._fail_all("the engine has been shut down")
        self.engine.close()

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if update.output.finished:
                self._on_finish(update.request)
        with self._mutex:
            for update in updates:
                if stream := self._streams.get(update.request):
                    stream.mailbox.put(update)
                    self._unwoken.add(stream)
                    if update.output.finished:
                        stream.woken_at = 0
                        del self._streams[update.request]
        now, pause = time.perf_counter(), self._wake_seconds * len(self._unwoken)
        due = {each for each in self._unwoken if not each.woken_at or each.woken_at + pause <= now}
        for stream in due:
            stream.woken_at = now
        self._unwoken -= due
        self._notify(due)

    def _fail_all(self, failure: str) -> None:
        with self._mutex:
            failed, self._streams = self._streams, {}
        self.engine.abort(failed)
        self._deliver(self.engine.flush())
        for stream in failed.values():
            stream.failure = failure
        self._notify(set(failed.values()))

    def _notify(self, streams: Iterable[OutputStream]) -> None:
        by_loop = defaultdict(list)
        for stream in streams:
            by_loop[stream.loop].append(stream)
        for loop, own in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
                loop.call_soon_threadsafe(_wake, own)
