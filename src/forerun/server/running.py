"""Listens, serves, and on SIGTERM finishes what it has begun."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from forerun.errors import logger
from forerun.server.host import Host
from forerun.server.options import Options

# Between steps the engine needs the interpreter, which a busy event loop would keep for 5 ms.
SWITCH_SECONDS = 0.0005
DRAIN_SECONDS = 300  # After SIGTERM, the requests under way have this long to end.
HEADER_SECONDS = 30
OLLAMA_PORT = 11434
UNREAD_SECONDS = 30  # An unread answer holds its memory, and its places in the queue.
OPEN_FILES = 10240  # macOS grants this many to any process that asks.


class _Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Closes a connection whose headers do not come in time, or whose client has stopped reading.
    Uvicorn would wait for ever.
    """

    _deadline: asyncio.TimerHandle
    _reading_check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()
        self._cancel_reading_check()
        super().connection_lost(error)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading()

    def resume_writing(self) -> None:
        self._cancel_reading_check()
        super().resume_writing()

    def _await_reading(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._reading_check = self.loop.call_later(UNREAD_SECONDS, self._abort_if_unread, unsent)

    def _abort_if_unread(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._await_reading()
        else:
            logger.warning("a client read nothing for %g s, and was cut off", UNREAD_SECONDS)
            self.transport.abort()

    def _cancel_reading_check(self) -> None:
        if self._reading_check:
            self._reading_check.cancel()

    def _await_headers(self) -> None:
        self._deadline = self.loop.call_later(HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class _OutOfFiles(logging.Filter):
    """Puts one line a minute in place of asyncio's traceback for each connection that must wait."""

    _quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.getMessage().startswith("socket.accept() out of system resource"):
            return True
        if record.created >= self._quiet_until:
            self._quiet_until = record.created + 60
            logger.warning("new connections wait, since too many files are open; see `ulimit -n`")
        return False


def _raise_file_limit() -> None:
    """Allows an open file for each of many connections. The usual soft limit is 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def bound_socket(host: str, port: int) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)  # by which asyncio sets NODELAY
        if sys.platform != "win32":  # There it would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        advice = ". Stop Ollama first" if port == OLLAMA_PORT else ""
        raise OSError(f"cannot listen on {host}, port {port}: {error}{advice}") from None
    return listener


def serve(
    make_app: Callable[[Options], FastAPI], listener: socket.socket, options: Options
) -> None:
    host, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(host).is_loopback
    if options.api_keys or not is_loopback:  # Then a host's name proves nothing, or need not.
        options = options._replace(hosts=[*options.hosts, "*"])
    app = make_app(options)
    models: Host = app.state.host
    config = uvicorn.Config(
        app,
        http=_Protocol,
        log_level=options.log_level,
        access_log=options.logs_access,
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            try:
                models.check()
            except OSError:
                return True
            return await super().on_tick(counter)

    server = Server(config)
    # Uvicorn raises the signal again once it has drained, and that is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    sys.setswitchinterval(SWITCH_SECONDS)
    _raise_file_limit()
    logging.getLogger("asyncio").addFilter(_OutOfFiles())
    listener.listen(config.backlog)
    if not options.api_keys and not is_loopback:
        logger.warning("anyone who can reach %s can use this server; see --api-key", host)
    address = f"[{host}]" if ":" in host else host
    logger.info("serving %s at http://%s:%d/v1", models.title, address, port)
    logger.info("the chat page is at http://%s:%d", address, port)
    server.run([listener])
    models.check()
