"""The choices of /v1/chat/completions."""

import uuid
from collections import Counter, defaultdict
from typing import ClassVar

from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.server.answers import Answer, Json, best, finite
from forerun.server.preparing import required_functions
from forerun.server.protocol import ChatRequest
from forerun.server.pump import Job
from forerun.server.splitter import THINK, Splitter


def _scored(entry: Logprob) -> Json:
    text = entry.decoded_token or ""
    is_whole = "\ufffd" not in text  # Otherwise the token is part of a character.
    return {
        "token": text,
        "logprob": finite(entry),
        "bytes": list(text.encode()) if is_whole else None,
    }


class ChatAnswer(Answer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def __init__(self, body: ChatRequest, job: Job, model: str) -> None:
        super().__init__(body, job, model)
        request, self._chat = job.requests[0], body
        is_guided = request.params.structured_outputs is not None
        is_verbatim = is_guided and not required_functions(body)
        has_tools = body.tool_choice != "none" and not is_verbatim
        tools = [tool.function.name for tool in body.tools or () if has_tools]
        is_thinking = (request.prompt.text or "").rstrip().endswith(THINK) and not is_guided
        self._splitters = defaultdict[int, Splitter](
            lambda: Splitter(tools, is_thinking, is_verbatim)
        )
        self._num_calls: Counter[int] = Counter()

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        body, is_streamed = self._chat, self._job.is_streamed
        piece = self._splitters[index].feed(output.text, output.finished())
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
            content = [
                _scored(each[token])
                | {"top_logprobs": list(map(_scored, best(each, body.top_logprobs or 0)))}
                for token, each in zip(output.token_ids, output.logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": content}
        if self._num_calls[index] and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice
