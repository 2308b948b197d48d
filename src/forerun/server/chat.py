"""Writes the choices of /v1/chat/completions."""

import uuid
from collections import Counter, defaultdict
from typing import ClassVar

from forerun.engine import Engine
from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.server.answers import Answer, Json, finite
from forerun.server.jobs import Job
from forerun.server.output_parser import THINK, OutputParser
from forerun.server.preparing import callable_functions
from forerun.server.protocol import ChatRequest


class ChatAnswer(Answer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def __init__(self, body: ChatRequest, job: Job, model: str, engine: Engine) -> None:
        super().__init__(body, job, model, engine)
        request, self._chat = job.requests[0], body
        is_guided = request.params.structured_outputs is not None
        functions, is_required = callable_functions(body)
        is_verbatim = is_guided and not is_required
        tools = [function.name for function in functions if not is_verbatim]
        is_thinking = (request.prompt.text or "").rstrip().endswith(THINK) and not is_guided
        self._parsers = defaultdict[int, OutputParser](
            lambda: OutputParser(tools, is_thinking, is_verbatim, is_required)
        )
        self._num_calls: Counter[int] = Counter()

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        body, is_streamed = self._chat, self._job.is_streamed
        piece = self._parsers[index].feed(output.text, output.finished())
        last = body.messages[-1]
        if is_first and body.echo and last.role == "assistant" and isinstance(last.content, str):
            piece.content = last.content + piece.content
        message: Json = {} if is_streamed else {"role": "assistant"}
        if piece.reasoning:  # vLLM has had both names.
            message |= dict.fromkeys(("reasoning", "reasoning_content"), piece.reasoning)
        for name, arguments in piece.calls:
            if body.parallel_tool_calls is False and self._num_calls[index]:
                break
            call: Json = {"index": self._num_calls[index]} if is_streamed else {}
            call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            call["function"] = {"name": name, "arguments": arguments}
            message.setdefault("tool_calls", []).append(call)
            self._num_calls[index] += 1
        message["content"] = piece.content or (None if self._num_calls[index] else "")
        choice: Json = {"delta" if is_streamed else "message": message, "logprobs": None}
        if output.logprobs is not None:
            choice["logprobs"] = {
                "content": list(map(self._position, output.token_ids, output.logprobs))
            }
        if self._num_calls[index] and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _position(self, token: int, entries: dict[int, Logprob]) -> Json:
        def scored(each: int) -> Json:
            entry, utf8 = entries[each], self._speller.utf8(each)
            return {"token": entry.decoded_token, "logprob": finite(entry), "bytes": list(utf8)}

        best = sorted(entries, key=lambda each: entries[each].rank)[: self._chat.top_logprobs or 0]
        return scored(token) | {"top_logprobs": list(map(scored, best))}
