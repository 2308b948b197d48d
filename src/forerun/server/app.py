"""The routes."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from forerun import __version__
from forerun.engine.request import Request as EngineRequest
from forerun.llm import LLM
from forerun.server import preparing, protocol
from forerun.server.answers import Answer
from forerun.server.chat import ChatAnswer
from forerun.server.completions import CompletionAnswer
from forerun.server.errors import ErrorBody, Json, Refusal
from forerun.server.gate import Gate
from forerun.server.metrics import Metrics
from forerun.server.pump import Job, Pump

Result = TypeVar("Result")


class Options(NamedTuple):
    names: Sequence[str]  # of the model; responses have the first
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    max_queue: int = 1024
    log_level: str = "warning"  # uvicorn's
    logs_access: bool = True  # at the level info


class Routes:
    def __init__(self, llm: LLM, options: Options) -> None:
        self._llm, self._names, self._created = llm, options.names, int(time.time())
        self._metrics = Metrics(llm._parts.engine, options.names[0])
        self.pump = Pump(llm._parts.engine, self._metrics, options.max_queue)
        self._watchers: set[asyncio.Task[None]] = set()

    async def health(self) -> Response:
        return Refusal(self.pump.failure, 503).response() if self.pump.failure else Response()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return Json({"object": "list", "data": list(map(self._card, self._names))})

    async def model(self, name: str) -> Response:
        self._require_model(name)
        return Json(self._card(name))

    async def chat_completions(self, body: protocol.ChatRequest, http: Request) -> Response:
        job = await self._start(body, 1, lambda: [preparing.chat_request(self._llm, body)], http)
        return await _respond(ChatAnswer(body, job, self._names[0], self._llm._parts), job)

    async def completions(self, body: protocol.CompletionRequest, http: Request) -> Response:
        count = len(preparing.prompts_of(body))
        job = await self._start(
            body, count, lambda: preparing.completion_requests(self._llm, body), http
        )
        answer = CompletionAnswer(body, job, self._names[0], self._llm._parts)
        return await _respond(answer, job)

    async def tokenize(self, body: protocol.TokenizeRequest) -> Response:
        _, intake, tokenizer = self._llm._parts

        def work() -> Response:
            if (body.prompt is None) == (body.messages is None):
                raise ValueError("prompt or messages is needed, and only one of them")
            if body.prompt is None:
                tokens = tokenizer.encode_chat(preparing.chat_text(self._llm, body))
            else:
                tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
            texts = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": intake.max_model_len}
            return Json(sizes | {"tokens": tokens, "token_strs": texts})

        return await self._prepare(body, 1, work)

    async def detokenize(self, body: protocol.DetokenizeRequest) -> Response:
        _, intake, tokenizer = self._llm._parts

        def work() -> Response:
            return Json({"prompt": tokenizer.decode(intake.token_ids("tokens", body.tokens))})

        return await self._prepare(body, 1, work)

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "forerun"}
        return card | {"max_model_len": self._llm._parts.intake.max_model_len}

    def _require_model(self, name: str | None) -> None:
        if name and name not in self._names:
            raise Refusal(
                f"the model {name!r:.80} is not served here; see /v1/models", 404, "model"
            )

    async def _prepare(
        self, body: protocol.Body, places: int, work: Callable[[], Result]
    ) -> Result:
        self._require_model(body.model)
        try:
            with self.pump.room(places):
                return await asyncio.to_thread(work)
        except ValueError as error:
            named = (
                word
                for word in re.findall(r"\w+", str(error))[:4]
                if word in type(body).model_fields
            )
            raise Refusal(f"{error!s:.1000}", param=next(named, None)) from None

    async def _start(
        self,
        body: protocol.Generation,
        prompts: int,
        work: Callable[[], list[EngineRequest]],
        http: Request,
    ) -> Job:
        if (count := prompts * (body.n or 1)) > protocol.MOST_SEQUENCES:
            raise Refusal(f"n times the prompts is over {protocol.MOST_SEQUENCES}", param="n")
        job = Job(await self._prepare(body, count, work), bool(body.stream))
        self.pump.start(job)
        watcher = asyncio.create_task(self._cancel_on_leaving(job, http))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def _cancel_on_leaving(self, job: Job, http: Request) -> None:
        """The server reports a disconnect when the client leaves, and when a response has ended."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        if not job.is_done.is_set():
            self.pump.cancel(job)


async def _respond(answer: Answer, job: Job) -> Response:
    if job.is_streamed:
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(answer.events(), headers=headers, media_type="text/event-stream")
    return Json(await answer.whole())


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Of a union's alternatives, the one that came furthest says the most.
        fault = max(
            error.errors(), key=lambda each: (len(each["loc"]), "_type" not in each["type"])
        )
        path = [str(part) for part in fault["loc"][1:] if re.fullmatch(r"\w+", str(part))]
        if fault["type"] == "json_invalid" or (not path and fault["type"] != "value_error"):
            return Refusal("the body must be a JSON object, sent as application/json").response()
        message = fault["msg"].removeprefix("Value error, ")
        place = f"{'.'.join(path)}: " if path else ""
        return Refusal(place + message, param=path[0] if path else message.split()[0]).response()
    if isinstance(error, HTTPException):
        response = Refusal(str(error.detail), error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, Refusal) else Refusal("internal error", 500)).response()


def create_app(llm: LLM, options: Options) -> FastAPI:
    routes = Routes(llm, options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with routes.pump.running():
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
    for kind in (Refusal, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Gate, keys=options.api_keys, origins=options.origins)
    if options.origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=options.origins, **everything)  # type: ignore[arg-type]
    return app
