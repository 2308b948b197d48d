"""Checks the texts for a model that pools, and makes requests of them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from forerun.engine.inputs import InputProcessor
from forerun.engine.pooler import Pooler
from forerun.engine.request import Prompt, Request
from forerun.errors import ParameterError, check_int
from forerun.runner.runner import Runner
from forerun.sampling.params import SamplingParams
from forerun.tasks import Task
from forerun.text.tokenizer import Tokenizer
from forerun.text.truncation import Framer, too_long


class PoolingInputs:
    """Turns texts into requests that end with an embedding or a score. Any thread may call it."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, inputs: InputProcessor) -> None:
        self._model, self._max_model_len = runner.model, runner.max_model_len
        self._backend, self._inputs = tokenizer.backend, inputs
        self._params = inputs.check(SamplingParams(temperature=0, max_tokens=1, detokenize=False))

    def embeddings(
        self, texts: Sequence[object], truncation: object = None, dimensions: object = None
    ) -> list[Request]:
        """Returns a request for each text, which may also be a prompt's dict."""
        self._inputs.require(Task.EMBED)
        width = self._model.hidden_size
        size = None if dimensions is None else check_int("dimensions", dimensions, 1, width)
        read = partial(self._text, self._framer(1, truncation))
        return self._requests("text", texts, read, size)

    def scores(self, pairs: Sequence[Sequence[object]], truncation: object = None) -> list[Request]:
        """Returns a request for each query and its document."""
        self._inputs.require(Task.SCORE)
        return self._requests("document", pairs, partial(self._framed, self._framer(2, truncation)))

    def _framer(self, count: int, truncation: object) -> Framer:
        limit = self._max_model_len
        if truncation not in (None, -1):
            limit = check_int("unless it is -1, truncate_prompt_tokens", truncation, 1, limit)
        return Framer(self._backend, count, limit, truncates=truncation is not None)

    def _requests(
        self,
        what: str,
        given: Sequence[Any],
        read: Callable[[Any], Prompt],
        size: int | None = None,
    ) -> list[Request]:
        requests, caller = [], object()
        for index, each in enumerate(given):
            try:
                requests.append(self._request(read(each), size, caller))
            except ValueError as error:
                error.args = (f"{what} {index}: {error}",)
                raise
        return requests

    def _text(self, framer: Framer, given: object) -> Prompt:
        if not isinstance(given, Mapping):
            return self._framed(framer, [given])
        if given.get("prompt_token_ids") is None and given.keys() <= {"prompt", "cache_salt"}:
            salt = self._inputs.salt(given.get("cache_salt"))
            return self._framed(framer, [given.get("prompt")])._replace(salt=salt)
        prompt = self._inputs.prompt(given)
        if len(prompt.tokens) > framer.limit and not framer.truncates:
            raise too_long(len(prompt.tokens), framer.limit)
        return prompt._replace(tokens=prompt.tokens[: framer.limit])

    def _framed(self, framer: Framer, given: Iterable[object]) -> Prompt:
        pooling, texts = self._model.pooling, []
        assert pooling
        for text in given:
            if not isinstance(text, str):
                raise ParameterError(f"it must be a string, got {text!r:.80}")
            text = pooling.prefix + text
            texts.append(text.lower() if pooling.lowercases else text)
        tokens, token_types = framer(texts)
        return Prompt(None, tokens, token_types=token_types)

    def _request(self, prompt: Prompt, dimensions: int | None, caller: Hashable) -> Request:
        assert self._model.pooling
        if not prompt.tokens:
            raise ParameterError("it is empty")
        if self._model.graph.is_encoder:
            prompt = prompt._replace(blocks=[(0, len(prompt.tokens))])
        pooler = Pooler(self._model.pooling, len(prompt.tokens), dimensions)
        return self._inputs.assembled(prompt, self._params, 1, caller, pooler=pooler)
