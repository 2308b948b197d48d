"""Defines the workers that run a job's rows: this process and any data-parallel ranks."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from forerun.batch import embeddings
from forerun.batch.entries import Entry, JobSettings, Record, record_of, request_of
from forerun.engine import Engine, EngineLock, Request
from forerun.parallel.world import World, patiently

Finished = list[tuple[Entry, Record]]


class Worker:
    """Runs rows in this process. Another thread prepares them, so that no step waits for that."""

    def __init__(self, engine: Engine, settings: JobSettings) -> None:
        self._engine, self._settings, self._lock = engine, settings, EngineLock()
        self._thread = ThreadPoolExecutor(1, "forerun-prepare")
        self._preparing: deque[tuple[Entry, Future[Request]]] = deque()
        self._running: dict[Request, Entry] = {}

    @property
    def load(self) -> int:
        return len(self._running) + len(self._preparing)

    def give(self, entry: Entry) -> None:
        read = embeddings.request_of if self._engine.model.pooling else request_of
        future = self._thread.submit(read, self._engine, entry, self._settings)
        self._preparing.append((entry, future))

    def advance(self) -> Finished:
        """Starts the rows that are prepared, runs a step, and returns the rows that have ended."""
        finished: Finished = []
        while self._preparing and (self._preparing[0][1].done() or not self._running):
            entry, future = self._preparing.popleft()
            try:
                self._running[future.result()] = entry
                self._engine.add_requests([future.result()])
            except ValueError as error:
                place = entry.row.place
                cause = str(error).removeprefix(f"{place} is ")
                finished.append((entry, {"error": f"{place.rpartition(', ')[2]}: {cause}"}))
        for request, result in self._lock.run(self._engine.step) if self._running else ():
            record = embeddings.record_of(request) if request.pooler else record_of(result)
            finished.append((self._running.pop(request), record))
        return finished

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


class _Mail:
    """Exchanges messages with another rank. Sends never wait, since that rank may be in a long
    step, or be sending too.
    """

    def __init__(self, world: World, rank: int) -> None:
        self._comm, self._rank = world.comm, rank
        self._sending: list[Any] = []

    def send(self, message: object) -> None:
        self._sending.append(self._comm.isend(message, self._rank))

    def is_sent(self) -> bool:
        self._sending = [each for each in self._sending if not each.Test()]
        return not self._sending

    def has_news(self) -> bool:
        self.is_sent()
        # The first probe may only make progress.
        return bool(self._comm.iprobe(self._rank) or self._comm.iprobe(self._rank))

    def receive(self) -> Any:
        return self._comm.recv(source=self._rank)


class RemoteWorker(_Mail):
    """Stands for another rank's worker on the first rank."""

    load = 0

    def give(self, entry: Entry) -> None:
        self.send(entry)
        self.load += 1

    def advance(self) -> Finished:
        finished: Finished = []
        while self.has_news():
            finished += self.receive()
        self.load -= len(finished)
        return finished

    def dismiss(self) -> None:
        self.send(None)
        while True:
            patiently(self.has_news)
            if self.receive() is None:
                return patiently(self.is_sent)


def work_for_first_rank(world: World, worker: Worker) -> None:
    """Runs the rows that the first rank sends, and returns when it is dismissed."""
    mail = _Mail(world, 0)
    while True:
        if not worker.load:
            patiently(mail.has_news)
        while mail.has_news():
            entry = mail.receive()
            if entry is None:
                mail.send(None)
                return patiently(mail.is_sent)
            worker.give(entry)
        if finished := worker.advance():
            mail.send(finished)
