"""Defines what each of the server's routes does."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from forerun import __version__
from forerun.arithmetic import ceil_div
from forerun.chat.conversation import Conversation
from forerun.engine import AsyncClient, Engine
from forerun.engine import Request as EngineRequest
from forerun.errors import ParameterError, PromptTooLongError
from forerun.graph.lora import Adapter
from forerun.server import page, preparing
from forerun.server.answer import Answer
from forerun.server.bodies import MOST_SEQUENCES, Body, Generation
from forerun.server.chat.answer import ChatAnswer
from forerun.server.chat.request import ChatRequest, DetokenizeRequest, TokenizeRequest
from forerun.server.completions.answer import CompletionAnswer
from forerun.server.completions.request import CompletionRequest
from forerun.server.errors import ApiError, Json
from forerun.server.gate import MOST_BODY_BYTES, wants_page
from forerun.server.jobs import Job, Preparer, QueueSlots
from forerun.server.messages.answer import MessagesAnswer
from forerun.server.messages.request import MessagesRequest
from forerun.server.metrics import Metrics
from forerun.server.pooling import EmbeddingRequest, PoolingRequest, RerankRequest, ScoreRequest
from forerun.server.request_log import REQUESTS
from forerun.server.responses.answer import ResponsesAnswer
from forerun.server.responses.request import ResponsesRequest
from forerun.text.escaping import unmarked

Result = TypeVar("Result")
WAKE_SECONDS = 0.004  # With 16 streams, each then gets its tokens 15 times a second.
TEXTS_IN_A_SLOT = 16


class Routes:
    """Holds the handlers of the routes, and the engine's client that they share."""

    def __init__(
        self,
        engine: Engine,
        names: Sequence[str],
        adapters: Mapping[str, Adapter],
        max_queue: int,
        truncation: int | None = None,
    ) -> None:
        self._truncation = truncation
        self._engine, self._names, self._adapters = engine, names, adapters
        self._created, self._metrics = int(time.time()), Metrics(engine, names[0])
        self.client = AsyncClient(engine, self._metrics.observe, WAKE_SECONDS)
        self._slots, self._preparer = QueueSlots(max_queue), Preparer()
        self._watchers: set[asyncio.Task[None]] = set()

    async def home(self, http: Request) -> Response:
        if wants_page(http.scope):
            return page.document()
        model = self._engine.model
        return Json(
            {
                "server": f"Forerun {__version__}",
                "models": [*self._names, *self._adapters],
                "weights": model.format_name,
                "max_model_len": self._engine.max_model_len,
                "routes": list(dict.fromkeys(route.path for route in http.app.routes)),
            }
        )

    async def health(self) -> Response:
        if self.client.failure:
            raise ApiError(self.client.failure, 503)
        return Response()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        cards = list(map(self._card, [*self._names, *self._adapters]))
        return Json({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        self._require_model(name)
        return Json(self._card(name))

    async def chat_completions(self, body: ChatRequest, http: Request) -> Response:
        job, name = await self._start_chat(body, http)
        return await _respond(ChatAnswer(body, job, name, self._engine))

    async def responses(self, body: ResponsesRequest, http: Request) -> Response:
        job, name = await self._start_chat(body, http)
        return await _respond(ResponsesAnswer(body, job, name))

    async def messages(self, body: MessagesRequest, http: Request) -> Response:
        job, name = await self._start_chat(body, http)
        return await _respond(MessagesAnswer(job, name))

    async def count_tokens(self, body: MessagesRequest, http: Request) -> Response:
        def work() -> Response:
            tokens = self._chat_tokens(body.conversation())
            return Json({"input_tokens": len(tokens)})

        return await self._prepare(body, 1, work, http)

    async def completions(self, body: CompletionRequest, http: Request) -> Response:
        name, adapter = self._chosen(body)
        work = partial(preparing.completion_requests, self._engine, body, adapter)
        requests = await self._prepare(body, _slots(body, len(body.prompts)), work, http)
        job = self._start(requests, http)
        return await _respond(CompletionAnswer(body, job, name, self._engine))

    async def embeddings(self, body: EmbeddingRequest, http: Request) -> Response:
        return await self._pool(body, http)

    async def rerank(self, body: RerankRequest, http: Request) -> Response:
        return await self._pool(body, http)

    async def score(self, body: ScoreRequest, http: Request) -> Response:
        return await self._pool(body, http)

    async def tokenize(self, body: TokenizeRequest, http: Request) -> Response:
        tokenizer = self._engine.tokenizer

        @cache
        def piece(token: int) -> dict[str, object]:
            """Describes a token as llama-server does, with bytes for part of a character."""
            text, utf8 = self._engine.speller.text(token), self._engine.speller.utf8(token)
            return {"id": token, "piece": text if text.encode() == utf8 else list(utf8)}

        def work() -> Response:
            if (body.prompt is None) == (body.messages is None):
                raise ParameterError("one of prompt, content and messages is needed", "prompt")
            if body.prompt is None:
                tokens = self._chat_tokens(body.conversation())
            else:
                tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
            texts = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": self._engine.max_model_len}
            listed = list(map(piece, tokens)) if body.with_pieces else tokens
            return Json(sizes | {"tokens": listed, "token_strs": texts})

        return await self._prepare(body, 1, work, http)

    async def detokenize(self, body: DetokenizeRequest, http: Request) -> Response:
        tokenizer = self._engine.tokenizer

        def work() -> Response:
            tokens = self._engine.inputs.token_ids("tokens", body.tokens)
            return Json({"prompt": tokenizer.decode(tokens)})

        return await self._prepare(body, 1, work, http)

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "forerun"}
        card |= {"parent": self._names[0]} if name in self._adapters else {}
        return card | {"max_model_len": self._engine.max_model_len}

    def _chosen(self, body: Body) -> tuple[str, Adapter | None]:
        """Returns the name that the answer has, and any adapter that the request asks for."""
        if body.model and body.model in self._adapters:
            return body.model, self._adapters[body.model]
        return self._names[0], None

    def _require_model(self, name: str | None) -> None:
        if name and name not in (*self._names, *self._adapters):
            raise ApiError(
                f"the model {name!r:.80} is not served here; see /v1/models", 404, "model"
            )

    async def _prepare(
        self, body: Body, slots: int, work: Callable[[], Result], http: Request
    ) -> Result:
        """Does the work on a thread, and holds slots in the queue meanwhile."""
        self._require_model(body.model)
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

    async def _start_chat(
        self, body: ChatRequest | ResponsesRequest | MessagesRequest, http: Request
    ) -> tuple[Job, str]:
        """Returns the job, and the model's name."""
        name, adapter = self._chosen(body)

        def work() -> EngineRequest:
            return preparing.chat_request(self._engine, body, body.conversation(), adapter)

        return self._start([await self._prepare(body, _slots(body, 1), work, http)], http), name

    def _chat_tokens(self, conversation: Conversation) -> list[int]:
        prompt = self._engine.chat_inputs.rendered(conversation)
        if len(unmarked(prompt.text)) > 2 * MOST_BODY_BYTES:  # It passed the gate as an image.
            raise ApiError(f"the messages have over {MOST_BODY_BYTES >> 19} MiB of text", 413)
        return self._engine.chat_inputs.tokens(prompt)

    async def _pool(self, body: PoolingRequest, http: Request) -> Response:
        """Answers a request for embeddings or scores. A text is little work, so several of them
        share a slot in the queue.
        """
        slots = ceil_div(len(body.texts), TEXTS_IN_A_SLOT)
        work = partial(body.requests, self._engine, self._truncation)
        requests = await self._prepare(body, slots, work, http)
        name, adapter = self._chosen(body)
        for request in requests if adapter else ():
            request.prompt = request.prompt._replace(adapter=adapter)
        async for _ in self._start(requests, http, slots).updates():
            pass
        if any(each.completions[0].finish_reason == "abort" for each in requests):
            raise ApiError("the request was cancelled", 499)
        return await asyncio.to_thread(lambda: Json(body.answer(requests, name)))

    def _start(self, requests: list[EngineRequest], http: Request, slots: int = 0) -> Job:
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


def _slots(body: Generation, prompts: int) -> int:
    if (count := prompts * (body.n or 1)) > MOST_SEQUENCES:
        raise ApiError(f"n times the prompts is over {MOST_SEQUENCES}", param="n")
    return count


async def _respond(answer: Answer) -> Response:
    if answer.job.is_streamed:
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(answer.events(), headers=headers, media_type="text/event-stream")
    return Response(await answer.whole(), media_type="application/json")
