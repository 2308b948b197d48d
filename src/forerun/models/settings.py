"""Typed reading of a model's config, with errors that name the key."""

from collections.abc import Collection, Mapping
from typing import Any

from forerun.errors import ModelError, check_flag, check_float, check_int

LARGEST_SIZE = 1 << 24  # What the native core takes for any width or position.


class Settings:
    """A key that is null counts as absent. Without a default, a key is required."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values, self.source = values, source

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        return check_int(self._label(key), self._required(key, default), 1, most)

    def number(self, key: str, default: float | None = None) -> float:
        return check_float(self._label(key), self._required(key, default), 0, 1e30, above=True)

    def flag(self, key: str, default: bool) -> bool:
        return check_flag(self._label(key), self.get(key, default))

    def choice(self, key: str, choices: Collection[Any], default: Any) -> Any:
        value = self.get(key, default)
        if value not in list(choices):
            supported = ", ".join(map(repr, choices))
            raise self.error(f"{key}={value!r} is not supported (supported: {supported})")
        return value

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise self.error(f"{key} must be an object, got {values!r}")
        return Settings(values, f"{self.source}: {key}")

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.source}: {problem}")

    def _label(self, key: str) -> str:
        return f"{self.source}: {key}"

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise self.error(f"{key} is missing")
        return value
