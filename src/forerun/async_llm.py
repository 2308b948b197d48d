"""Defines `AsyncLLM`, the Python API for asyncio."""

import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from forerun.chat.conversation import Conversation
from forerun.config.arguments import EngineArgs
from forerun.config.vllm_arguments import ASYNC_ARGUMENTS, check_vllm_arguments
from forerun.engine import AllSamples, AsyncClient, Request, joined, load_engine
from forerun.errors import EngineError, ParameterError
from forerun.outputs import RequestOutput
from forerun.prompts import LoRARequest
from forerun.sampling.params import RequestOutputKind, SamplingParams
from forerun.text.chat_template import Message
from forerun.text.tokenizer import Tokenizer


@dataclass
class _Call:
    """Tracks one call of `generate`, which may be aborted while its request is being made."""

    requests: list[Request] = field(default_factory=list)
    is_aborted: bool = False


class AsyncLLM:
    """Runs a loaded model on a thread of its own. Concurrent calls share its batches."""

    def __init__(self, engine_args: EngineArgs) -> None:
        if not isinstance(engine_args, EngineArgs):
            raise TypeError(f"engine_args must be an EngineArgs, got {engine_args!r:.80}")
        self._client: AsyncClient | None = AsyncClient(load_engine(engine_args))
        self._close = weakref.finalize(self, self._client.close)
        self._calls: dict[str, _Call] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: str | Mapping[str, Any] | Conversation,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        **vllm_arguments: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs of the kind that `output_kind` names. Closing it ends the request."""
        import asyncio  # It is slow to import, and a blocking program needs none of it.

        check_vllm_arguments(vllm_arguments, ASYNC_ARGUMENTS)
        client = self._open_client()
        if not isinstance(request_id, str) or request_id in self._calls:
            raise ParameterError(
                f"request_id must be a string that no running request has, got {request_id!r:.80}",
                "request_id",
            )

        def prepare() -> Request:
            inputs = client.engine.inputs
            checked = inputs.check(sampling_params)
            streams = checked.params.output_kind is not RequestOutputKind.FINAL_ONLY
            adapter = inputs.adapters.of(lora_request)
            return client.engine.request(
                prompt, checked, object(), request_id, adapter=adapter, is_streamed=streams
            )

        call = self._calls[request_id] = _Call()
        try:
            request = await asyncio.to_thread(prepare)
            is_cumulative = request.params.output_kind is RequestOutputKind.CUMULATIVE
            samples, so_far = AllSamples(request), None
            stream, call.requests = client.submit([request]), [request]
            if call.is_aborted:
                client.abort(call.requests)
            async for ((_, output),) in stream:
                if is_cumulative:
                    output = so_far = joined(so_far, output) if so_far else samples.filled(output)
                if output.finished:  # Its id is free, even if the caller reads no further.
                    self._forget(request_id, call)
                yield output
        finally:
            client.abort(call.requests)
            self._forget(request_id, call)

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        **chat_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Does as `generate` does, for a conversation with the options of `LLM.chat`."""
        conversation = Conversation.of(messages, **chat_options)
        return self.generate(conversation, sampling_params, request_id, lora_request=lora_request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests, with the finish reason "abort". Unknown ids are ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if (call := self._calls.pop(name, None)) and self._client:
                call.is_aborted = True
                self._client.abort(call.requests)

    async def get_tokenizer(self) -> Tokenizer:
        return self._open_client().engine.tokenizer

    def shutdown(self) -> None:
        """Stops the thread and frees the model. Unfinished requests raise a RuntimeError."""
        self._close()
        self._client = None

    def _forget(self, request_id: str, call: _Call) -> None:
        if self._calls.get(request_id) is call:
            del self._calls[request_id]

    def _open_client(self) -> AsyncClient:
        if self._client is None:
            raise EngineError("the engine has been shut down")
        return self._client


AsyncLLMEngine = AsyncLLM
