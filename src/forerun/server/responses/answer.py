"""Writes the answer of /v1/responses."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from forerun.chat.calls import Kind
from forerun.chat.turn import Change, ContentBlock, Stage, new_id
from forerun.server.answer import Json, named_events
from forerun.server.errors import ApiError
from forerun.server.jobs import Job
from forerun.server.responses.request import ResponsesRequest
from forerun.server.turn_answer import TurnAnswer

ID_PREFIXES = {Kind.REASONING: "rs", Kind.CONTENT: "msg", Kind.CALL: "fc"}
TEXT_EVENTS = {
    Kind.REASONING: "reasoning_text",
    Kind.CONTENT: "output_text",
    Kind.CALL: "function_call_arguments",
}


class ResponsesAnswer(TurnAnswer):
    def __init__(self, body: ResponsesRequest, job: Job, model: str) -> None:
        super().__init__(job)
        self._tools = body.offered_tools()
        self._done: list[ContentBlock] = []  # those whose items a stream has finished
        self._numbers, params = itertools.count(), job.requests[0].params
        names = {"tools", "tool_choice", "text", "instructions", "metadata", "truncation"}
        echoed = body.model_dump(include={*names, "max_output_tokens"}, by_alias=True)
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
        is_streamed, blocks = self.job.is_streamed, self.turn.sound_blocks
        output = self._items_so_far() if is_streamed else list(map(self._item, blocks))
        response = self._heading | {"status": "completed", "output": output}
        if self._is_cut:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return response

    def opening(self) -> str:
        return named_events(map(self._progress, ("created", "in_progress")))

    def ping(self, silence: float) -> str:
        """Repeats that the response is in progress, since Codex times the wait for an event."""
        return named_events([self._progress("in_progress")])

    def closing(self, error: ApiError | None) -> str:
        response = self.final()
        if error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        return named_events([self._event(response["status"], response=response)])

    def events_of(self, change: Change) -> Iterator[Json]:
        stage, block, text = change
        kind, is_call, index = TEXT_EVENTS[block.kind], block.kind is Kind.CALL, len(self._done)
        if self._comes_whole(block):
            if stage is Stage.END and not block.has_failed:
                yield from self._whole_call_events(block)
            return
        place: Json = {"item_id": _id_of(block), "output_index": index}
        place |= {} if is_call else {"content_index": 0}
        more: Json = {"logprobs": []} if block.kind is Kind.CONTENT else {}
        if stage is Stage.GROW:
            yield self._event(f"{kind}.delta", **place, delta=text, **more)
        elif stage is Stage.BEGIN:
            item = self._item(block) | {"status": "in_progress"}
            item["arguments" if is_call else "content"] = "" if is_call else []
            yield self._event("output_item.added", output_index=index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block.kind, ""))
        else:
            if is_call:
                yield self._event(f"{kind}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{kind}.done", **place, text=block.text, **more)
                yield self._event("content_part.done", **place, part=_part(block.kind, block.text))
            yield self._finish(block)

    def _comes_whole(self, block: ContentBlock) -> bool:
        """Says whether it is a call whose item can be made only once its arguments are complete."""
        return block.kind is Kind.CALL and self._tools[block.name].type != "function"

    def _whole_call_events(self, block: ContentBlock) -> Iterator[Json]:
        item, index = self._item(block), len(self._done)
        is_custom = item["type"] == "custom_tool_call"
        begun = item | {"status": "in_progress"} | ({"input": ""} if is_custom else {})
        yield self._event("output_item.added", output_index=index, item=begun)
        if is_custom:
            place = {"item_id": item["id"], "output_index": index}
            yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        yield self._finish(block)

    def _finish(self, block: ContentBlock) -> Json:
        index = len(self._done)
        self._done.append(block)
        return self._event("output_item.done", output_index=index, item=self._item(block))

    def _progress(self, kind: str) -> Json:
        state: Json = {"status": "in_progress", "output": self._items_so_far(), "usage": None}
        return self._event(kind, response=self._heading | state)

    def _items_so_far(self) -> list[Json]:
        """Returns the items that a stream has begun. Some clients take them for their own copy."""
        items, last = list(map(self._item, self._done)), self.turn.blocks[-1:]
        if last and last != self._done[-1:] and not self._comes_whole(last[0]):
            items.append(self._item(last[0]) | {"status": "in_progress"})
        return items

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: ContentBlock) -> Json:
        is_cut = self._is_cut and block is self.turn.blocks[-1] and block.kind is not Kind.CALL
        status = "incomplete" if block.has_failed or is_cut else "completed"
        item: Json = {"id": _id_of(block), "status": status}
        if block.kind is Kind.CALL:
            call = self._tools[block.name].call_item(block.text)
            return item | {"call_id": f"call_{block.key}"} | call
        item["content"] = [_part(block.kind, block.text)]
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _id_of(block: ContentBlock) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.key}"


def _part(kind: Kind, text: str) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if kind is Kind.CONTENT else {}
    return {"type": TEXT_EVENTS[kind], "text": text, **more}
