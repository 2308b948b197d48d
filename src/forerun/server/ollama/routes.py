"""Defines Ollama's routes."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from forerun import __version__
from forerun.server.answer import compact
from forerun.server.errors import ApiError, Json
from forerun.server.host import Card, Host
from forerun.server.jobs import QUIET_SECONDS
from forerun.server.ollama import showing
from forerun.server.ollama.answer import OllamaAnswer, part, timestamp
from forerun.server.ollama.request import (
    ChatRequest,
    EmbeddingsRequest,
    EmbedRequest,
    GenerateRequest,
    Named,
    OllamaRequest,
)
from forerun.server.routes import pooled
from forerun.server.served import Served

API_VERSION = "0.24.0"  # Apps compare it with Ollama's own versions, to tell what they may send.
LOAD_SECONDS = "forerun.load_seconds"  # In a scope, it is the time that a request has waited.


async def chat(body: ChatRequest, http: Request) -> Response:
    return await _answer(body, http)


async def generate(body: GenerateRequest, http: Request) -> Response:
    return await _answer(body, http)


async def embed(body: EmbedRequest, http: Request) -> Response:
    return await _embedded(body, http)


async def embeddings(body: EmbeddingsRequest, http: Request) -> Response:
    return await _embedded(body, http)


async def version() -> Response:
    return Json({"version": API_VERSION, "forerun": __version__})


async def tags(http: Request) -> Response:
    def entry(card: Card) -> dict[str, object]:
        own = showing.CAPABILITIES.get(card.outline.capability)  # type: ignore[arg-type]
        known = {"capabilities": [own]} if own == "embedding" else {}
        return _entry(card) | {"modified_at": timestamp(card.listed.modified)} | known

    return Json({"models": list(map(entry, await Host.of(http).cards()))})


async def ps(http: Request) -> Response:
    entries = [
        _entry(card)
        | {"size": loaded.size, "size_vram": loaded.gpu_size}
        | {"expires_at": showing.expiry(loaded.seconds_left), "context_length": loaded.context}
        for card in await Host.of(http).cards()
        if (loaded := card.loaded)
    ]
    return Json({"models": entries})


async def show(body: Named, http: Request) -> Response:
    host = Host.of(http)
    card = await host.card(body.model)
    return Json(await host.shown(card) | {"modified_at": timestamp(card.listed.modified)})


async def pull(body: Named, http: Request) -> Response:
    download = Host.of(http).pull(body.model)
    if body.stream is False:
        await asyncio.shield(download)
        return Json({"status": "success"})

    async def lines() -> AsyncIterator[str]:
        while not download.done():
            yield compact({"status": "pulling"}) + "\n"
            await asyncio.wait([download], timeout=QUIET_SECONDS)
        try:
            await download
            yield compact({"status": "success"}) + "\n"
        except ApiError as error:
            yield error.event("/api/")

    return StreamingResponse(lines(), media_type=OllamaAnswer.stream_type)


async def delete(body: Named, http: Request) -> Response:
    await Host.of(http).delete(body.model)
    return Response()


def without_answer(model: str, is_chat: bool, reason: str) -> Response:
    """Answers a request that only loads or unloads its model."""
    return Json(part(model, is_chat) | {"done": True, "done_reason": reason})


async def _answer(body: OllamaRequest, http: Request) -> Response:
    served = Served.of(http)
    name, adapter = served.chosen(body, http)
    if body.is_empty:
        return without_answer(body.model or name, isinstance(body, ChatRequest), "load")
    request = await served.prepare(body, 1, partial(body.request, served.engine, adapter), http)
    job, waited = served.start([request], http), http.scope.get(LOAD_SECONDS, 0)
    return await OllamaAnswer(body, job, body.model or name, served.engine, waited).response()


async def _embedded(body: EmbedRequest | EmbeddingsRequest, http: Request) -> Response:
    name = Served.of(http).chosen(body, http)[0]
    return await pooled(body, http) if body.texts else Json(body.answer([], name))


def _entry(card: Card) -> dict[str, object]:
    listed = card.listed
    facts = {"size": listed.size, "digest": listed.digest, "details": showing.details(card.outline)}
    return {"name": listed.name, "model": listed.name} | facts
