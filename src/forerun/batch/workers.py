"""Who runs a job's rows: this process, and under data parallelism the other ranks."""

from typing import Any

from forerun.batch.entries import Entry, Record, Settings, record_of, request_of
from forerun.engine.request import Request
from forerun.llm import LLM
from forerun.parallel.world import World, patiently

Finished = list[tuple[Entry, Record]]


class Worker:
    """This process."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._llm, self._settings, self._engine = llm, settings, llm._parts.engine
        self._running: dict[Request, Entry] = {}
        self._refused: Finished = []

    @property
    def load(self) -> int:
        return len(self._running) + len(self._refused)

    def give(self, entry: Entry) -> None:
        try:
            request = request_of(self._llm, entry, self._settings)
        except ValueError as error:
            place = entry.row.place.rpartition(", ")[2]
            self._refused.append(
                (entry, {"error": f"{place}: {str(error).removeprefix(entry.row.place + ' is ')}"})
            )
        else:
            self._running[request] = entry
            self._engine.submit([request])

    def advance(self) -> Finished:
        if self._running:
            self._engine.step()
        finished, self._refused = self._refused, []
        for request in [each for each in self._running if each.finished]:
            finished.append((self._running.pop(request), record_of(request.take())))
        return finished


class _Mail:
    """Sends never wait, since the other rank may be in a long step, or be sending too."""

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
    """Another rank, as the first sees it."""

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
