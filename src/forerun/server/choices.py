"""Defines what the answers of completions and chat completions share: a list of choices."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from forerun.engine import Engine, Request, Update
from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.server.answer import Answer, Json, compact
from forerun.server.completions.request import ChoicesRequest, StreamOptions
from forerun.server.errors import ApiError
from forerun.server.jobs import Job
from forerun.text.spelling import Speller

LEAST_LOGPROB = -9999.0  # JSON has no infinity.
FEW_SCORES = 128  # This number of positions takes a few milliseconds to write.


def finite(entry: Logprob) -> float:
    return max(entry.logprob, LEAST_LOGPROB)


def scored_position(speller: Speller, token: int, entries: dict[int, Logprob], top: int) -> Json:
    """Returns a token's logprob with the `top` best beside it, in the form of chat completions."""

    def scored(each: int) -> Json:
        entry, utf8 = entries[each], speller.utf8(each)
        return {"token": entry.decoded_token, "logprob": finite(entry), "bytes": list(utf8)}

    best = sorted(entries, key=lambda each: entries[each].rank)[:top]
    return scored(token) | {"top_logprobs": list(map(scored, best))}


class ChoicesAnswer(Answer):
    """Writes the parts of a response that the two routes share. Each writes its own choices."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # the `object` of a whole response, and of a chunk
    first_choice: ClassVar[Json] = {}  # the chunk with which a choice's stream begins, if any
    empty_choice: ClassVar[Json]  # a chunk that adds nothing

    _is_only_scoring = False  # The engine makes one token, which is dropped.

    def __init__(self, body: ChoicesRequest, job: Job, model: str, engine: Engine) -> None:
        super().__init__(job)
        self._body, self._speller = body, engine.speller
        self._options = body.stream_options or StreamOptions()
        name = f"{self.prefix}-{uuid.uuid4().hex}"
        kind = self.kinds[job.is_streamed]
        self._heading: Json = {
            "id": name,
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._numbers = {request: number for number, request in enumerate(job.requests)}
        self._latest: dict[int, RequestOutput] = {}
        self._outputs: dict[int, CompletionOutput] = {}  # the latest of each choice
        self._prompt_scores: dict[int, list[Any]] = {}  # by prompt; its samples share them
        self._unfinished = set(range(sum(request.params.n for request in job.requests)))

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        raise NotImplementedError

    def usage(self) -> Json:
        results = self._latest.values()
        prompt = sum(len(result.prompt_token_ids) for result in results)
        made = sum(result.metrics.num_generation_tokens for result in results)
        made = 0 if self._is_only_scoring else made
        outputs = self._outputs.values()
        drafts = [each.spec_decode_metrics for each in outputs if each.spec_decode_metrics]
        accepted = sum(each.num_accepted_tokens for each in drafts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.num_reasoning_tokens for each in outputs),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(d.num_draft_tokens for d in drafts) - accepted,
            },
        }

    async def whole(self) -> str:
        """Returns the response as JSON. It is written a choice at a time, to hold up no thread."""
        choices: dict[int, str] = {}

        def write(batch: list[Update]) -> str:
            choices.update({each["index"]: compact(each) for each in self._choices(batch)})
            return ""

        async for batch in self.job.updates():
            await self._written(write, batch)
        listed = ",".join(choices[index] for index in sorted(choices))
        heading, usage = compact(self._heading).removesuffix("}"), compact(self.usage())
        return f'{heading},"choices":[{listed}],"usage":{usage}}}'

    async def streamed(self, batch: list[Update]) -> str:
        def write(batch: list[Update]) -> str:
            choices = list(self._choices(batch))
            usage = self.usage() if self._options.continuous_usage_stats else None
            return "".join([self._event([choice], usage) for choice in choices])

        return await self._written(write, batch)

    def ping(self, silence: float) -> str:
        """Adds an empty chunk, since LangChain times the wait for one."""
        if not self._unfinished:
            return super().ping(silence)
        choice = {"index": min(self._unfinished), "finish_reason": None, "logprobs": None}
        return super().ping(silence) + self._event([choice | self.empty_choice], None)

    def closing(self, error: ApiError | None) -> str:
        last = self._event([], self.usage()) if self._options.include_usage else ""
        last = f"data: {json.dumps(error.body)}\n\n" if error else last
        return f"{last}data: [DONE]\n\n"

    def _event(self, choices: list[Json], usage: Json | None) -> str:
        chunk = self._heading | {"choices": choices}
        chunk |= {"usage": usage} if self._options.include_usage else {}
        return f"data: {json.dumps(chunk)}\n\n"

    async def _written(self, write: Callable[[list[Update]], str], batch: list[Update]) -> str:
        """Calls `write`, on another thread if its logprobs would hold up other requests."""
        scores = sum(
            len(output.logprobs or ())
            + len(result.prompt_logprobs or ()) * self._is_first(request, output)
            for request, result in batch
            for output in result.outputs
        )
        return await asyncio.to_thread(write, batch) if scores > FEW_SCORES else write(batch)

    def _index(self, request: Request, output: CompletionOutput) -> int:
        return self._numbers[request] * request.params.n + output.index

    def _is_first(self, request: Request, output: CompletionOutput) -> bool:
        return self._index(request, output) not in self._outputs

    def _choices(self, batch: list[Update]) -> Iterator[Json]:
        for request, result in batch:
            self._latest[self._numbers[request]] = result
            for output in result.outputs:
                index, is_first = self._index(request, output), self._is_first(request, output)
                self._outputs[index] = output
                if output.finished():
                    self._unfinished.discard(index)
                if is_first and self.job.is_streamed and self.first_choice:
                    blank = {"index": index, "finish_reason": None, "logprobs": None}
                    yield blank | self.first_choice
                choice: Json = {"index": index, "finish_reason": output.finish_reason}
                choice |= {"stop_reason": output.stop_reason}
                choice |= self.choice(index, result, output, is_first)
                if self._body.return_token_ids:
                    choice["token_ids"] = output.token_ids
                if is_first and self._body.prompt_logprobs is not None:
                    choice["prompt_logprobs"] = self._scores_of(self._numbers[request], result)
                yield choice

    def _scores_of(self, number: int, result: RequestOutput) -> list[Any]:
        if len(self._prompt_scores.get(number, ())) != len(result.prompt_logprobs or ()):
            self._prompt_scores[number] = [
                each and {t: vars(e) | {"logprob": finite(e)} for t, e in each.items()}
                for each in result.prompt_logprobs or ()
            ]
        return self._prompt_scores[number]
