"""Steps the engine on a caller's behalf. However the caller leaves, its requests end."""

from collections.abc import Iterator

from tqdm import tqdm

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.outputs import RequestOutput


def run_to_end(
    engine: Engine, requests: list[Request], progress: bool = False
) -> list[RequestOutput]:
    try:
        engine.submit(requests)
        for request in (
            tqdm(requests, "Generating", unit="prompt", delay=1) if progress else requests
        ):
            while not request.finished:
                engine.step()
        return engine.guard.run(lambda: [request.take() for request in requests])
    finally:
        engine.abort(requests)


def stream(engine: Engine, request: Request) -> Iterator[RequestOutput]:
    try:
        engine.submit([request])
        taken = 0
        while True:
            while request.metrics.num_generation_tokens == taken and not request.finished:
                engine.step()
            output = engine.guard.run(request.take)
            taken = output.metrics.num_generation_tokens
            yield output
            if output.finished:
                return
    finally:
        engine.abort([request])
