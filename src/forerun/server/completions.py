"""The choices of /v1/completions."""

from collections import Counter
from typing import Any

from forerun.engine.loaded import Loaded
from forerun.outputs import CompletionOutput, RequestOutput
from forerun.server.answers import Answer, Json, finite
from forerun.server.protocol import CompletionRequest
from forerun.server.pump import Job


class CompletionAnswer(Answer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: CompletionRequest, job: Job, model: str, parts: Loaded) -> None:
        super().__init__(body, job, model, parts)
        self._has_logprobs, self._tokenizer = body.logprobs is not None, parts.tokenizer
        self._offsets: Counter[int] = Counter()

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        text, tokens = output.text, output.token_ids
        positions: list[Any] = list(output.logprobs or ())
        choice: Json = {}
        if self._body.max_tokens == 0:
            text, tokens, positions = "", [], []
            choice = {"finish_reason": "length", "stop_reason": None}
        if self._body.echo and is_first:
            text = (result.prompt or self._tokenizer.decode(result.prompt_token_ids)) + text
            tokens = result.prompt_token_ids + tokens
            positions = [*(result.prompt_logprobs or ()), *positions]
        logprobs = self._logprobs(index, tokens, positions) if self._has_logprobs else None
        return choice | {"text": text, "logprobs": logprobs}

    def _logprobs(self, index: int, tokens: list[int], positions: list[Any]) -> Json:
        texts, offsets = list(map(self._speller.text, tokens)), []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "text_offset": offsets,
            "token_logprobs": [p and finite(p[t]) for t, p in zip(tokens, positions, strict=True)],
            "top_logprobs": [
                each and {entry.decoded_token: finite(entry) for entry in reversed(each.values())}
                for each in positions
            ],
        }
