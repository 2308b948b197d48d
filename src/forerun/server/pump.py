"""The thread that steps the engine, and hands its outputs to the event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.outputs import RequestOutput
from forerun.server.errors import Refusal
from forerun.server.metrics import Metrics

Update = tuple[int, RequestOutput]  # the prompt's number within its job, and what is new


class Job:
    """The engine's requests for one HTTP request."""

    def __init__(self, requests: list[Request], is_streamed: bool) -> None:
        self.requests, self.is_streamed = requests, is_streamed
        self.size = sum(len(request.completions) for request in requests)
        self.is_done = asyncio.Event()
        self.batches: asyncio.Queue[list[Update] | None] = asyncio.Queue()  # None ends it
        self.taken = dict.fromkeys(range(len(requests)), 0)  # tokens, of the unfinished ones
        self.failure: str | None = None

    async def updates(self) -> AsyncIterator[list[Update]]:
        while batch := await self.batches.get():
            for _, result in batch:
                for output in result.outputs:
                    if output.finish_reason == "error":
                        is_ours = "not finite" in str(output.stop_reason)
                        raise Refusal(str(output.stop_reason), 500 if is_ours else 400)
            yield batch
        if self.failure:
            raise Refusal(self.failure, 500)


class Pump:
    """Only its thread touches the engine, since a call would wait for the step under way."""

    def __init__(self, engine: Engine, metrics: Metrics, max_queue: int) -> None:
        self._engine, self._metrics, self._max_queue = engine, metrics, max_queue
        self._orders: SimpleQueue[tuple[Job, bool] | None] = SimpleQueue()  # to start, or to end
        self._num_sequences = 0
        self.failure: str | None = None  # of the last step

    @contextmanager
    def running(self) -> Iterator[None]:
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, name="forerun-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._orders.put(None)
            thread.join()

    @contextmanager
    def room(self, count: int) -> Iterator[None]:
        """Holds places in the queue while a request is being prepared."""
        if count > self._max_queue:
            raise Refusal(f"n times the prompts is over --max-queue ({self._max_queue})", param="n")
        if self._num_sequences + count > self._max_queue:
            raise Refusal(f"the queue of {self._max_queue} sequences is full; try again", 429)
        self._num_sequences += count
        try:
            yield
        finally:
            self._num_sequences -= count

    def start(self, job: Job) -> None:
        self._num_sequences += job.size
        self._orders.put((job, True))

    def cancel(self, job: Job) -> None:
        self._orders.put((job, False))

    def _run(self) -> None:
        jobs: list[Job] = []
        while self._follow_orders(jobs):
            try:
                self._engine.step()
                self.failure = None
            except Exception as error:
                logging.getLogger("forerun").exception("a step failed")
                self.failure = f"the engine failed: {error}"
                for job in jobs:
                    job.failure = self.failure
                    self._engine.abort(job.requests)
            if news := [(job, batch, not job.taken) for job in jobs if (batch := self._take(job))]:
                jobs[:] = [job for job in jobs if job.taken]
                self._loop.call_soon_threadsafe(self._deliver, news)

    def _follow_orders(self, jobs: list[Job]) -> bool:
        """Sleeps while there is no work. False once it is told to stop."""
        try:
            while order := self._orders.get(block=not jobs):
                job, is_start = order
                (self._engine.submit if is_start else self._engine.abort)(job.requests)
                jobs += [job] * is_start
        except Empty:
            return True
        return False

    def _take(self, job: Job) -> list[Update]:
        batch = []
        for number, taken in list(job.taken.items()):
            request = job.requests[number]
            made = request.metrics.num_generation_tokens
            if request.finished:
                del job.taken[number]
                self._metrics.observe(request)
            elif job.is_streamed and made > taken:
                job.taken[number] = made
            else:
                continue
            batch.append((number, request.take()))
        return batch

    def _deliver(self, news: list[tuple[Job, list[Update], bool]]) -> None:
        for job, batch, is_last in news:
            if not job.failure:
                job.batches.put_nowait(batch)
            if is_last:
                job.batches.put_nowait(None)
                job.is_done.set()
                self._num_sequences -= job.size
