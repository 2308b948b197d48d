"""Hands each request to the worker of the model that it names."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.capabilities import Capability
from forerun.server.app import MODEL_ROUTES, guarded, hosting_app
from forerun.server.errors import ApiError
from forerun.server.jobs import QueueSlots
from forerun.server.ollama.request import duration
from forerun.server.ollama.routes import LOAD_SECONDS, without_answer
from forerun.server.options import Options
from forerun.server.request_log import FIGURES
from forerun.server.router.many_models import ManyModels, Routing
from forerun.server.served import ROUTED

PROMPTS = {"/api/chat": ("messages",), "/api/generate": ("prompt", "suffix", "images")}


class Dispatcher:
    """A Dispatcher is ASGI middleware that takes the requests which need a loaded model."""

    def __init__(self, app: ASGIApp, host: ManyModels, max_queue: int) -> None:
        self._app, self._host, self._waiting = app, host, QueueSlots(max_queue)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) not in MODEL_ROUTES:
            return await self._app(scope, receive, send)
        try:
            await self._dispatch(Request(scope, receive), send)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)

    async def _dispatch(self, http: Request, send: Send) -> None:
        scope, body, began = http.scope, await http.body(), time.monotonic()
        name, keep_alive, is_empty = _routing_fields(http, body)
        residents = self._host.residents
        if not name and scope["path"] == "/infill":  # Editors that speak llama-server name none.
            own = [n for n, e in residents.by_name.items() if e.capability is Capability.GENERATE]
            name = own[0] if len(own) == 1 else None
        listed = (await self._host.card(name)).listed
        if is_empty and keep_alive == 0:
            if resident := residents.by_name.get(listed.name):
                residents.retire(resident)
            answer = without_answer(name or listed.name, scope["path"] == "/api/chat", "unload")
            return await answer(scope, http.receive, send)
        async with AsyncExitStack() as stack:
            self._waiting.take(1)
            try:
                async with _while_client_waits(http.receive):
                    resident = await stack.enter_async_context(residents.using(listed, keep_alive))
            finally:
                self._waiting.give_back(1)
            facts = {ROUTED: True, LOAD_SECONDS: time.monotonic() - began}
            if not await resident.worker.forward(scope, body, http.receive, send, **facts):
                residents.retire(resident)
            scope[FIGURES] = [listed.name, *scope.get(FIGURES, ())]


@asynccontextmanager
async def _while_client_waits(receive: Receive) -> AsyncIterator[None]:
    """Breaks off the block if the client leaves. Its request's body must have been read."""

    async def watch() -> None:
        await receive()
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ApiError("the request was cancelled", 499) from None


def _routing_fields(http: Request, body: bytes) -> tuple[str | None, float | None, bool]:
    """Returns a request's model and keep_alive, and whether it asks for no answer."""
    try:
        fields = (
            json.loads(body) if http.method == "POST" else {"model": http.query_params.get("model")}
        )
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object, sent as application/json")
    name, keep_alive = fields.get("model"), fields.get("keep_alive")
    if not isinstance(name, str | None):
        raise ApiError("model must be a string", param="model")
    try:
        keep_alive = None if keep_alive is None else duration(keep_alive)
    except ValueError as error:
        raise ApiError(str(error), param="keep_alive") from None
    prompts = PROMPTS.get(http.scope["path"], ())
    return name, keep_alive, bool(prompts) and not any(map(fields.get, prompts))


def create_router(routing: Routing, options: Options) -> FastAPI:
    host = ManyModels(routing, options)
    app = hosting_app(host)
    app.add_middleware(Dispatcher, host=host, max_queue=options.max_queue)
    return guarded(app, options)
