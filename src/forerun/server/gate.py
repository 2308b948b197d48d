"""Checks a request's host, origin, key, size and nesting before any of it is parsed."""

import asyncio
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.server.errors import ApiError
from forerun.server.jobs import SMALL_BODY_BYTES

MOST_BODY_BYTES = 4 << 20
MOST_IMAGE_BYTES = 32 << 20  # of a body's base64 images, which come on top if the model reads any
IMAGE_DATA = re.compile(rb'(;base64,|"data": ?"|[\[,]\s?")[\w+/=\\-]{1024,}+')
MOST_HELD_BYTES = 256 << 20  # of all the bodies whose requests are under way
MOST_NESTING = 64
BODY_SECONDS = 30
UNTYPED_PATHS = ("/api/", "/infill")  # Their clients, such as a plain `curl -d`, name no JSON.
FOREIGN_PAGE = (
    "other sites' pages may not call this server; see --allowed-origins, "
    "or --allowed-hosts if this is the server's own name"
)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


def nesting(body: bytes) -> int:
    """Returns how deeply a JSON body is nested, or 0 if it has too few brackets to matter."""
    if body.count(b"[") + body.count(b"{") <= MOST_NESTING:
        return 0
    structure = np.frombuffer(_STRING.sub(b"", body), np.uint8)
    return int(_DEPTH_CHANGES[structure].cumsum(dtype=np.int32).max(initial=0))


def _digest(key: bytes) -> bytes:
    """Returns a hash, so that a comparison's time does not tell even the key's length."""
    return hashlib.sha256(key).digest()


def _is_local(name: str) -> bool:
    """Says whether a host is an address, or a name that no stranger's DNS can answer for."""
    try:
        return bool(ipaddress.ip_address(name.strip("[]")))
    except ValueError:
        return name in ("", "localhost") or name.endswith((".localhost", ".internal"))


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host.lower()).removesuffix(".")


class Gate:
    """A Gate is ASGI middleware that passes on only the requests that meet the checks."""

    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        origins: Sequence[str],
        hosts: Sequence[str] = ("*",),
        image_paths: Collection[str] = (),
    ) -> None:
        self._image_paths = image_paths
        self._app, self._origins, self._hosts = app, origins, set(map(_host_name, hosts))
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._held_bytes += len(message.get("body", b""))
            is_large = size > SMALL_BODY_BYTES and message["type"] == "http.request"
            if is_large and self._held_bytes > MOST_HELD_BYTES:
                raise ApiError("too many large requests are under way; try again", 429)
            return message

        try:
            await self._serve(scope, counted, send)
        finally:
            self._held_bytes -= size

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            most = MOST_BODY_BYTES + (MOST_IMAGE_BYTES if scope["path"] in self._image_paths else 0)
            self._check(scope, most)
            async with asyncio.timeout(BODY_SECONDS):
                unread = [await _whole_body(receive, most)]
        except TimeoutError:
            late = ApiError(f"the body took more than {BODY_SECONDS} seconds to come", 408)
            return await late.response(scope["path"])(scope, receive, send)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        if scope["path"].startswith(UNTYPED_PATHS):
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        if unread[0]["type"] == "http.request":
            await self._app(scope, replay, send)

    def _check(self, scope: Scope, most: int) -> None:
        # A page whose name was made to lead here sends no Origin with a GET, but it sends its name.
        headers = Headers(scope=scope)
        name = _host_name(headers.get("host", ""))
        if not _is_local(name) and not {"*", name} & self._hosts:
            raise ApiError(f"this server is not {name!r:.80}; see --allowed-hosts", 403)
        # CORS alone only hides the answer, and not from a page whose name leads to this address.
        if "origin" in headers and not self._allows(headers["origin"], headers.get("host", "")):
            raise ApiError(FOREIGN_PAGE, 403)
        # An image or a frame sends no Origin, and a GET can load a model.
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign and "origin" not in headers and not _is_open(scope):
            raise ApiError(FOREIGN_PAGE, 403)
        if self._digests and not _is_open(scope):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            given = [_digest(each.encode("latin-1")) for each in keys]
            matches = [hmac.compare_digest(a, b) for a in given for b in self._digests]
            if not any(matches):
                raise ApiError("the API key is missing or wrong", 401)
        if int(headers.get("content-length", 0)) > most:
            raise _too_large(most)

    def _allows(self, origin: str, host: str) -> bool:
        """Says whether a page may call. The server's own may, under a name that is surely its own,
        or where a key must be shown anyway.
        """
        name = _host_name(host)
        is_sure = _is_local(name) or name in self._hosts or bool(self._digests)
        is_own = is_sure and origin.lower() in (f"http://{host}".lower(), f"https://{host}".lower())
        return is_own or any(fnmatchcase(origin, each) or origin == each for each in self._origins)


def wants_page(scope: Scope) -> bool:
    return scope["path"] == "/" and "text/html" in Headers(scope=scope).get("accept", "")


def _is_open(scope: Scope) -> bool:
    """Says whether a request needs no key. The chat page must load before it can ask for one."""
    is_page = wants_page(scope) or scope["path"].startswith("/page/")
    return scope["path"] == "/health" or (is_page and scope["method"] in ("GET", "HEAD"))


def _too_large(most: int, part: str = "") -> ApiError:
    return ApiError(f"the body{part} is over {most >> 20} MiB", 413)


async def _whole_body(receive: Receive, most: int) -> Message:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] != "http.request":
            return message
        body += message.get("body", b"")
        if len(body) > most:
            raise _too_large(most)
        if not message.get("more_body"):
            break
    rest = IMAGE_DATA.sub(rb"\1", body) if len(body) > MOST_BODY_BYTES else body
    if len(rest) > MOST_BODY_BYTES:
        raise _too_large(MOST_BODY_BYTES, " without its images")
    if b"\0" in body:  # The parser would take it for UTF-16, whose nesting we do not count.
        raise ApiError("the body must be JSON in UTF-8")
    if nesting(bytes(body)) > MOST_NESTING:
        raise ApiError(f"the body is nested more than {MOST_NESTING} deep")
    return {"type": "http.request", "body": bytes(body)}
