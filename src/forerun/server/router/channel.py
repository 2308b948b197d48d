"""Carries many exchanges of messages at once between the router and one worker."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CLOSED = object()


class ChannelClosedError(Exception):
    """The process at the other end has gone."""


class Exchange:
    """An Exchange is the messages of one request or call, in both directions."""

    def __init__(self, channel: "Channel", number: int) -> None:
        self._channel, self.number = channel, number
        self.inbox: asyncio.Queue[Any] = asyncio.Queue()

    def send(self, message: object, opens: bool = False) -> None:
        self._channel.write((self.number, opens, message))

    async def receive(self) -> Any:
        if (message := await self.inbox.get()) is _CLOSED:
            self.inbox.put_nowait(_CLOSED)
            raise ChannelClosedError
        return message


class Channel:
    """A Channel is one end of a pair of sockets. Only the router's end opens exchanges."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._exchanges: dict[int, Exchange] = {}
        self._numbers, self._is_finished, self._is_closed = itertools.count(), False, False

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end))

    def write(self, message: object) -> None:
        if not (self._is_finished or self._writer.is_closing()):
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(8) + data)

    @contextmanager
    def exchange(self, first: object) -> Iterator[Exchange]:
        exchange = self._added(next(self._numbers))
        exchange.send(first, opens=True)
        try:
            yield exchange
        finally:
            self.forget(exchange)

    def forget(self, exchange: Exchange) -> None:
        del self._exchanges[exchange.number]

    async def run(self, on_opening: Callable[[Exchange], None] = lambda _: None) -> None:
        """Hands each message to its exchange, until the other end has finished."""
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(8))
                number, opens, message = pickle.loads(await self._reader.readexactly(size))
                if opens:
                    on_opening(self._added(number))
                if exchange := self._exchanges.get(number):
                    exchange.inbox.put_nowait(message)
                del message  # It may be a large body.
        self._is_closed = True
        for exchange in self._exchanges.values():
            exchange.inbox.put_nowait(_CLOSED)

    def finish(self) -> None:
        """Tells the other end that no message follows. Its own still come."""
        self._is_finished = True
        with suppress(OSError):
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()

    def _added(self, number: int) -> Exchange:
        exchange = self._exchanges[number] = Exchange(self, number)
        if self._is_closed:
            exchange.inbox.put_nowait(_CLOSED)
        return exchange
