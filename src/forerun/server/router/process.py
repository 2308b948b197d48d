"""Starts worker processes, and talks to them for the router."""

import asyncio
import logging
import multiprocessing
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

from starlette.types import Receive, Scope, Send

from forerun.errors import logger
from forerun.server.errors import ApiError
from forerun.server.request_log import FIGURES
from forerun.server.router import worker
from forerun.server.router.channel import Channel, ChannelClosedError

# A fork of a process that has imported these is ready in milliseconds. Only Linux forks safely.
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
PRELOADED = [worker.__name__, "jinja2"]
SCOPE_KEYS = ("type", "method", "path", "query_string", "headers")
EXIT_SECONDS = 60  # A worker may take this long to write its prefixes to disk.


class Worker:
    """A Worker is the router's end of one process."""

    def __init__(self, process: BaseProcess, channel: Channel) -> None:
        self._process, self._channel, self._is_stopping = process, channel, False
        self.on_exit: Callable[[], None] = lambda: None
        self._running = asyncio.create_task(self._run())

    @classmethod
    async def start(cls) -> "Worker":
        context: Any = multiprocessing.get_context(START_METHOD)
        if START_METHOD == "forkserver":
            context.set_forkserver_preload(PRELOADED)
        formatter = next((each.formatter for each in logging.getLogger().handlers), None)
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = theirs, logger.getEffectiveLevel(), formatter
            process = context.Process(target=worker.main, args=arguments, name="forerun-worker")
            await asyncio.to_thread(process.start)
        return cls(process, await Channel.over(ours))

    @property
    def has_ended(self) -> bool:
        return self._running.done()

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls one of the worker's `Methods`. Any failure is a WorkerError."""
        try:
            with self._channel.exchange((method, *arguments)) as exchange:
                result, failure = await exchange.receive()
        except ChannelClosedError:
            raise WorkerError("its process has ended, perhaps for lack of memory") from None
        if failure is not None:
            raise WorkerError(failure)
        return result

    async def forward(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, **facts: object
    ) -> bool:
        """Has the worker answer a request, and says whether its model is still sound."""
        own = {key: scope[key] for key in SCOPE_KEYS} | facts
        with self._channel.exchange(("http", own, body)) as exchange:

            async def watch() -> None:
                await receive()  # The body has been read, so this is the disconnect.
                exchange.send("left")

            watcher, has_begun, has_ended = asyncio.create_task(watch()), False, False
            try:
                while (message := await exchange.receive())["type"] != "end":
                    waits = message.pop("waits")
                    await send(message)
                    has_begun, has_ended = True, "body" in message and not message.get("more_body")
                    if waits:
                        exchange.send("read")
                scope[FIGURES] = message["figures"]
                return not message["failure"]
            except ChannelClosedError:
                error = ApiError("the model's process has ended; the next request loads it", 500)
                if not has_begun:
                    raise error from None
                if not has_ended:
                    event = error.event(scope["path"]).encode()
                    await send({"type": "http.response.body", "body": event})
                return False
            finally:
                watcher.cancel()
                exchange.send("left")

    async def stop(self) -> None:
        """Returns once the process has ended, and all its memory is free."""
        self._is_stopping = True
        self._channel.finish()
        if (await asyncio.wait([self._running], timeout=EXIT_SECONDS))[1]:
            self._process.kill()
            await asyncio.wait([self._running])

    async def _run(self) -> None:
        """Reads the socket, which the worker closes only by ending."""
        try:
            await self._channel.run()
        finally:
            self._channel.close()
        has_crashed = not self._is_stopping
        self.on_exit()
        await asyncio.to_thread(self._process.join, EXIT_SECONDS)
        if has_crashed:
            logger.warning("a model's process ended with the status %s", self._process.exitcode)
        if self._process.exitcode is not None:
            self._process.close()


class WorkerError(Exception):
    """A worker could not do what it was asked. The message says why."""


class Spare:
    """Keeps one worker started ahead, since a new process may take seconds to import Forerun."""

    def __init__(self) -> None:
        self._next: asyncio.Task[Worker] | None = None

    def refill(self) -> None:
        self._next = self._next or asyncio.create_task(Worker.start())

    async def take(self) -> Worker:
        ahead, self._next = self._next, None
        try:
            spare = await ahead if ahead else None
            return spare if spare and not spare.has_ended else await Worker.start()
        except (OSError, EOFError) as error:
            raise WorkerError(f"no process could be started: {error}") from None

    async def close(self) -> None:
        if self._next and not self._next.cancelled():
            with suppress(WorkerError):
                await (await self.take()).stop()
