"""Defines the server's routes, and builds its FastAPI application."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from forerun import __version__
from forerun.engine import AsyncClient, Engine
from forerun.engine import Request as EngineRequest
from forerun.errors import ParameterError
from forerun.graph.lora import Adapter
from forerun.server import preparing, protocol
from forerun.server.answers import Answer
from forerun.server.chat import ChatAnswer
from forerun.server.completions import CompletionAnswer
from forerun.server.errors import ApiError, ErrorBody, Json
from forerun.server.gate import Gate
from forerun.server.jobs import Job, Places, PreparationBudget
from forerun.server.metrics import Metrics

Result = TypeVar("Result")
PREPARING_THREADS = 16  # so many that a few slow grammars hold up no other request


class Options(NamedTuple):
    """Holds the server's settings."""

    names: Sequence[str]  # of the model; responses have the first
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    max_queue: int = 1024
    log_level: str = "warning"  # uvicorn's
    logs_access: bool = True  # at the level info
    hosts: Sequence[str] = ("*",)  # the names that it answers to, beside addresses and localhost
    adapters: Mapping[str, Adapter] = {}  # by the model's name that asks for each


class Routes:
    """Holds the handlers of the routes, and the engine's client that they share."""

    def __init__(self, engine: Engine, options: Options) -> None:
        self._engine, self._names, self._created = engine, options.names, int(time.time())
        self._adapters = options.adapters
        self._metrics = Metrics(engine, options.names[0])
        self.client = AsyncClient(engine, self._metrics.observe)
        self._places, self._budget = Places(options.max_queue), PreparationBudget()
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "forerun-prepare")
        self._watchers: set[asyncio.Task[None]] = set()

    async def health(self) -> Response:
        return ApiError(self.client.failure, 503).response() if self.client.failure else Response()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return Json(
            {"object": "list", "data": list(map(self._card, [*self._names, *self._adapters]))}
        )

    async def model(self, name: str) -> Response:
        self._require_model(name)
        return Json(self._card(name))

    async def chat_completions(self, body: protocol.ChatRequest, http: Request) -> Response:
        name, adapter = self._chosen(body)
        job = await self._start(
            body, 1, lambda: [preparing.chat_request(self._engine, body, adapter)], http
        )
        return await _respond(ChatAnswer(body, job, name, self._engine), job)

    async def completions(self, body: protocol.CompletionRequest, http: Request) -> Response:
        count, (name, adapter) = len(preparing.prompts_of(body)), self._chosen(body)
        job = await self._start(
            body, count, lambda: preparing.completion_requests(self._engine, body, adapter), http
        )
        answer = CompletionAnswer(body, job, name, self._engine)
        return await _respond(answer, job)

    async def tokenize(self, body: protocol.TokenizeRequest, http: Request) -> Response:
        tokenizer = self._engine.tokenizer

        def work() -> Response:
            if (body.prompt is None) == (body.messages is None):
                raise ParameterError("prompt or messages is needed, and only one of them", "prompt")
            if body.prompt is None:
                tokens = tokenizer.encode_chat(preparing.chat_text(self._engine, body))
            else:
                tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
            texts = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": self._engine.max_model_len}
            return Json(sizes | {"tokens": tokens, "token_strs": texts})

        return await self._prepare(body, 1, work, http)

    async def detokenize(self, body: protocol.DetokenizeRequest, http: Request) -> Response:
        tokenizer = self._engine.tokenizer

        def work() -> Response:
            tokens = self._engine.inputs.token_ids("tokens", body.tokens)
            return Json({"prompt": tokenizer.decode(tokens)})

        return await self._prepare(body, 1, work, http)

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "forerun"}
        card |= {"parent": self._names[0]} if name in self._adapters else {}
        return card | {"max_model_len": self._engine.max_model_len}

    def _chosen(self, body: protocol.Body) -> tuple[str, Adapter | None]:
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
        self, body: protocol.Body, places: int, work: Callable[[], Result], http: Request
    ) -> Result:
        """Does the work on a thread, and holds places in the queue meanwhile."""
        self._require_model(body.model)
        self._places.take(places)
        try:
            async with self._budget.taken(len(await http.body())):
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except ValueError as error:
            param = error.param if isinstance(error, ParameterError) else None
            param = param if param in type(body).model_fields else None
            raise ApiError(f"{error!s:.1000}", param=param) from None
        finally:
            self._places.give_back(places)

    async def _start(
        self,
        body: protocol.Generation,
        prompts: int,
        work: Callable[[], list[EngineRequest]],
        http: Request,
    ) -> Job:
        if (count := prompts * (body.n or 1)) > protocol.MOST_SEQUENCES:
            raise ApiError(f"n times the prompts is over {protocol.MOST_SEQUENCES}", param="n")
        job = Job(self.client, await self._prepare(body, count, work, http), self._places)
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


async def _respond(answer: Answer, job: Job) -> Response:
    if job.is_streamed:
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(answer.events(), headers=headers, media_type="text/event-stream")
    return Response(await answer.whole(), media_type="application/json")


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Of a union's alternatives, the one that came furthest says the most.
        fault = max(
            error.errors(), key=lambda each: (len(each["loc"]), "_type" not in each["type"])
        )
        path = [str(part) for part in fault["loc"][1:] if re.fullmatch(r"\w+", str(part))]
        if fault["type"] == "json_invalid" or (not path and fault["type"] != "value_error"):
            return ApiError("the body must be a JSON object, sent as application/json").response()
        message = fault["msg"].removeprefix("Value error, ")
        place = f"{'.'.join(path)}: " if path else ""
        return ApiError(place + message, param=path[0] if path else message.split()[0]).response()
    if isinstance(error, HTTPException):
        response = ApiError(str(error.detail), error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, ApiError) else ApiError("internal error", 500)).response()


def create_app(engine: Engine, options: Options) -> FastAPI:
    routes = Routes(engine, options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with closing(routes.client):
            yield

    app = FastAPI(
        title="Forerun",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # Its page loads scripts from another site.
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}},
    )
    for path, handler in {
        "/health": routes.health,
        "/metrics": routes.metrics,
        "/v1/models": routes.models,
        "/v1/models/{name:path}": routes.model,
    }.items():
        app.add_api_route(path, handler, methods=["GET"])  # type: ignore[arg-type]
    for path, handler in {
        "/v1/chat/completions": routes.chat_completions,
        "/v1/completions": routes.completions,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
    }.items():
        app.add_api_route(path, handler, methods=["POST"])  # type: ignore[arg-type]
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Gate, keys=options.api_keys, origins=options.origins, hosts=options.hosts)
    if options.origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=options.origins, **everything)  # type: ignore[arg-type]
    return app
