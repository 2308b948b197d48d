"""Speaks llama-server's /infill, with which editors ask for the text at the cursor."""

import re
import time
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.engine import Engine, Request, Update
from forerun.graph.lora import Adapter
from forerun.outputs import RequestOutput
from forerun.server import preparing
from forerun.server.answer import Answer, Json, compact
from forerun.server.bodies import Generation, InPieces, Open, Phrases
from forerun.server.errors import ApiError
from forerun.server.jobs import Job
from forerun.text.infill import File

STOP_TYPES = {"length": "limit", "abort": "limit"}


class OtherFile(Open):
    text: str
    filename: str = "tmp"


class InfillRequest(Generation):
    harmless = Generation.harmless | {"t_max_prompt_ms"}
    n: Literal[1] | None = None
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[OtherFile], Field(max_length=1024), InPieces] = []  # noqa: RUF012
    prompt: str = ""  # the beginning of the middle
    n_indent: Annotated[int, Field(ge=0, le=1024)] = 0  # A line with less indentation ends it.
    t_max_predict_ms: float = 0  # The first line to end after this time ends it.
    samplers: list[Literal["top_k", "top_p", "min_p", "temperature", "infill"]] | None = None
    response_fields: Phrases | None = None

    def request(self, engine: Engine, adapter: Adapter | None) -> Request:
        own: Json = {"stop_token_ids": [*(self.stop_token_ids or ()), *engine.infill.endings]}
        if self.max_tokens == 0:  # Editors fill the cache so. The one token is dropped.
            own["max_tokens"] = 1
        # That sampler keeps only very likely tokens, and greedy picking is the nearest to it.
        defaults = {"temperature": 0} if "infill" in (self.samplers or ()) else {}
        params = preparing.sampling_params(engine, self, own, defaults)
        files = [File(each.filename, each.text) for each in self.input_extra]
        texts = self.input_prefix, self.input_suffix, self.prompt
        prompt = preparing.infill_prompt(engine, params, *texts, files)
        return preparing.raw_requests(engine, self, params, [prompt], adapter, True)[0]


class InfillAnswer(Answer):
    """Writes the middle, and ends it early by indentation or by time."""

    def __init__(self, body: InfillRequest, job: Job, model: str) -> None:
        super().__init__(job)
        self._body, self._model = body, model
        self._text, self._num_sent, self._is_cut = "", 0, body.max_tokens == 0
        self._result: RequestOutput | None = None
        self._outdent = re.compile(rf"\n(?=[ \t]{{0,{max(0, body.n_indent - 1)}}}\S)")

    @property
    def is_streamed(self) -> bool:
        return bool(self._body.stream)

    async def whole(self) -> str:
        async for batch in self.job.updates():
            self._take(batch)
        return compact(self._final(self._text))

    async def streamed(self, batch: list[Update]) -> str:
        self._take(batch)
        sure = len(self._text.rstrip(" \t")) if self._body.n_indent else len(self._text)
        piece, self._num_sent = self._text[self._num_sent : sure], sure
        return f"data: {compact({'content': piece, 'stop': False})}\n\n" if piece else ""

    def closing(self, error: ApiError | None) -> str:
        last = error.body if error else self._final(self._text[self._num_sent :])
        return f"data: {compact(last)}\n\n"

    def _take(self, batch: list[Update]) -> None:
        for _, self._result in batch:
            if self._is_cut:
                continue
            known, body = len(self._text), self._body
            self._text += self._result.outputs[0].text
            ends = [self._text.find("\n", known) + 1] if self._is_late(self._result) else []
            if body.n_indent and (line := self._outdent.search(self._text)):
                ends.append(line.end())
            if any(ends):
                self._text, self._is_cut = self._text[: min(filter(None, ends))], True
                self.job.close()

    def _is_late(self, result: RequestOutput) -> bool:
        elapsed = time.perf_counter() - result.metrics.first_token_ts
        return 0 < self._body.t_max_predict_ms < 1e3 * elapsed

    def _final(self, content: str) -> Json:
        result = self._result
        assert result
        times, output, prompt = result.metrics, result.outputs[0], len(result.prompt_token_ids)
        made, word = times.num_generation_tokens, output.stop_reason
        kind = "limit" if self._is_cut else "word" if isinstance(word, str) else "eos"
        answer = {
            "content": content,
            "model": self._model,
            "stop": True,
            "stop_type": STOP_TYPES.get(output.finish_reason or "", kind),
            "stopping_word": word if kind == "word" else "",
            "tokens_predicted": made,
            "tokens_evaluated": prompt,
            "tokens_cached": result.num_cached_tokens,
            "timings": {
                "cache_n": result.num_cached_tokens,
                **_rates("prompt", prompt - result.num_cached_tokens, times.first_token_latency),
                **_rates("predicted", made, times.last_token_ts - times.first_token_ts),
            },
        }
        return _picked(answer, paths) if (paths := self._body.response_fields) else answer


def _rates(name: str, count: int, seconds: float) -> Json:
    return {
        f"{name}_n": count,
        f"{name}_ms": 1e3 * seconds,
        f"{name}_per_token_ms": 1e3 * seconds / max(count, 1),
        f"{name}_per_second": seconds and count / seconds,
    }


def _picked(answer: Json, paths: list[str]) -> Json:
    """Returns the values at paths such as timings/prompt_n, each under its path."""
    picked: dict[str, Any] = {}
    for path in paths:
        outer, _, inner = path.partition("/")
        with suppress(KeyError, TypeError):
            picked[path] = answer[outer][inner] if inner else answer[outer]
    return picked
