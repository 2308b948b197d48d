"""Prepares and starts requests for one loaded model, whatever their protocol."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from fastapi import Request

from forerun.arithmetic import ceil_div
from forerun.checkpoints.stores.ollama import usual_name
from forerun.engine import AsyncClient, Engine
from forerun.engine import Request as EngineRequest
from forerun.errors import ParameterError, PromptTooLongError, check_int
from forerun.graph.lora import Adapter
from forerun.server.bodies import MOST_SEQUENCES, Body, Generation
from forerun.server.errors import ApiError, unknown_model
from forerun.server.jobs import Job, Preparer, QueueSlots
from forerun.server.metrics import Metrics
from forerun.server.options import Options
from forerun.server.pooling import PoolingRequest
from forerun.server.request_log import REQUESTS

Result = TypeVar("Result")
WAKE_SECONDS = 0.004  # With 16 streams, each then gets its tokens 15 times a second.
TEXTS_IN_A_SLOT = 16
ROUTED = "forerun.routed"  # In a scope, it says that the router has chosen the model.


class Served:
    """A Served is an engine under its names, with the queue and the threads of its requests."""

    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine, self.names, self._truncation = engine, options.names, options.truncation
        self.adapters = {a.lora_name: engine.inputs.adapters.read(a) for a in options.adapters}
        if self._truncation is not None and not engine.model.pooling:
            raise ValueError("--truncate-prompt-tokens is for a model that embeds or scores")
        if self._truncation not in (None, -1):
            label = "unless it is -1, --truncate-prompt-tokens"
            check_int(label, self._truncation, 1, engine.max_model_len)
        self.metrics = Metrics(engine, self.names[0])
        self.client = AsyncClient(engine, self.metrics.observe, WAKE_SECONDS)
        self._slots, self._preparer = QueueSlots(options.max_queue), Preparer()
        self._watchers: set[asyncio.Task[None]] = set()

    @staticmethod
    def of(http: Request) -> "Served":
        served: Served = http.app.state.served
        return served

    def known_name(self, name: str | None) -> str:
        """Returns the name that a request means. Ollama's clients may add `:latest` to one."""
        known: Sequence[str] = [*self.names, *self.adapters]
        if not name or name in known:
            return name or known[0]
        if found := [each for each in known if usual_name(each) == usual_name(name)]:
            return found[0]
        raise unknown_model(name, known)

    def chosen(self, body: Body, http: Request) -> tuple[str, Adapter | None]:
        """Returns the name that the answer has, and any adapter that the request asks for."""
        name = self.known_name(None if http.scope.get(ROUTED) else body.model)
        return (name, self.adapters[name]) if name in self.adapters else (self.names[0], None)

    async def prepare(
        self, body: Body, slots: int, work: Callable[[], Result], http: Request
    ) -> Result:
        """Does the work on a thread, and holds slots in the queue meanwhile."""
        self.chosen(body, http)
        self._slots.take(slots)
        try:
            return await self._preparer.run(work, await http.body())
        except ValueError as error:
            param = error.param if isinstance(error, ParameterError) else None
            param = param if param in type(body).model_fields else None
            is_overflow = isinstance(error, PromptTooLongError)
            raise ApiError(f"{error!s:.1000}", param=param, is_overflow=is_overflow) from None
        finally:
            self._slots.give_back(slots)

    async def pool(self, body: PoolingRequest, http: Request) -> Callable[[], dict[str, object]]:
        """Embeds or scores, and returns what writes the answer. A text is little work, so several
        of them share a slot in the queue.
        """
        name, adapter = self.chosen(body, http)
        slots = ceil_div(len(body.texts), TEXTS_IN_A_SLOT)
        requests = await self.prepare(
            body, slots, lambda: body.requests(self.engine, self._truncation), http
        )
        for request in requests if adapter else ():
            request.prompt = request.prompt._replace(adapter=adapter)
        async for _ in self.start(requests, http, slots).updates():
            pass
        if any(each.completions[0].finish_reason == "abort" for each in requests):
            raise ApiError("the request was cancelled", 499)
        return lambda: body.answer(requests, name)

    def start(self, requests: list[EngineRequest], http: Request, slots: int = 0) -> Job:
        job, http.scope[REQUESTS] = Job(self.client, requests, self._slots, slots), requests
        watcher = asyncio.create_task(self._cancel_on_leaving(job, http))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def _cancel_on_leaving(self, job: Job, http: Request) -> None:
        """Closes a job at the disconnect, which comes when the client leaves or the response has
        ended.
        """
        while (await http.receive())["type"] != "http.disconnect":
            pass
        job.close()


def slots_of(body: Generation, prompts: int) -> int:
    if (count := prompts * (body.n or 1)) > MOST_SEQUENCES:
        raise ApiError(f"n times the prompts is over {MOST_SEQUENCES}", param="n")
    return count
