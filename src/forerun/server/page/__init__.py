"""Serves the chat page."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

STATIC = Path(__file__).with_name("static")


def document() -> Response:
    return FileResponse(STATIC / "index.html")


def add_routes(app: FastAPI) -> None:
    app.mount("/page", StaticFiles(directory=STATIC))
