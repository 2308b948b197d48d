"""Defines the engine's blocking client, in which whichever thread waits does the stepping."""

import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from tqdm import tqdm

from forerun.engine.engine import Engine
from forerun.engine.lock import EngineLock
from forerun.engine.mailbox import AllSamples, Mailbox
from forerun.engine.request import Request, Update
from forerun.outputs import RequestOutput


class BlockingClient:
    """Runs requests for any thread that calls it. A step advances the requests of all callers."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.lock = engine, EngineLock()
        self._mailboxes: dict[Request, Mailbox] = {}
        self._is_closing = False

    def stream(self, requests: Sequence[Request]) -> Generator[list[Update], None, None]:
        """Yields the requests' updates as they come. However the caller leaves, they end."""
        mailbox = Mailbox(requests)

        def advance() -> tuple[list[Update], int]:
            if not (updates := mailbox.take()):
                self._deliver(self.engine.step)
                updates = mailbox.take()
            return updates, mailbox.num_unfinished

        try:
            self._mailboxes.update(dict.fromkeys(requests, mailbox))
            self.engine.add_requests(requests)
            num_unfinished = len(requests)
            while num_unfinished:
                updates, num_unfinished = self.lock.run(advance)
                if updates:
                    yield updates
        finally:
            self.engine.abort(requests)
            # The garbage collector can close an abandoned stream in the middle of a step.
            try:
                if mailbox.num_unfinished and not self.lock.held_here:
                    self.lock.run(lambda: self._deliver(self.engine.flush))
            finally:
                self._forget(requests)

    def pieces(self, request: Request) -> Generator[RequestOutput, None, None]:
        """Returns a stream of what is new for a request, with an output for every sample."""
        samples = AllSamples(request)

        def filled() -> Generator[RequestOutput, None, None]:
            with closing(self.stream([request])) as batches:
                yield from (samples.filled(update.output) for (update,) in batches)

        self._mailboxes[request] = Mailbox([request])  # The stream is open before it is read.
        weakref.finalize(pieces := filled(), self._forget, [request]).atexit = False
        return pieces

    def run(self, requests: Sequence[Request], progress: bool = False) -> list[RequestOutput]:
        """Returns the results of requests that are not streamed, in their order."""
        with closing(self.stream(requests)) as batches:
            updates = (update for batch in batches for update in batch)
            if progress:
                label = "Encoding" if self.engine.model.pooling else "Generating"
                updates = tqdm(updates, label, len(requests), unit="prompt", delay=1)
            results = dict(list(updates))
        return [results[request] for request in requests]

    def close(self) -> None:
        """Closes the engine, once any open stream has ended."""
        self._is_closing = True
        if not self._mailboxes and not self.lock.held_here:
            self.lock.run(self.engine.close)

    def _forget(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._mailboxes.pop(request, None)
        if self._is_closing:
            self.close()

    def _deliver(self, advance: Callable[[], list[Update]]) -> None:
        for update in advance():
            if mailbox := self._mailboxes.get(update.request):
                mailbox.put(update)
