"""Defines `LLM`, the blocking Python API."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from inspect import Parameter, Signature, signature
from itertools import cycle
from pathlib import Path
from typing import Any, Self

from forerun import outputs
from forerun.chat.conversation import Conversation
from forerun.config.arguments import EngineArgs
from forerun.config.vllm_arguments import CALL_ARGUMENTS, check_vllm_arguments
from forerun.engine import BlockingClient, Engine, Request, load_engine, search_beams
from forerun.prompts import LoRARequest
from forerun.sampling.params import BeamSearchParams, PoolingParams, SamplingParams
from forerun.text.chat_template import Message, is_batch
from forerun.text.tokenizer import Tokenizer

PromptInput = str | Mapping[str, Any]
ParamsInput = SamplingParams | Sequence[SamplingParams] | None
LoRAInput = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """An LLM is a loaded model. It takes the arguments of `EngineArgs`, which docs/api.md
    describes.
    """

    # It lets help() and an editor's console show each argument.
    _others = Parameter("vllm_arguments", Parameter.VAR_KEYWORD)
    __signature__ = Signature([*signature(EngineArgs).parameters.values(), _others])

    def __init__(self, model: str | Path, **arguments: Any) -> None:
        engine = load_engine(EngineArgs(model, **arguments))
        self._client: BlockingClient | None = BlockingClient(engine)

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRAInput = None,
        **vllm_arguments: Any,
    ) -> list[outputs.RequestOutput]:
        """Completes the prompts in one batch. Results are in the prompts' order."""
        check_vllm_arguments(vllm_arguments, CALL_ARGUMENTS)
        return self._run(_listed(prompts), sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsInput = None,
        use_tqdm: bool = True,
        *,
        lora_request: LoRAInput = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        reasoning_effort: str | None = None,
        **vllm_arguments: Any,
    ) -> list[outputs.RequestOutput]:
        """Answers one conversation, or a list of them."""
        check_vllm_arguments(vllm_arguments, CALL_ARGUMENTS)
        conversations = [
            Conversation.of(
                each,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                chat_template_content_format=chat_template_content_format,
                reasoning_effort=reasoning_effort,
            )
            for each in (messages if is_batch(messages) else [messages])
        ]
        return self._run(conversations, sampling_params, lora_request, use_tqdm)

    def stream(
        self,
        prompt: PromptInput | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **chat_options: Any,
    ) -> Iterator[outputs.RequestOutput]:
        """Yields what is new as it comes, for one prompt or one conversation (with `chat`'s
        options). The pieces join to the unstreamed result. Closing the iterator ends the request.
        """
        given: object = prompt
        if isinstance(prompt, list | tuple):
            given = Conversation.of(prompt, **chat_options)
        elif chat_options:
            raise TypeError(f"{next(iter(chat_options))} needs a conversation, not a plain prompt")
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        engine = engine_of(self)
        checked, adapter = engine.inputs.check(params), engine.inputs.adapters.of(lora_request)
        request = engine.request(given, checked, object(), adapter=adapter, is_streamed=True)
        return client_of(self).pieces(request)

    def beam_search(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        lora_request: LoRAInput = None,
        **vllm_arguments: Any,
    ) -> list[outputs.BeamSearchOutput]:
        check_vllm_arguments(vllm_arguments, CALL_ARGUMENTS)
        if not isinstance(params, BeamSearchParams):
            raise ValueError(f"params must be a BeamSearchParams, got {params!r:.80}")
        inputs, given = engine_of(self).inputs, _listed(prompts)
        adapters = _for_each(given, lora_request, "lora_request")
        pairs = zip(given, map(inputs.adapters.of, adapters), strict=True)
        prepared = [inputs.prompt(each)._replace(adapter=adapter) for each, adapter in pairs]
        return search_beams(client_of(self), prepared, params, bool(use_tqdm))

    def embed(
        self,
        texts: PromptInput | Iterable[PromptInput],
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **vllm_arguments: Any,
    ) -> list[outputs.PoolingRequestOutput[outputs.EmbeddingOutput]]:
        """Returns each text's embedding, whose bits do not depend on the other texts."""
        params = _pooling_params(pooling_params, vllm_arguments, takes_dimensions=True)
        dimensions = params.dimensions if dimensions is None else dimensions
        requests = engine_of(self).pooling_inputs.embeddings(
            _listed(texts), truncate_prompt_tokens, dimensions, params.use_activation
        )
        return self._pool(requests, outputs.EmbeddingOutput, use_tqdm)

    def classify(
        self,
        texts: PromptInput | Iterable[PromptInput],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **vllm_arguments: Any,
    ) -> list[outputs.PoolingRequestOutput[outputs.ClassificationOutput]]:
        """Returns the probability of each of the model's labels, for each text."""
        params = _pooling_params(pooling_params, vllm_arguments)
        requests = engine_of(self).pooling_inputs.classifications(
            _listed(texts), truncate_prompt_tokens, params.use_activation
        )
        return self._pool(requests, outputs.ClassificationOutput, use_tqdm)

    def score(
        self,
        query: str | Iterable[str],
        documents: str | Iterable[str],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **vllm_arguments: Any,
    ) -> list[outputs.PoolingRequestOutput[outputs.ScoringOutput]]:
        """Returns how well each document answers the query, or its own query from a list."""
        params = _pooling_params(pooling_params, vllm_arguments)
        queries, texts = _listed(query), _listed(documents)
        if len(queries) not in (1, len(texts)):
            raise ValueError(f"there are {len(texts)} documents but {len(queries)} queries")
        requests = engine_of(self).pooling_inputs.scores(
            list(zip(cycle(queries), texts)), truncate_prompt_tokens, params.use_activation
        )
        return self._pool(requests, lambda values: outputs.ScoringOutput(*values), use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return engine_of(self).tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what a call without sampling_params uses: the model's generation_config.json."""
        return SamplingParams(**engine_of(self).inputs.model_defaults)

    def reset_prefix_cache(self) -> bool:
        client_of(self).lock.run(engine_of(self).reset_prefix_cache)
        return True

    def get_metrics(self) -> list[outputs.Metric]:
        values = engine_of(self).metrics()
        return [outputs.Metric(f"forerun:{name}", value) for name, value in values.items()]

    def close(self) -> None:
        """Frees the weights, cache and threads, once any open stream has ended."""
        client, self._client = self._client, None
        if client:
            client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pool(
        self,
        requests: list[Request],
        output_of: Callable[[list[float]], outputs.Pooled],
        progress: bool,
    ) -> list[outputs.PoolingRequestOutput[outputs.Pooled]]:
        client_of(self).run(requests, bool(progress))
        results = []
        for each in requests:
            output, cached = output_of(each.pooled().tolist()), each.num_cached_tokens or 0
            results.append(
                outputs.PoolingRequestOutput(each.id, output, each.prompt.tokens, cached)
            )
        return results

    def _run(
        self, prompts: list[Any], given: ParamsInput, lora_request: LoRAInput, progress: bool
    ) -> list[outputs.RequestOutput]:
        engine, inputs, caller = engine_of(self), engine_of(self).inputs, object()
        given = self.get_default_sampling_params() if given is None else given
        all_params = _for_each(prompts, given, "sampling_params")
        loras = _for_each(prompts, lora_request, "lora_request")
        requests, checked, adapters = [], {}, {}
        for index, (prompt, params, lora) in enumerate(
            zip(prompts, all_params, loras, strict=True)
        ):
            try:
                if id(params) not in checked:
                    checked[id(params)] = inputs.check(params)
                if id(lora) not in adapters:
                    adapters[id(lora)] = inputs.adapters.of(lora)
                adapter = adapters[id(lora)]
                request = engine.request(prompt, checked[id(params)], caller, adapter=adapter)
                requests.append(request)
            except ValueError as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {index}: {error}",)
                raise
        return client_of(self).run(requests, bool(progress))


def client_of(llm: LLM) -> BlockingClient:
    if llm._client is None:
        raise RuntimeError("this LLM is closed")
    return llm._client


def engine_of(llm: LLM) -> Engine:
    """Returns the engine behind an LLM, for Forerun's own commands. It is not public."""
    return client_of(llm).engine


def _pooling_params(
    given: object, vllm_arguments: Mapping[str, Any], takes_dimensions: bool = False
) -> PoolingParams:
    check_vllm_arguments(vllm_arguments, CALL_ARGUMENTS)
    params = PoolingParams() if given is None else given
    if not isinstance(params, PoolingParams):
        raise ValueError(f"pooling_params must be a PoolingParams, got {given!r:.80}")
    if params.dimensions is not None and not takes_dimensions:
        raise ValueError("dimensions is only for embeddings")
    return params


def _listed(given: PromptInput | Iterable[PromptInput]) -> list[Any]:
    is_one = isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def _for_each(prompts: list[Any], given: Any, name: str) -> Sequence[Any]:
    """Returns a value for each prompt, from a list of those or from one for all."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise ValueError(f"there are {len(prompts)} prompts but {len(given)} {name}")
    return given
