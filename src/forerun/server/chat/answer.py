"""Writes the choices of /v1/chat/completions."""

from collections import defaultdict
from typing import ClassVar

from forerun.chat.calls import Kind
from forerun.chat.turn import Change, ContentBlock, Stage, Turn, function_call, text_in
from forerun.engine import Engine
from forerun.outputs import CompletionOutput, RequestOutput
from forerun.server.answer import Json
from forerun.server.chat.request import ChatRequest
from forerun.server.choices import ChoicesAnswer, scored_position
from forerun.server.jobs import Job
from forerun.server.tools import custom_input


class ChatAnswer(ChoicesAnswer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    first_choice: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}
    empty_choice: ClassVar[Json] = {"delta": {"content": ""}}

    def __init__(self, body: ChatRequest, job: Job, model: str, engine: Engine) -> None:
        super().__init__(body, job, model, engine)
        self._chat, self._turns = body, defaultdict[int, Turn](job.requests[0].new_turn)
        self._custom = {tool.name for tool in body.tools or () if tool.custom}

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        body, is_streamed, turn = self._chat, self.job.is_streamed, self._turns[index]
        changes = turn.feed(output._raw_text, output.finish_reason)
        changes = [each for each in changes if is_streamed or not each.block.has_failed]
        content, last = text_in(changes, Kind.CONTENT), body.messages[-1]
        if is_first and body.echo and last.role == "assistant" and isinstance(last.content, str):
            content = last.content + content
        message: Json = {} if is_streamed else {"role": "assistant"}
        if reasoning := text_in(changes, Kind.REASONING):  # vLLM has had both names.
            message |= dict.fromkeys(("reasoning", "reasoning_content"), reasoning)
        if calls := self._calls(changes, turn):
            message["tool_calls"] = calls
        message["content"] = content or (None if turn.has_calls else "")
        choice: Json = {"delta" if is_streamed else "message": message, "logprobs": None}
        if output.logprobs is not None:
            pairs, top = zip(output.token_ids, output.logprobs, strict=True), body.top_logprobs or 0
            positions = [scored_position(self._speller, *pair, top) for pair in pairs]
            choice["logprobs"] = {"content": positions}
        if turn.has_calls and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _calls(self, changes: list[Change], turn: Turn) -> list[Json]:
        """Returns one entry for each call that has begun or grown. A custom tool's call comes whole
        at its end, since its text must be taken out of the JSON.
        """
        calls: dict[ContentBlock, Json] = {}
        for stage, block, text in changes:
            if block.kind is not Kind.CALL:
                continue
            id = f"call_{block.key}"
            if block.name in self._custom:
                if stage is Stage.END and not block.has_failed:
                    custom = {"name": block.name, "input": custom_input(block.text)}
                    calls[block] = {"id": id, "type": "custom", "custom": custom}
            elif stage is Stage.BEGIN:
                calls[block] = function_call(id, block.name, "")
            elif stage is Stage.GROW:
                call = calls.setdefault(block, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        if not calls or not self.job.is_streamed:
            return list(calls.values())
        sent = [
            block
            for block in turn.blocks
            if block.kind is Kind.CALL and not (block.has_failed and block.name in self._custom)
        ]
        return [{"index": sent.index(block)} | call for block, call in calls.items()]
