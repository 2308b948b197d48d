"""Forerun runs language models. The names in `__all__` are public; all modules are internal."""

from forerun.async_llm import AsyncLLM, AsyncLLMEngine
from forerun.config.arguments import AsyncEngineArgs, EngineArgs
from forerun.llm import LLM
from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.prompts import LoRARequest, TextPrompt, TokensPrompt
from forerun.sampling.params import (
    BeamSearchParams,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
)
from forerun.sampling.structured import StructuredOutputsParams

__version__ = "0.2.0"
__all__ = [
    "LLM", "AsyncEngineArgs", "AsyncLLM", "AsyncLLMEngine", "BeamSearchParams", "CompletionOutput",
    "EngineArgs", "LoRARequest", "Logprob", "PoolingParams", "RequestOutput", "RequestOutputKind",
    "SamplingParams", "StructuredOutputsParams", "TextPrompt", "TokensPrompt",
]  # fmt: skip
