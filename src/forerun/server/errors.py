"""Defines the server's errors, in OpenAI's, Anthropic's and Ollama's forms."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse

from forerun.checkpoints.stores.catalog import suggestion

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int | str


class ErrorBody(BaseModel):
    error: ErrorDetail


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    type: str
    error: AnthropicErrorDetail


class OllamaErrorBody(BaseModel):
    error: str


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Writes JSON in ASCII: a request may hold half of a surrogate pair, which UTF-8 cannot."""
        return json.dumps(content, separators=(",", ":")).encode()


class ApiError(Exception):
    """An ApiError is a failure that the client gets, with an HTTP status and a JSON body."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, is_overflow: bool = False
    ) -> None:
        """`is_overflow` says that the prompt is too long, which agents must be able to tell."""
        self.message, self.status, self._is_overflow = message, status, is_overflow
        self._kind = TYPES.get(status, "invalid_request_error")
        error = {"message": message, "type": self._kind, "param": param, "code": status}
        self.body = {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        kind = "request_too_large" if self.status == 413 else self._kind.replace("server", "api")
        lead = "prompt is too long: " if self._is_overflow else ""
        return {"type": "error", "error": {"type": kind, "message": lead + self.message}}

    def response(self, path: str) -> Json:
        """Returns the error in the form that the clients of this route read."""
        body: dict[str, Any] = self.body
        if path.startswith("/v1/messages"):
            body = self.anthropic_body()
        elif path.startswith("/api/"):
            body = {"error": self.message}
        elif path.startswith("/v1/responses") and self._is_overflow:
            body = {"error": body["error"] | {"code": "context_length_exceeded"}}
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return Json(body, self.status, headers.get(self.status))

    def event(self, path: str) -> str:
        """Returns the error as the last event of a stream whose model is gone."""
        body = bytes(self.response(path).body).decode()
        if path.startswith("/api/"):
            return f"{body}\n"
        if path.startswith("/v1/responses"):
            body = json.dumps({"type": "error", **self.body, "message": self.message})
        is_named = path.startswith(("/v1/messages", "/v1/responses"))
        return f"event: error\ndata: {body}\n\n" if is_named else f"data: {body}\n\n"


def unknown_model(name: str, known: Iterable[str]) -> ApiError:
    message = f"the model {name!r:.80} is not found here; see /v1/models.{suggestion(name, known)}"
    return ApiError(message, 404, "model")
