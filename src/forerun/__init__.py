"""Forerun runs language models. The names in `__all__` are public; all modules are internal."""

from forerun.llm import LLM
from forerun.outputs import CompletionOutput, Logprob, RequestOutput
from forerun.sampling.params import BeamSearchParams, SamplingParams
from forerun.sampling.structured import StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BeamSearchParams",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
