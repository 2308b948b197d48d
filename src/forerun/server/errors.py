"""Defines the server's errors, in OpenAI's form."""

import json
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse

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
    code: int


class ErrorBody(BaseModel):
    error: ErrorDetail


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Writes JSON in ASCII: a request may hold half of a surrogate pair, which UTF-8 cannot."""
        return json.dumps(content, separators=(",", ":")).encode()


class ApiError(Exception):
    """An ApiError is a failure that the client gets, with an HTTP status and a JSON body."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        self.status = status
        kind = TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}

    def response(self) -> Json:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return Json(self.body, self.status, headers.get(self.status))
