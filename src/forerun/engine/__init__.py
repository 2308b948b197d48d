"""Exports the engine's interface. Code outside this package imports only these names."""

from forerun.engine.adapters import model_and_adapter
from forerun.engine.asynchronous import AsyncClient
from forerun.engine.beam_search import search_beams
from forerun.engine.blocking import BlockingClient
from forerun.engine.deployment import Deployment, describe, tokenizer_of
from forerun.engine.engine import TOTALS, Engine
from forerun.engine.footprint import Footprint, footprint_of
from forerun.engine.loading import load, load_engine, place, place_and_load
from forerun.engine.lock import EngineLock
from forerun.engine.mailbox import AllSamples, joined
from forerun.engine.request import Prompt, Request, Update

__all__ = [
    "TOTALS", "AllSamples", "AsyncClient", "BlockingClient", "Deployment", "Engine", "EngineLock",
    "Footprint", "Prompt", "Request", "Update", "describe", "footprint_of", "joined", "load",
    "load_engine", "model_and_adapter", "place", "place_and_load", "search_beams", "tokenizer_of",
]  # fmt: skip
