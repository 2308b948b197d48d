"""Writes a line for each request, with its counts and times and none of its text."""

import select
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.engine import Request
from forerun.errors import logger

REQUESTS = "forerun.requests"  # the key under which a route leaves the engine's, in its scope
FIGURES = "forerun.figures"  # The router leaves there what another process has made of those.


class RequestLog:
    """A RequestLog is ASGI middleware. It leaves out the GETs, with which monitors poll."""

    def __init__(self, app: ASGIApp, routes: Sequence[str]) -> None:
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"].startswith("/page/"):
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), "unanswered"

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "an unknown route"
            own = scope.get(FIGURES) or figures_of(scope.get(REQUESTS, ()))
            figures = [*own, f"{time.perf_counter() - began:.2f} s"]
            if _log_has_room():
                logger.info("%s %s: %s", route, status, ", ".join(figures))


def figures_of(requests: Sequence[Request]) -> list[str]:
    if not requests:
        return []
    prompt = sum(len(each.prompt.tokens) for each in requests)
    cached = sum(each.num_cached_tokens or 0 for each in requests)
    made = sum(each.metrics.num_generation_tokens for each in requests)
    figures = [f"prompt {prompt} tokens ({cached} cached)", f"output {made} tokens"]
    if times := [each.metrics for each in requests if each.metrics.num_generation_tokens]:
        first = min(times, key=lambda each: each.first_token_ts)
        figures.append(f"first token {1e3 * first.first_token_latency:.0f} ms")
        if seconds := max(each.last_token_ts for each in times) - first.first_token_ts:
            figures.append(f"{(made - 1) / seconds:.1f} tokens/s")
    reasons = Counter(c.finish_reason or "abort" for each in requests for c in each.completions)
    return [*figures, "+".join(reasons)]


def _log_has_room() -> bool:
    """Says whether a line can be written now. A pipe that nobody reads must not stop the server."""
    with suppress(OSError, ValueError, TypeError):
        return bool(select.select([], [sys.stderr], [], 0)[1])
    return True
