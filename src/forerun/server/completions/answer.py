"""Writes the choices of /v1/completions."""

from typing import Any, ClassVar

from forerun.engine import Engine
from forerun.outputs import CompletionOutput, RequestOutput
from forerun.server.answer import Json
from forerun.server.choices import ChoicesAnswer, finite
from forerun.server.completions.request import CompletionRequest
from forerun.server.jobs import Job
from forerun.text.detokenizer import Detokenizer


class CompletionAnswer(ChoicesAnswer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")
    empty_choice: ClassVar[Json] = {"text": ""}

    def __init__(self, body: CompletionRequest, job: Job, model: str, engine: Engine) -> None:
        super().__init__(body, job, model, engine)
        self._has_logprobs, self._tokenizer = body.logprobs is not None, engine.tokenizer
        self._is_only_scoring = body.max_tokens == 0
        self._readers: dict[int, Detokenizer] = {}
        self._ends: dict[int, int] = {}  # of each choice's text so far

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        text, tokens = output.text, output.token_ids
        positions: list[Any] = list(output.logprobs or ())
        choice: Json = {}
        if self._is_only_scoring:
            text, tokens, positions = "", [], []
            choice = {"finish_reason": "length", "stop_reason": None}
        echoed = ""
        if self._body.echo and is_first:
            echoed = result.prompt or self._tokenizer.decode(result.prompt_token_ids)
        if not self._has_logprobs:
            return choice | {"text": echoed + text, "logprobs": None}

        if is_first:
            skips = self.job.requests[0].params.skip_special_tokens
            self._readers[index] = Detokenizer(self._tokenizer, result.prompt_token_ids, skips)
            self._ends[index] = len(echoed)
        offsets = []
        for token in tokens:
            offsets.append(self._ends[index])
            self._ends[index] += len(self._readers[index].push(token))
        if self._body.echo and is_first:
            tokens = result.prompt_token_ids + tokens
            positions = [*(result.prompt_logprobs or ()), *positions]
            offsets = self._offsets_in(echoed, result.prompt_token_ids) + offsets
        logprobs = {
            "tokens": list(map(self._speller.text, tokens)),
            "text_offset": offsets,
            "token_logprobs": [p and finite(p[t]) for t, p in zip(tokens, positions, strict=True)],
            "top_logprobs": [
                each and {entry.decoded_token: finite(entry) for entry in reversed(each.values())}
                for each in positions
            ],
        }
        return choice | {"text": echoed + text, "logprobs": logprobs}

    def _offsets_in(self, prompt: str, tokens: list[int]) -> list[int]:
        """Returns each token's offset in a prompt, to which the tokenizer may have added a BOS or a
        space.
        """
        reader, offsets, end = Detokenizer(self._tokenizer, [], False), [], 0
        added = self._tokenizer.added_token_ids
        for token in tokens:
            offsets.append(end)
            piece = reader.push(token)
            if not prompt.startswith(piece, end):
                piece = "" if token in added else piece.removeprefix(" ")
            end = min(end + len(piece), len(prompt))
        return offsets
