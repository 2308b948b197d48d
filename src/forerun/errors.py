"""Errors that are the input's fault, and the checks that raise them."""

import importlib
import math
import numbers
from collections.abc import Collection
from typing import Any


class ModelError(ValueError):
    """A model cannot be found, read or run. The message says why."""


def check_int(name: str, value: object, least: int, most: int | None = None) -> int:
    """Returns `value` as a plain int; NumPy's integers are welcome, booleans are not."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise ValueError(f"{name} must be an integer {allowed}, got {value!r:.80}")


def check_float(
    name: str,
    value: Any,
    least: float = -math.inf,
    most: float = math.inf,
    *,
    above: bool = False,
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
    raise ValueError(f"{name} must be a number in {allowed}, got {value!r:.80}")


def check_flag(name: str, value: object) -> bool:
    if value in (True, False):
        return bool(value)
    raise ValueError(f"{name} must be True or False, got {value!r:.80}")


def missing_extra(name: str, extra: str) -> ImportError:
    """Forerun is installed, so pip fetches only what the extra adds."""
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
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r:.80}")
