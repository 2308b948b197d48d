"""Listens, serves, and on SIGTERM finishes what it has begun."""

import ipaddress
import logging
import signal
import socket
import sys

import uvicorn

from forerun.llm import LLM
from forerun.server.app import Options, create_app

logger = logging.getLogger("forerun")
# Between steps the engine needs the interpreter, which a busy event loop would keep for 5 ms.
SWITCH_SECONDS = 0.0005
DRAIN_SECONDS = 300  # A client that reads nothing would hold its response for ever.


def bound_socket(host: str, port: int) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, socket.IPPROTO_TCP)  # by which asyncio sets NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def serve(llm: LLM, listener: socket.socket, options: Options) -> None:
    config = uvicorn.Config(
        create_app(llm, options),
        log_level=options.log_level,
        access_log=options.logs_access,
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    check_ranks = getattr(llm._parts.engine.runner.backend, "check", lambda: None)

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
    host, port = listener.getsockname()[:2]
    if not options.api_keys and not ipaddress.ip_address(host).is_loopback:
        logger.warning("anyone who can reach %s can use this server; see --api-key", host)
    logger.info(
        "serving %s at http://%s:%d/v1",
        options.names[0],
        f"[{host}]" if ":" in host else host,
        port,
    )
    server.run([listener])
    check_ranks()
