"""Defines the parameters of sampling, beam search and pooling that a request carries."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from typing import Any

from forerun.config.vllm_arguments import POOLING_ARGUMENTS, SAMPLING_ARGUMENTS, accepting
from forerun.errors import ParameterError, check_flag, check_float, check_int
from forerun.sampling.structured import StructuredOutputsParams, read_structured_outputs

GREEDY_BELOW = 1e-5


class RequestOutputKind(Enum):
    """Says what each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # There is one output, at the end.


def _items(name: str, values: object) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise ParameterError(f"{name} must be a list, got {values!r}", name)
    return list(values)


def _token_ids(name: str, values: object) -> list[int]:
    return [check_int(f"each of {name}", value, 0) for value in _items(name, values)]


def _strings(name: str, values: object) -> list[str]:
    strings = [values] if isinstance(values, str) else _items(name, values)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise ParameterError(
                f"each of {name} must be a string that is not empty, got {string!r}", name
            )
    return strings


def _biases(values: object) -> dict[int, float]:
    if not isinstance(values, Mapping):
        raise ParameterError(
            f"logit_bias must map token ids to numbers, got {values!r}", "logit_bias"
        )
    biases = {}
    for key, bias in values.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys
        clamped = min(max(check_float("each value of logit_bias", bias), -100.0), 100.0)
        biases[check_int("each key of logit_bias", token, 0)] = clamped
    return biases


@accepting(SAMPLING_ARGUMENTS)
@dataclass(kw_only=True)
class SamplingParams:
    """Holds a request's sampling parameters. docs/api.md describes each field.

    A bad value raises a ValueError that names it.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = -1
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    spaces_between_special_tokens: bool = True  # As in vLLM, no effect with a tokenizer.json.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_numbers()
        if not isinstance(self.output_kind, RequestOutputKind):
            raise ParameterError(
                f"output_kind must be a RequestOutputKind, got {self.output_kind!r:.80}",
                "output_kind",
            )
        for name in (
            "ignore_eos",
            "include_stop_str_in_output",
            "skip_special_tokens",
            "detokenize",
        ):
            setattr(self, name, check_flag(name, getattr(self, name)))
        for name, check in (
            ("stop", _strings),
            ("bad_words", _strings),
            ("stop_token_ids", _token_ids),
        ):
            value = getattr(self, name)
            setattr(self, name, [] if value is None else check(name, value))
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise ParameterError(
                    "allowed_token_ids must be None or hold at least one id", "allowed_token_ids"
                )
        if self.stop and not self.detokenize:
            raise ParameterError("stop strings need detokenize=True", "stop")
        if self.n > 1 and self.temperature < GREEDY_BELOW:
            raise ParameterError(f"n must be 1 when temperature is 0, got {self.n}", "n")
        if self.structured_outputs is not None:
            self.structured_outputs = read_structured_outputs(self.structured_outputs)

    def _check_numbers(self) -> None:
        self.n = check_int("n", self.n, 1, 16384)
        self.temperature = check_float("temperature", self.temperature, 0)
        self.top_p = check_float("top_p", self.top_p, 0, 1, above=True)
        self.top_k = check_int("top_k", self.top_k, -1)
        self.min_p = check_float("min_p", self.min_p, 0, 1)
        self.presence_penalty = check_float("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check_float("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = check_float(
            "repetition_penalty", self.repetition_penalty, 1e-6, 1e6
        )
        self.repeat_last_n = check_int("repeat_last_n", self.repeat_last_n, -1)
        optional = {
            "seed": (-(1 << 63), (1 << 64) - 1),
            "max_tokens": (1, None),
            "logprobs": (-1, None),
            "prompt_logprobs": (-1, None),
        }
        for name, (least, most) in optional.items():
            if getattr(self, name) is not None:
                setattr(self, name, check_int(name, getattr(self, name), least, most))
        self.min_tokens = check_int("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ParameterError(
                f"min_tokens must be at most max_tokens ({self.max_tokens}), got {self.min_tokens}",
                "min_tokens",
            )

    def clone(self) -> "SamplingParams":
        """Returns an independent copy, checked anew."""
        return replace(self)


@dataclass
class BeamSearchParams:
    """These are the settings of a beam search. docs/api.md describes each field."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # vLLM has it; only 0 is supported.
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    _: KW_ONLY
    min_tokens: int = 0

    def __post_init__(self) -> None:
        self.temperature = check_float("temperature", self.temperature, 0, 0)
        self.beam_width = check_int("beam_width", self.beam_width, 1, 16384)
        self.max_tokens = check_int("max_tokens", self.max_tokens, 1)
        self.ignore_eos = check_flag("ignore_eos", self.ignore_eos)
        self.length_penalty = check_float("length_penalty", self.length_penalty, -32, 32)
        self.include_stop_str_in_output = check_flag(
            "include_stop_str_in_output", self.include_stop_str_in_output
        )
        self.min_tokens = check_int("min_tokens", self.min_tokens, 0, self.max_tokens)


@accepting(POOLING_ARGUMENTS)
@dataclass
class PoolingParams:
    """These are the settings of an embedding, a score or a classification."""

    use_activation: bool | None = None  # None leaves it to the model.
    dimensions: int | None = None

    def __post_init__(self) -> None:
        if self.use_activation is not None:
            self.use_activation = check_flag("use_activation", self.use_activation)
        if self.dimensions is not None:
            self.dimensions = check_int("dimensions", self.dimensions, 1)
