"""Defines the kinds of error that callers tell apart, and the checks that raise them."""

import importlib
import logging
import math
import numbers
from collections.abc import Collection
from typing import Any

logger = logging.getLogger("forerun")


class ModelError(ValueError):
    """A model cannot be found, read or run. The message says why."""


class ParameterError(ValueError):
    """A value cannot be used. `param` is its name as the caller spells it, if it has one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(ParameterError):
    """A prompt leaves no room for output within max_model_len."""


class LogitsError(ValueError):
    """The model's logits are not finite, which is no fault of the request."""


class EngineError(RuntimeError):
    """A step failed, or the engine was shut down, before a request had its answer."""


def _refusal(label: str, problem: str) -> ParameterError:
    """Returns the error for a bad value. `label` ends with the parameter's name, as "each of stop"
    does.
    """
    return ParameterError(f"{label} must be {problem}", label.rpartition(" ")[2])


def check_int(name: str, value: object, least: int, most: int | None = None) -> int:
    """Returns `value` as a plain int; NumPy's integers are welcome, booleans are not."""
    if type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool)):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise _refusal(name, f"an integer {allowed}, got {value!r:.80}")


def check_float(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf, *, above: bool = False
) -> float:
    """Returns `value` as a finite float. With `above`, `least` itself is not allowed."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and abs(value) < 1e300:
        number = float(value)
        if (number > least if above else number >= least) and number <= most:
            return number
    opening = "(" if above or least == -math.inf else "["
    closing = ")" if most == math.inf else "]"
    if is_number and most == math.inf and value >= 1e300:
        most = 1e300
    allowed = f"{opening}{least:g}, {most:g}{closing}"
    raise _refusal(name, f"a number in {allowed}, got {value!r:.80}")


def check_flag(name: str, value: object) -> bool:
    if value in (True, False):
        return bool(value)
    raise _refusal(name, f"True or False, got {value!r:.80}")


def missing_extra(name: str, extra: str) -> ImportError:
    """Returns the error that asks for an extra. pip then fetches only what the extra adds."""
    return ImportError(f"{name} is needed: run `pip install 'forerun[{extra}]'`")


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(error.name or module, extra) from None


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Returns the choice that `value` spells, in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise _refusal(name, f"one of {', '.join(choices)}, got {value!r:.80}")
