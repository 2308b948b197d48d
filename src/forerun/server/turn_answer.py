"""Defines what the answers of the Responses and Messages APIs share: one turn, as blocks."""

from abc import abstractmethod
from collections.abc import Iterable

from forerun.chat.turn import Change
from forerun.engine import Update
from forerun.outputs import CompletionOutput, RequestOutput
from forerun.server.answer import Answer, Json, compact, named_events
from forerun.server.jobs import Job


class TurnAnswer(Answer):
    """Writes the one sample of a job."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        (request,) = job.requests
        self.turn, self.prompt_tokens = request.new_turn(), len(request.prompt.tokens)
        self.cached_tokens = self.output_tokens = self.reasoning_tokens = 0
        self.output: CompletionOutput | None = None  # the latest

    @abstractmethod
    def final(self) -> Json:
        """Returns the response, once the sample has ended."""

    @abstractmethod
    def events_of(self, change: Change) -> Iterable[Json]: ...

    async def whole(self) -> str:
        async for batch in self.job.updates():
            for _, result in batch:
                self._take(result)
        return compact(self.final())

    async def streamed(self, batch: list[Update]) -> str:
        changes = [change for _, result in batch for change in self._take(result)]
        return named_events(event for change in changes for event in self.events_of(change))

    def _take(self, result: RequestOutput) -> list[Change]:
        self.cached_tokens = result.num_cached_tokens
        self.output_tokens = result.metrics.num_generation_tokens
        (self.output,) = result.outputs
        self.reasoning_tokens = self.output.num_reasoning_tokens
        return self.turn.feed(self.output._raw_text, self.output.finish_reason)
