"""Defines the routes that tell of the server and its models, and run none."""

from types import SimpleNamespace
from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest
from prometheus_client.core import Metric

from forerun import __version__
from forerun.server import page
from forerun.server.errors import ApiError, Json
from forerun.server.gate import wants_page
from forerun.server.host import Card, Host


async def home(http: Request) -> Response:
    if wants_page(http.scope):
        return page.document()
    cards = await Host.of(http).cards()
    facts = {"server": f"Forerun {__version__}", "models": [each.listed.name for each in cards]}
    if len({each.listed.path for each in cards}) == 1 and (loaded := cards[0].loaded):
        facts |= {"weights": loaded.weights, "max_model_len": loaded.context}  # type: ignore[dict-item]
    paths = (route.path for route in http.app.routes if not route.path.startswith("/page"))
    return Json(facts | {"routes": list(dict.fromkeys(paths))})


async def version() -> Response:
    return Json({"version": __version__})


async def health(http: Request) -> Response:
    if failure := Host.of(http).failure():
        raise ApiError(failure, 503)
    return Response()


async def metrics(http: Request) -> Response:
    """Gives each metric once, with a sample for each loaded model."""
    families: dict[str, Metric] = {}
    for each in (*await Host.of(http).metrics(), *ProcessCollector(registry=None).collect()):
        if families.setdefault(each.name, each) is not each:
            families[each.name].samples += each.samples
    text = generate_latest(SimpleNamespace(collect=families.values))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def models(http: Request) -> Response:
    return Json({"object": "list", "data": list(map(_entry, await Host.of(http).cards()))})


async def model(name: str, http: Request) -> Response:
    return Json(_entry(await Host.of(http).card(name)))


def _entry(card: Card) -> dict[str, Any]:
    listed, outline, loaded, parent = card
    return {
        "id": listed.name,
        "object": "model",
        "created": int(listed.modified),
        "owned_by": "forerun",
        **({"parent": parent} if parent else {}),
        "max_model_len": loaded and loaded.context,
        "capability": outline.capability and outline.capability.name.lower(),
        "loaded": bool(loaded),
    }
