"""Builds the server's FastAPI application."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from forerun import __version__
from forerun.engine import Engine
from forerun.graph.lora import Adapter
from forerun.server import page
from forerun.server.bodies import worst_fault
from forerun.server.errors import AnthropicErrorBody, ApiError, ErrorBody
from forerun.server.gate import Gate
from forerun.server.request_log import RequestLog
from forerun.server.routes import Routes

CHAT_PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens")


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
    logs_requests: bool = True
    truncation: int | None = None  # of texts to embed or score, for a request that names none


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, RequestValidationError):
        fault = worst_fault(error.errors(), depth=1)
        return ApiError(str(fault), param=fault.param)
    if isinstance(error, HTTPException):
        return ApiError(str(error.detail), error.status_code)
    return error if isinstance(error, ApiError) else ApiError("internal error", 500)


async def _refuse(http: Request, error: Exception) -> Response:
    response = _api_error(error).response(http.scope["path"])
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def create_app(engine: Engine, options: Options) -> FastAPI:
    routes = Routes(engine, options.names, options.adapters, options.max_queue, options.truncation)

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
    readers: dict[str, Callable[..., Any]] = {
        "/": routes.home,
        "/health": routes.health,
        "/metrics": routes.metrics,
        "/v1/models": routes.models,
        "/v1/models/{name:path}": routes.model,
    }
    actions: dict[str, Callable[..., Any]] = {
        "/v1/chat/completions": routes.chat_completions,
        "/v1/completions": routes.completions,
        "/v1/responses": routes.responses,
        "/v1/messages": routes.messages,
        "/v1/messages/count_tokens": routes.count_tokens,
        "/v1/embeddings": routes.embeddings,
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), routes.rerank),
        **dict.fromkeys(("/score", "/v1/score"), routes.score),
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
    }
    for path, handler in readers.items():
        app.add_api_route(path, handler, methods=["GET"])
    app.add_api_route("/", routes.home, methods=["HEAD"], include_in_schema=False)
    for path, handler in actions.items():
        errors = {"4XX": {"model": AnthropicErrorBody}} if "messages" in path else {}
        app.add_api_route(path, handler, methods=["POST"], responses=errors)  # type: ignore[arg-type]
    page.add_routes(app)
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    image_paths = CHAT_PATHS if engine.inputs.images.encoder else ()
    app.add_middleware(  # Older Starlettes take no positional arguments here.
        Gate,
        keys=options.api_keys,
        origins=options.origins,
        hosts=options.hosts,
        image_paths=image_paths,
    )
    if options.origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=options.origins, **everything)  # type: ignore[arg-type]
    if options.logs_requests:
        app.add_middleware(RequestLog, routes=list(actions))
    return app
