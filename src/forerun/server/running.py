"""Listens, serves, and on SIGTERM finishes what it has begun."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from forerun.engine import Engine
from forerun.server.app import Options, create_app

logger = logging.getLogger("forerun")
# Between steps the engine needs the interpreter, which a busy event loop would keep for 5 ms.
SWITCH_SECONDS = 0.0005
DRAIN_SECONDS = 300  # A client that reads nothing would hold its response for ever.
HEADER_SECONDS = 30


class _Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Closes a connection whose headers do not come in time. Uvicorn would wait for ever."""

    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(error)

    def _await_headers(self) -> None:
        self._deadline = self.loop.call_later(HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def bound_socket(host: str, port: int) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)  # by which asyncio sets NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def serve(engine: Engine, listener: socket.socket, options: Options) -> None:
    host, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(host).is_loopback
    if options.api_keys or not is_loopback:  # Then a host's name proves nothing, or need not.
        options = options._replace(hosts=["*"])
    config = uvicorn.Config(
        create_app(engine, options),
        http=_Protocol,
        log_level=options.log_level,
        access_log=options.logs_access,
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    check_ranks = getattr(engine.runner.backend, "check", lambda: None)

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            try:
                check_ranks()
            except OSError:
                return True
            return await super().on_tick(counter)

    server = Server(config)
    # Uvicorn raises the signal again once it has drained, and that is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    sys.setswitchinterval(SWITCH_SECONDS)
    listener.listen(config.backlog)
    if not options.api_keys and not is_loopback:
        logger.warning("anyone who can reach %s can use this server; see --api-key", host)
    logger.info(
        "serving %s at http://%s:%d/v1",
        options.names[0],
        f"[{host}]" if ":" in host else host,
        port,
    )
    server.run([listener])
    check_ranks()
