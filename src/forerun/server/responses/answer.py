"""Writes the answer of /v1/responses."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from forerun.chat.calls import Kind
from forerun.server.answer import Json, named_events
from forerun.server.errors import ApiError
from forerun.server.jobs import Job
from forerun.server.responses.request import ResponsesRequest
from forerun.server.turn import Block, Change, Stage, Turn, new_id
from forerun.server.turn_answer import TurnAnswer

ID_PREFIXES = {Kind.REASONING: "rs", Kind.CONTENT: "msg", Kind.CALL: "fc"}
TEXT_EVENTS = {
    Kind.REASONING: "reasoning_text",
    Kind.CONTENT: "output_text",
    Kind.CALL: "function_call_arguments",
}


class ResponsesAnswer(TurnAnswer):
    def __init__(self, body: ResponsesRequest, job: Job, model: str, turn: Turn) -> None:
        super().__init__(job, turn)
        self._tools = {tool.full_name: tool for tool in body.tools or ()}
        self._numbers, params = itertools.count(), job.requests[0].params
        echoed = body.model_dump(
            include={
                "tools",
                "tool_choice",
                "text",
                "instructions",
                "max_output_tokens",
                "metadata",
            },
            by_alias=True,
        )
        self._heading: Json = echoed | {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": echoed["tools"] or [],
            "tool_choice": echoed["tool_choice"] or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    @property
    def _is_cut(self) -> bool:
        return self.output is not None and self.output.finish_reason == "length"

    def final(self) -> Json:
        blocks = self.turn.blocks if self.job.is_streamed else self.turn.sound_blocks
        response = self._heading | {"status": "completed", "output": list(map(self._item, blocks))}
        if self._is_cut:
            response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        response["usage"] = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.job.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return response

    def opening(self) -> str:
        response: Json = self._heading | {"status": "in_progress", "output": [], "usage": None}
        return named_events(
            self._event(kind, response=response) for kind in ("created", "in_progress")
        )

    def closing(self, error: ApiError | None) -> str:
        response = self.final()
        if error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        return named_events([self._event(response["status"], response=response)])

    def events_of(self, change: Change) -> Iterator[Json]:
        stage, block, text = change
        kind, is_call = TEXT_EVENTS[block.kind], block.kind is Kind.CALL
        place: Json = {"item_id": _id_of(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        more: Json = {"logprobs": []} if block.kind is Kind.CONTENT else {}
        if stage is Stage.GROW:
            yield self._event(f"{kind}.delta", **place, delta=text, **more)
        elif stage is Stage.BEGIN:
            item = self._item(block) | {"status": "in_progress"}
            item["arguments" if is_call else "content"] = "" if is_call else []
            yield self._event("output_item.added", output_index=block.index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block.kind, ""))
        else:
            if is_call:
                yield self._event(f"{kind}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{kind}.done", **place, text=block.text, **more)
                yield self._event("content_part.done", **place, part=_part(block.kind, block.text))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block) -> Json:
        is_cut = self._is_cut and block is self.turn.blocks[-1] and block.kind is not Kind.CALL
        status = "incomplete" if block.has_failed or is_cut else "completed"
        item: Json = {"id": _id_of(block), "status": status}
        if block.kind is Kind.CALL:
            tool = self._tools[block.name]
            item |= {"type": "function_call", "call_id": f"call_{block.key}", "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            return item | {"arguments": block.text}
        item["content"] = [_part(block.kind, block.text)]
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _id_of(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.key}"


def _part(kind: Kind, text: str) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if kind is Kind.CONTENT else {}
    return {"type": TEXT_EVENTS[kind], "text": text, **more}
