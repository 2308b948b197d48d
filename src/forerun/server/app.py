"""Builds the server's FastAPI application."""

import fnmatch
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from forerun import __version__
from forerun.engine import Engine
from forerun.server import listing, page, routes
from forerun.server.bodies import worst_fault
from forerun.server.errors import AnthropicErrorBody, ApiError, ErrorBody, OllamaErrorBody
from forerun.server.gate import Gate
from forerun.server.host import Host
from forerun.server.ollama import routes as ollama
from forerun.server.one_model import OneModel
from forerun.server.options import Options as Options
from forerun.server.request_log import RequestLog
from forerun.server.served import Served

Table = dict[tuple[str, str], Callable[..., Any]]  # the handler of each method and path
# These need a loaded model.
MODEL_ROUTES: Table = {
    ("POST", "/v1/chat/completions"): routes.chat_completions,
    ("POST", "/v1/completions"): routes.completions,
    ("POST", "/v1/responses"): routes.responses,
    ("POST", "/v1/messages"): routes.messages,
    ("POST", "/v1/messages/count_tokens"): routes.count_tokens,
    ("POST", "/v1/embeddings"): routes.embeddings,
    **{("POST", f"{version}/rerank"): routes.rerank for version in ("", "/v1", "/v2")},
    **{("POST", f"{version}/score"): routes.score for version in ("", "/v1")},
    ("POST", "/classify"): routes.classify,
    ("POST", "/infill"): routes.infill,
    ("POST", "/tokenize"): routes.tokenize,
    ("POST", "/detokenize"): routes.detokenize,
    ("GET", "/props"): routes.props,
    ("GET", "/tokenizer_info"): routes.tokenizer_info,
    ("POST", "/api/chat"): ollama.chat,
    ("POST", "/api/generate"): ollama.generate,
    ("POST", "/api/embed"): ollama.embed,
    ("POST", "/api/embeddings"): ollama.embeddings,
}
HOST_ROUTES: Table = {
    ("GET", "/"): listing.home,
    ("GET", "/health"): listing.health,
    ("GET", "/version"): listing.version,
    ("GET", "/metrics"): listing.metrics,
    ("GET", "/v1/models"): listing.models,
    ("GET", "/v1/models/{name:path}"): listing.model,
    ("GET", "/api/version"): ollama.version,
    ("GET", "/api/tags"): ollama.tags,
    ("GET", "/api/ps"): ollama.ps,
    ("POST", "/api/show"): ollama.show,
    ("POST", "/api/pull"): ollama.pull,
    ("DELETE", "/api/delete"): ollama.delete,
    ("HEAD", "/"): listing.health,
    ("HEAD", "/api/tags"): listing.health,
    ("HEAD", "/api/version"): listing.health,
}
CHAT_PATHS = (
    "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens",
    "/api/chat", "/api/generate",
)  # fmt: skip
ERROR_BODIES = {"/v1/messages": AnthropicErrorBody, "/api/": OllamaErrorBody, "/": ErrorBody}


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


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    await app.state.host.start()
    try:
        yield
    finally:
        await app.state.host.close()


def bare_app(table: Table) -> FastAPI:
    """Returns an application that has these routes, and neither a model nor any guard."""
    app = FastAPI(
        title="Forerun",
        version=__version__,
        lifespan=_lifespan,
        docs_url=None,  # Its page loads scripts from another site.
        redoc_url=None,
    )
    for (method, path), handler in table.items():
        form = next(body for start, body in ERROR_BODIES.items() if path.startswith(start))
        options = {"responses": {"4XX": {"model": form}}, "include_in_schema": method != "HEAD"}
        app.add_api_route(path, handler, methods=[method], **options)  # type: ignore[arg-type]
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def hosting_app(host: Host) -> FastAPI:
    app = bare_app(HOST_ROUTES | MODEL_ROUTES)
    app.state.host = host
    page.add_routes(app)
    return app


def guarded(app: FastAPI, options: Options, image_paths: Collection[str] = CHAT_PATHS) -> FastAPI:
    """Puts the gate, the rules for other sites' pages and the log before an application."""
    app.add_middleware(  # Older Starlettes take no positional arguments here.
        Gate,
        keys=options.api_keys,
        origins=options.origins,
        hosts=options.hosts,
        image_paths=image_paths,
    )
    if options.origins:
        allowed = {"allow_origins": options.origins, "allow_methods": ["*"], "allow_headers": ["*"]}
        pattern = "|".join(map(fnmatch.translate, options.origins))
        app.add_middleware(CORSMiddleware, allow_origin_regex=pattern, **allowed)  # type: ignore[arg-type]
    if options.logs_requests:
        app.add_middleware(RequestLog, routes=[path for _, path in HOST_ROUTES | MODEL_ROUTES])
    return app


def create_app(engine: Engine, options: Options) -> FastAPI:
    """Returns the application that serves one loaded model."""
    served = Served(engine, options)
    app = hosting_app(OneModel(served))
    app.state.served = served
    return guarded(app, options, CHAT_PATHS if engine.inputs.images.encoder else ())
