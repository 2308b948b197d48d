"""Serves the chat page: its document, its files, and the route that renders its Markdown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from fastapi import FastAPI, Response
from pydantic import BaseModel

from forerun.server.errors import ApiError, Json
from forerun.server.page import markdown

STATIC = Path(__file__).with_name("static")
MOST_WAITING = 16  # texts to render
# Python's own table would ask Windows' registry, which may call a script plain text.
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
HEADERS = {
    "Cache-Control": "no-cache",  # After an upgrade, old scripts must not meet new ones.
    "Content-Security-Policy": "; ".join(POLICY),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A link's host name could carry a chat's text away.
}


class MarkdownRequest(BaseModel):
    text: str


def document() -> Response:
    """Returns the page. Its address also answers in JSON, so caches are told what decides."""
    headers = HEADERS | {"Vary": "Accept"}
    return Response(_files()["index.html"], headers=headers, media_type="text/html")


def add_routes(app: FastAPI) -> None:
    # Rendering has one thread of its own, so it never takes those that prepare prompts.
    worker, places = ThreadPoolExecutor(1, "forerun-markdown"), asyncio.Semaphore(MOST_WAITING)

    async def render(body: MarkdownRequest) -> Response:
        if places.locked():
            raise ApiError("too many texts are waiting to be rendered; try again", 429)
        async with places:
            rendered = await asyncio.wrap_future(worker.submit(markdown.render, body.text))
        return Json(rendered._asdict())

    app.add_api_route("/page/markdown", render, methods=["POST"], include_in_schema=False)
    app.add_api_route("/page/{name}", _file, methods=["GET", "HEAD"], include_in_schema=False)


async def _file(name: str) -> Response:
    media_type = MEDIA_TYPES.get(Path(name).suffix)
    if name not in _files() or not media_type:
        raise ApiError("the page has no such file", 404)
    return Response(_files()[name], headers=HEADERS, media_type=media_type)


@cache
def _files() -> dict[str, bytes]:
    """Reads the files once. A request only looks a name up here, so it cannot name a path."""
    return {path.name: path.read_bytes() for path in STATIC.iterdir() if path.is_file()}
