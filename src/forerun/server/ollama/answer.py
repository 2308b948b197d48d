"""Writes the answers of /api/chat and /api/generate, whole or as lines of JSON."""

import json
import time
from datetime import UTC, datetime

from forerun.chat.calls import Kind
from forerun.chat.turn import Change, Stage, text_in
from forerun.engine import Engine, Update
from forerun.outputs import RequestOutput
from forerun.server.answer import Answer, Json, compact
from forerun.server.choices import scored_position
from forerun.server.errors import ApiError
from forerun.server.jobs import Job
from forerun.server.ollama.request import ChatRequest, GenerateRequest, OllamaRequest


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def part(model: str, is_chat: bool, content: str = "", **others: object) -> Json:
    """Returns a line of a stream. Of the `others` of its message, the empty ones are left out."""
    stated = {name: value for name, value in others.items() if value}
    heading = {"model": model, "created_at": timestamp(time.time())}
    if is_chat:
        return heading | {
            "message": {"role": "assistant", "content": content, **stated},
            "done": False,
        }
    return heading | {"response": content, **stated, "done": False}


class OllamaAnswer(Answer):
    stream_type = "application/x-ndjson"

    def __init__(
        self, body: OllamaRequest, job: Job, model: str, engine: Engine, load_seconds: float
    ) -> None:
        super().__init__(job)
        self._body, self._model, self._speller = body, model, engine.speller
        self._is_chat, self._load_seconds = isinstance(body, ChatRequest), load_seconds
        (request,) = job.requests
        self._turn = request.new_turn() if request.plan else None
        self._tokens, self._num_calls = list(request.prompt.tokens), 0
        self._latest: RequestOutput

    async def whole(self) -> str:
        results = [result async for batch in self.job.updates() for _, result in batch]
        return compact(self._part(results) | self._ending())

    async def streamed(self, batch: list[Update]) -> str:
        line = self._part([result for _, result in batch])
        news = line.get("message", line)
        has_news = any(map(news.get, ("content", "response", "thinking", "tool_calls")))
        return f"{compact(line)}\n" if has_news or "logprobs" in line else ""

    def ping(self, silence: float) -> str:
        return f"{compact(part(self._model, self._is_chat))}\n"

    def closing(self, error: ApiError | None) -> str:
        if error:
            return error.event("/api/")
        return f"{compact(part(self._model, self._is_chat) | self._ending())}\n"

    def _part(self, results: list[RequestOutput]) -> Json:
        self._latest, outputs = results[-1], [each.outputs[0] for each in results]
        self._tokens += [token for each in outputs for token in each.token_ids]
        if turn := self._turn:
            changes = [c for each in outputs for c in turn.feed(each._raw_text, each.finish_reason)]
            content, thinking = (text_in(changes, kind) for kind in (Kind.CONTENT, Kind.REASONING))
            calls = self._calls(changes)
            line = part(self._model, self._is_chat, content, thinking=thinking, tool_calls=calls)
        else:
            line = part(self._model, self._is_chat, "".join(each.text for each in outputs))
        positions = [
            scored_position(self._speller, token, entries, self._body.top_logprobs or 0)
            for each in outputs
            for token, entries in zip(each.token_ids, each.logprobs or (), strict=False)
        ]
        return line | ({"logprobs": positions} if positions else {})

    def _calls(self, changes: list[Change]) -> list[Json]:
        """Returns the calls that have ended. Ollama sends each one whole."""
        calls = []
        for stage, block, _ in changes:
            if stage is Stage.END and block.kind is Kind.CALL and not block.has_failed:
                function = {"index": self._num_calls, "name": block.name}
                arguments = {"arguments": json.loads(block.text or "{}")}
                calls.append({"id": f"call_{block.key}", "function": function | arguments})
                self._num_calls += 1
        return calls

    def _ending(self) -> Json:
        result, body = self._latest, self._body
        times, reason = result.metrics, result.outputs[0].finish_reason
        seconds = {
            "total_duration": self._load_seconds + time.perf_counter() - times.queued_ts,
            "load_duration": self._load_seconds,
            "prompt_eval_duration": times.first_token_latency,
            "eval_duration": times.last_token_ts - times.first_token_ts,
        }
        ending: Json = {"done": True, "done_reason": "length" if reason == "length" else "stop"}
        if isinstance(body, GenerateRequest) and self._turn and not body.images:
            ending["context"] = self._tokens
        counts = {"prompt_eval_count": len(result.prompt_token_ids)}
        counts["eval_count"] = times.num_generation_tokens
        # Clients divide by these.
        return ending | counts | {name: max(1, int(1e9 * each)) for name, each in seconds.items()}
