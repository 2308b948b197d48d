"""Defines the server's settings."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.prompts import LoRARequest


class Options(NamedTuple):
    """Holds the server's settings."""

    names: Sequence[str]  # of a model that is served alone; responses have the first
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # A star in one stands for any text.
    max_queue: int = 1024
    log_level: str = "warning"  # uvicorn's
    logs_access: bool = True  # at the level info
    hosts: Sequence[str] = ("*",)  # the names that it answers to, beside addresses and localhost
    adapters: Sequence[LoRARequest] = ()  # Each is served as a model of its own.
    logs_requests: bool = True
    truncation: int | None = None  # of texts to embed or score, for a request that names none
