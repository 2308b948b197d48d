"""Checks the texts for a model that pools, and makes requests of them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from forerun.capabilities import Capability, Pooling
from forerun.engine.inputs import InputProcessor
from forerun.engine.pooler import Pooler
from forerun.engine.request import Prompt, Request
from forerun.errors import ParameterError, check_flag, check_int
from forerun.runner.runner import Runner
from forerun.sampling.params import SamplingParams
from forerun.text.templated import TemplateFramer, TextTemplate
from forerun.text.tokenizer import Tokenizer
from forerun.text.truncation import Framer, too_long

AnyFramer = Framer | TemplateFramer


class PoolingInputs:
    """Turns texts into requests for an embedding, a score or labels. Any thread may call it."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, inputs: InputProcessor) -> None:
        self._model, self._max_model_len = runner.model, runner.max_model_len
        self._tokenizer, self._inputs = tokenizer, inputs
        self._params = inputs.check(SamplingParams(temperature=0, max_tokens=1, detokenize=False))
        self._templates: dict[int, TextTemplate | None] = {}  # by the number of an input's texts
        if pooling := self._model.pooling:  # A template that does not fit is then refused at once.
            self._framer(pooling, 2 if pooling.capability is Capability.SCORE else 1, None)

    def embeddings(
        self,
        texts: Sequence[object],
        truncation: object = None,
        dimensions: object = None,
        use_activation: object = None,
    ) -> list[Request]:
        """Returns a request for each text, which may also be a prompt's dict."""
        pooling, width = self._pooling(Capability.EMBED), self._model.hidden_size
        size = None if dimensions is None else check_int("dimensions", dimensions, 1, width)
        pooling = pooling._replace(normalizes=_switch(use_activation, pooling.normalizes))
        read = partial(self._text, pooling, self._framer(pooling, 1, truncation))
        return self._requests("text", texts, read, pooling, size)

    def scores(
        self,
        pairs: Sequence[Sequence[object]],
        truncation: object = None,
        use_activation: object = None,
    ) -> list[Request]:
        """Returns a request for each query and its document."""
        pooling = self._pooling(Capability.SCORE)
        has_sigmoid = _switch(use_activation, True) and pooling.normalizes
        pooling = pooling._replace(activation="sigmoid" if has_sigmoid else "identity")
        read = partial(self._framed, pooling, self._framer(pooling, 2, truncation))
        return self._requests("document", pairs, read, pooling)

    def classifications(
        self, texts: Sequence[object], truncation: object = None, use_activation: object = None
    ) -> list[Request]:
        """Returns a request for each text, whose result has a value for each label."""
        pooling = self._pooling(Capability.CLASSIFY)
        if pooling.verdicts:
            raise ParameterError(
                "this model judges only pairs; use LLM.score or /v1/rerank", "model"
            )
        if not _switch(use_activation, True):
            pooling = pooling._replace(activation="identity")
        read = partial(self._text, pooling, self._framer(pooling, 1, truncation))
        return self._requests("text", texts, read, pooling)

    def _pooling(self, capability: Capability) -> Pooling:
        self._inputs.require(capability)
        assert self._model.pooling
        return self._model.pooling

    def _framer(self, pooling: Pooling, count: int, truncation: object) -> AnyFramer:
        limit, truncates = self._max_model_len, truncation is not None
        if truncation not in (None, -1):
            limit = check_int("unless it is -1, truncate_prompt_tokens", truncation, 1, limit)
        if count not in self._templates:
            self._templates[count] = TextTemplate.of(self._tokenizer, pooling, count)
        if template := self._templates[count]:
            return TemplateFramer(template, limit, truncates)
        return Framer(self._tokenizer, count, limit, truncates)

    def _requests(
        self,
        what: str,
        given: Sequence[Any],
        read: Callable[[Any], Prompt],
        pooling: Pooling,
        size: int | None = None,
    ) -> list[Request]:
        requests, caller = [], object()
        for index, each in enumerate(given):
            try:
                requests.append(self._request(read(each), pooling, size, caller))
            except ValueError as error:
                error.args = (f"{what} {index}: {error}",)
                raise
        return requests

    def _text(self, pooling: Pooling, framer: AnyFramer, given: object) -> Prompt:
        if not isinstance(given, Mapping):
            return self._framed(pooling, framer, [given])
        if given.get("prompt_token_ids") is None and given.keys() <= {"prompt", "cache_salt"}:
            salt = self._inputs.salt(given.get("cache_salt"))
            return self._framed(pooling, framer, [given.get("prompt")])._replace(salt=salt)
        prompt = self._inputs.prompt(given)
        if len(tokens := prompt.tokens) <= framer.limit:
            return prompt
        if not framer.truncates:
            raise too_long(len(tokens), framer.limit)
        ending = framer.ending if tokens[-len(framer.ending) :] == framer.ending else []
        return prompt._replace(tokens=tokens[: framer.limit - len(ending)] + ending)

    def _framed(self, pooling: Pooling, framer: AnyFramer, given: Iterable[object]) -> Prompt:
        texts = []
        for text in given:
            if not isinstance(text, str):
                raise ParameterError(f"it must be a string, got {text!r:.80}")
            texts.append(text)
        if isinstance(framer, Framer):  # A template has the prefix as its system message.
            texts[0] = pooling.prefix + texts[0]
        tokens, token_types = framer([t.lower() for t in texts] if pooling.lowercases else texts)
        return Prompt(None, tokens, token_types=token_types)

    def _request(
        self, prompt: Prompt, pooling: Pooling, dimensions: int | None, caller: Hashable
    ) -> Request:
        if not prompt.tokens:
            raise ParameterError("it is empty")
        if self._model.graph.is_encoder:
            prompt = prompt._replace(bidirectional_spans=[(0, len(prompt.tokens))])
        pooler = Pooler(pooling, len(prompt.tokens), dimensions)
        return self._inputs.assembled(prompt, self._params, 1, caller, pooler=pooler)


def _switch(use_activation: object, default: bool) -> bool:
    return default if use_activation is None else check_flag("use_activation", use_activation)
