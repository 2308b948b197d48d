"""Reads a model's config by type, with errors that name the key."""

from collections.abc import Collection, Mapping
from typing import Any

from forerun.errors import ModelError, check_flag, check_float, check_int

LARGEST_SIZE = 1 << 24  # The native core takes no larger width or position.


class ModelConfig:
    """Reads checked values from a model's config.

    A key that is null counts as absent. Without a default, a key is required.
    """

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values, self.source, self.prefix = values, source, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    @property
    def architectures(self) -> list[str]:
        """Returns the names of transformers' classes that the checkpoint was saved from."""
        named = self.get("architectures", [])
        return list(map(str, named if isinstance(named, list) else [named]))

    def size(
        self, key: str, default: int | None = None, most: int = LARGEST_SIZE, least: int = 1
    ) -> int:
        return check_int(self._label(key), self._required(key, default), least, most)

    def number(self, key: str, default: float | None = None) -> float:
        return check_float(self._label(key), self._required(key, default), 1e-30, 1e30)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._required(key, None)
        if not isinstance(values, list) or len(values) != count:
            raise self.error(f"{self.prefix}{key} must be a list of {count} numbers")
        return [check_float(self._label(key), value, 1e-30, 1e30) for value in values]

    def text(self, key: str, default: str | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            raise self.error(f"{self.prefix}{key} must be a string, got {value!r:.80}")
        return value

    def refuse(self, keys: Collection[str]) -> None:
        """Raises if one of these keys is set."""
        for key in keys:
            if self.get(key):
                raise self.error(f"{self.prefix}{key}={self.get(key)!r:.80} is not supported")

    def flag(self, key: str, default: bool) -> bool:
        return check_flag(self._label(key), self.get(key, default))

    def choice(self, key: str, choices: Collection[Any], default: Any) -> Any:
        value = self._required(key, default)
        if value not in list(choices):
            supported = ", ".join(map(repr, choices))
            raise self.error(
                f"{self.prefix}{key}={value!r:.80} is not supported (supported: {supported})"
            )
        return value

    def section(self, key: str) -> "ModelConfig":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise self.error(f"{self.prefix}{key} must be an object, got {values!r}")
        return ModelConfig(values, f"{self.source}: {key}")

    def changed(self, /, **values: Any) -> "ModelConfig":
        """Returns a copy with these values, for a family that has its own names for usual keys."""
        return ModelConfig({**self.values, **values}, self.source, self.prefix)

    def over(self, defaults: Mapping[str, Any]) -> "ModelConfig":
        """Returns a copy that has these values for the keys that it lacks."""
        return self.changed(**{key: self.get(key, value) for key, value in defaults.items()})

    def prefixed(self, prefix: str) -> "ModelConfig":
        """Returns a view of the keys that begin with `prefix`, which go by the rest of the key."""
        return ModelConfig(self.values, self.source, self.prefix + prefix)

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.source}: {problem}")

    def _label(self, key: str) -> str:
        return f"{self.source}: {self.prefix}{key}"

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise self.error(f"{self.prefix}{key} is missing")
        return value
