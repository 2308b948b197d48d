"""Runs in a worker process: loads one model when the router says so, and answers its requests."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import IntEnum
from typing import Any

from prometheus_client.core import Metric
from starlette.types import Message, Scope
from tqdm import tqdm

from forerun.capabilities import Capability
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.hub import stay_offline
from forerun.checkpoints.locate import pull
from forerun.config.arguments import EngineArgs
from forerun.engine import Deployment, Footprint, describe, footprint_of, place, place_and_load
from forerun.errors import logger
from forerun.server.app import MODEL_ROUTES, bare_app
from forerun.server.ollama.showing import shown
from forerun.server.options import Options
from forerun.server.request_log import REQUESTS, figures_of
from forerun.server.router.channel import Channel, ChannelClosedError, Exchange
from forerun.server.running import SWITCH_SECONDS
from forerun.server.served import Served

AMPLE_CONTEXT = 32768  # An agent needs about this much.
WINDOW_BYTES = 64 << 10  # After so much of an answer, it waits until the client has taken that.
APP = bare_app(MODEL_ROUTES)


class Fit(IntEnum):
    """Says how well a model fits the memory that is left."""

    NO = 0
    TIGHT = 1  # It would be split or paged, or have a short context.
    WELL = 2


class Methods:
    """Holds a worker's model. The router calls these methods by name, and each runs on a thread."""

    _deployment: Deployment
    served: Served | None = None

    def describe(self, args: EngineArgs, may_download: bool) -> Capability:
        if not may_download:
            stay_offline()
        self._args, self._deployment = args, describe(args)
        model = self._deployment.model
        longest = (model.pooling and model.pooling.max_length) or model.context_length
        longest = min(longest, model.context_length)
        if args.max_model_len and (self._deployment.config.max_model_len or 0) > longest:
            # Among many models, that flag is only a limit.
            return self.describe(replace(args, max_model_len=None), may_download)
        return model.capability

    def fit(self, most_ram: int, is_alone: bool) -> tuple[Fit, Footprint | None]:
        """Tries a placement. An embedder rather takes the CPU than another model's GPU."""
        deployment = self._deployment = replace(self._deployment, most_ram=most_ram)
        model, config, may_move = deployment.model, deployment.config, False
        if model.pooling and not deployment.platform.is_on_host and not is_alone:
            may_move = config.backend is None and config.device == "auto"
        try:
            with _quiet():
                placement = place(deployment, deployment.free_memory())
        except ValueError:
            if is_alone:
                raise
            if not may_move:
                return Fit.NO, None
            self._deployment = describe(replace(self._args, device="cpu"))
            return self.fit(most_ram, is_alone)
        is_short = placement.size.max_model_len < min(model.context_length, AMPLE_CONTEXT)
        is_chosen = config.max_model_len or config.kv_cache_memory_bytes
        is_short = is_short and not (is_chosen or config.num_gpu_blocks_override)
        is_split = placement.split.on_cpu and not model.pooling
        fit = Fit.TIGHT if is_short or is_split or placement.disk_bytes else Fit.WELL
        return fit, footprint_of(deployment, placement)

    def load(self, options: Options) -> tuple[int, str]:
        """Returns the context and the weights' format."""
        engine = place_and_load(self._deployment)
        options = options if engine.model.pooling else options._replace(truncation=None)
        APP.state.served = self.served = Served(engine, options)
        return engine.max_model_len, engine.model.format_name

    def show(self) -> dict[str, Any]:
        own = self._deployment
        assert own.tokenizer
        context = own.config.max_model_len or own.model.context_length
        context = self.served.engine.max_model_len if self.served else context
        return shown(own.model, own.tokenizer, not isinstance(own.vision, str), context)

    def metrics(self) -> list[Metric]:
        return list(self.served.metrics.registry.collect()) if self.served else []

    def pull(self, name: str, access: HubAccess) -> None:
        pull(name, access)


@contextmanager
def _quiet() -> Iterator[None]:
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False


async def _call(methods: Methods, exchange: Exchange, name: str, arguments: list[Any]) -> None:
    try:
        exchange.send((await asyncio.to_thread(getattr(methods, name), *arguments), None))
    except Exception as error:
        if not isinstance(error, ValueError | OSError | ImportError | MemoryError):
            logger.exception("%s failed", name)
        exchange.send((None, str(error) or type(error).__name__))


async def _answer(methods: Methods, exchange: Exchange, scope: Scope, body: bytes) -> None:
    """Runs a request through the application. The router says when its client reads or leaves."""
    has_left, has_read = asyncio.Event(), asyncio.Event()
    unread, num_sent = [{"type": "http.request", "body": body}], 0

    async def listen() -> None:
        with suppress(ChannelClosedError):
            while await exchange.receive() == "read":
                has_read.set()
        has_left.set()
        has_read.set()

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await has_left.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal num_sent
        num_sent += len(message.get("body", b""))
        waits = num_sent > WINDOW_BYTES and not has_left.is_set()
        exchange.send({**message, "waits": waits})
        if waits:
            await has_read.wait()
            has_read.clear()
            num_sent = 0

    listener = asyncio.create_task(listen())
    try:
        await APP(scope, receive, send)
    except Exception:
        logger.exception("a request failed")
    finally:
        listener.cancel()
        has_left.set()
    assert methods.served
    figures, failure = figures_of(scope.get(REQUESTS, ())), methods.served.client.failure
    exchange.send({"type": "end", "figures": figures, "failure": failure})


async def _serve(end: socket.socket, methods: Methods) -> None:
    channel, tasks = await Channel.over(end), set[asyncio.Task[None]]()

    async def handle(exchange: Exchange) -> None:
        try:
            name, *arguments = await exchange.receive()
            if name == "http":
                await _answer(methods, exchange, *arguments)
            else:
                await _call(methods, exchange, name, arguments)
        finally:
            channel.forget(exchange)

    def start(exchange: Exchange) -> None:
        tasks.add(task := asyncio.create_task(handle(exchange)))
        task.add_done_callback(tasks.discard)

    await channel.run(start)
    if methods.served:
        methods.served.client.close()
    os._exit(0)  # A load or a download may be under way, and nobody waits for it any more.


def main(end: socket.socket, level: int, formatter: logging.Formatter | None) -> None:
    """Serves until the router closes its end, or dies."""
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):  # The router lets requests end first.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler])
    logger.setLevel(level)
    sys.setswitchinterval(SWITCH_SECONDS)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which would outlive the process.
    gc.freeze()  # A vocabulary's many objects would have the collector walk all modules' too.
    asyncio.run(_serve(end, Methods()))
