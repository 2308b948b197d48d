"""Writes a job's outputs as OpenAI's responses: whole, or as a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from forerun.engine.loaded import Loaded
from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.server.errors import Refusal
from forerun.server.protocol import Generation, StreamOptions
from forerun.server.pump import Job, Update

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def finite(entry: Logprob) -> float:
    return max(entry.logprob, LEAST_LOGPROB)


class Answer:
    """What the two routes share. Each writes its own choices."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # the `object` of a whole response, and of a chunk
    opening: ClassVar[Json] = {}  # the chunk with which a choice's stream begins, if any

    _is_only_scoring = False  # The engine makes one token, which is dropped.

    def __init__(self, body: Generation, job: Job, model: str, parts: Loaded) -> None:
        self._body, self._job, self._speller = body, job, parts.engine.speller
        name = f"{self.prefix}-{uuid.uuid4().hex}"
        kind = self.kinds[job.is_streamed]
        self._heading: Json = {
            "id": name,
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._latest: dict[int, RequestOutput] = {}
        self._begun: set[int] = set()
        self._ended: set[int] = set()

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        raise NotImplementedError

    def usage(self) -> Json:
        results = self._latest.values()
        prompt = sum(len(result.prompt_token_ids) for result in results)
        made = sum(result.metrics.num_generation_tokens for result in results)
        made *= not self._is_only_scoring
        drafts = [
            o.spec_decode_metrics for r in results for o in r.outputs if o.spec_decode_metrics
        ]
        accepted = sum(each.num_accepted_tokens for each in drafts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(d.num_draft_tokens for d in drafts) - accepted,
            },
        }

    async def whole(self) -> Json:
        choices = [each async for batch in self._job.updates() for each in self._choices(batch)]
        choices.sort(key=lambda choice: choice["index"])
        return self._heading | {"choices": choices, "usage": self.usage()}

    async def events(self) -> AsyncIterator[str]:
        options = self._body.stream_options or StreamOptions()

        def event(choices: list[Json], usage: Json | None) -> str:
            chunk = self._heading | {"choices": choices}
            chunk |= {"usage": usage} if options.include_usage else {}
            return f"data: {json.dumps(chunk)}\n\n"

        try:
            async for batch in self._job.updates():
                choices = list(self._choices(batch))
                usage = self.usage() if options.continuous_usage_stats else None
                yield "".join([event([choice], usage) for choice in choices])
            if options.include_usage:
                yield event([], self.usage())
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body)}\n\n"
        yield "data: [DONE]\n\n"

    def _choices(self, batch: list[Update]) -> Iterator[Json]:
        for number, result in batch:
            self._latest[number] = result
            for output in result.outputs:
                index = number * len(result.outputs) + output.index
                if index in self._ended or not (output.token_ids or output.finish_reason):
                    continue
                is_first = index not in self._begun
                if is_first and self._job.is_streamed and self.opening:
                    yield {"index": index, "finish_reason": None, "logprobs": None, **self.opening}
                choice: Json = {"index": index, "finish_reason": output.finish_reason}
                choice |= {"stop_reason": output.stop_reason}
                choice |= self.choice(index, result, output, is_first)
                if self._body.return_token_ids:
                    choice["token_ids"] = output.token_ids
                if is_first and self._body.prompt_logprobs is not None:
                    choice["prompt_logprobs"] = [
                        each and {t: vars(e) | {"logprob": finite(e)} for t, e in each.items()}
                        for each in result.prompt_logprobs or ()
                    ]
                (self._ended if output.finish_reason else self._begun).add(index)
                yield choice
