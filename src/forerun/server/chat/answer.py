"""Writes the choices of /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar

from forerun.chat.calls import Kind
from forerun.engine import Engine
from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.server.answer import Json
from forerun.server.chat.request import ChatRequest
from forerun.server.choices import ChoicesAnswer, finite
from forerun.server.conversation import function_call
from forerun.server.jobs import Job
from forerun.server.turn import Change, Stage, Turn


class ChatAnswer(ChoicesAnswer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    first_choice: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def __init__(
        self, body: ChatRequest, job: Job, model: str, engine: Engine, new_turn: Callable[[], Turn]
    ) -> None:
        super().__init__(body, job, model, engine)
        self._chat, self._turns = body, defaultdict[int, Turn](new_turn)

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        body, is_streamed, turn = self._chat, self.job.is_streamed, self._turns[index]
        changes = [each for each in turn.feed(output) if is_streamed or not each.block.has_failed]
        content, last = _text(changes, Kind.CONTENT), body.messages[-1]
        if is_first and body.echo and last.role == "assistant" and isinstance(last.content, str):
            content = last.content + content
        message: Json = {} if is_streamed else {"role": "assistant"}
        if reasoning := _text(changes, Kind.REASONING):  # vLLM has had both names.
            message |= dict.fromkeys(("reasoning", "reasoning_content"), reasoning)
        if calls := _calls(changes, turn, is_streamed):
            message["tool_calls"] = calls
        message["content"] = content or (None if turn.has_calls else "")
        choice: Json = {"delta" if is_streamed else "message": message, "logprobs": None}
        if output.logprobs is not None:
            choice["logprobs"] = {
                "content": list(map(self._position, output.token_ids, output.logprobs))
            }
        if turn.has_calls and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _position(self, token: int, entries: dict[int, Logprob]) -> Json:
        def scored(each: int) -> Json:
            entry, utf8 = entries[each], self._speller.utf8(each)
            return {"token": entry.decoded_token, "logprob": finite(entry), "bytes": list(utf8)}

        best = sorted(entries, key=lambda each: entries[each].rank)[: self._chat.top_logprobs or 0]
        return scored(token) | {"top_logprobs": list(map(scored, best))}


def _text(changes: list[Change], kind: Kind) -> str:
    return "".join([change.text for change in changes if change.block.kind is kind])


def _calls(changes: list[Change], turn: Turn, is_streamed: bool) -> list[Json]:
    """Returns one entry for each call that has begun or grown."""
    calls: dict[int, Json] = {}
    for stage, block, text in changes:
        if block.kind is not Kind.CALL or stage is Stage.END:
            continue
        if block.index not in calls:
            call = {"function": {"arguments": ""}}
            if stage is Stage.BEGIN:
                call = function_call(f"call_{block.key}", block.name, "")
            number = sum(each.kind is Kind.CALL for each in turn.blocks[: block.index])
            calls[block.index] = {"index": number} | call if is_streamed else call
        calls[block.index]["function"]["arguments"] += text
    return list(calls.values())
