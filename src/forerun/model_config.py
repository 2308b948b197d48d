"""Reads a model's settings by type, and refuses those that it would otherwise ignore."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from forerun.errors import ModelError, check_flag, check_float, check_int

LARGEST_SIZE = 1 << 24  # The native core takes no larger width or position.
# The lists of keys come from the source of this version. A later one may read further keys.
CHECKED_TRANSFORMERS = 5, 27
# These say how features turn, and stay as they are when an override names another scaling.
ROTATION_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


class ModelConfig:
    """Reads checked values from a model's config.

    A key that is null counts as absent. Without a default, a key is required.
    """

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values, self.source, self.prefix = values, source, prefix
        self.overrides: Mapping[str, Any] = {}  # those of the values that the user has given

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

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelConfig":
        """Returns a copy with the user's `hf_overrides`."""
        result = ModelConfig(_overridden(self.values, overrides), self.source, self.prefix)
        result.overrides = overrides
        return result

    def is_newer(self, key: str, version: tuple[int, int]) -> bool:
        """Says whether a key names a later version of a library than this one."""
        found = re.match(r"(\d{1,9})\.(\d{1,9})", str(self.get(key)))
        return found is not None and (int(found[1]), int(found[2])) > version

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


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces keys, and merges sub-configs. No other spelling of a key is left to hide it."""
    result = dict(values)
    if isinstance(text := values.get("text_config"), Mapping):
        own = ("architectures", "model_type", "quantization_config")
        shared = {
            key: value
            for key, value in overrides.items()
            if key not in own and (key in text or key.startswith("rope_") or key in ROTATION_KEYS)
        }
        result["text_config"] = _overridden(text, shared)
    for key, value in overrides.items():
        old = result.get(key)
        is_nested = key.endswith("_config") and key != "quantization_config"
        if is_nested and isinstance(old, Mapping) and isinstance(value, Mapping):
            result[key] = _overridden(old, value)
        elif key in ("rope_scaling", "rope_parameters"):
            result |= _with_rope(result, {"rope_type": "default"} if value is None else value)
        else:
            result[key] = value
    if rotation := {key: overrides[key] for key in ROTATION_KEYS if key in overrides}:
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(rope := result.get(key), Mapping) and rope:
                is_by_kind = isinstance(rope.get("full_attention"), Mapping)
                wide = (
                    {"full_attention": {**rope["full_attention"], **rotation}} if is_by_kind else {}
                )
                result[key] = {**rope, **(wide or rotation)}
    return result


def _with_rope(values: Mapping[str, Any], given: Any) -> dict[str, Any]:
    """Returns both spellings of the rope settings, after an override in either of them.

    Where each kind of layer has its own settings, a plain override is for the global layers.
    """
    key = "rope_parameters" if values.get("rope_parameters") else "rope_scaling"
    old = values.get(key) or {}
    if not isinstance(given, Mapping) or not isinstance(old, Mapping):
        return {"rope_scaling": given}

    def replaced(rope: Any, new: Any) -> Any:
        if not isinstance(rope, Mapping) or not isinstance(new, Mapping):
            return new
        return {each: rope[each] for each in ROTATION_KEYS if each in rope} | dict(new)

    kinds = {"full_attention", "sliding_attention"}
    if not kinds & {*old, *given}:
        return {"rope_scaling": None, key: replaced(old, given)}
    by_kind = given if kinds & {*given} else {"full_attention": given}
    rope = {kind: old[kind] for kind in sorted(kinds) if kind in old}
    rope |= {kind: replaced(old.get(kind), new) for kind, new in by_kind.items()}
    return {"rope_parameters": rope} | ({"rope_scaling": None} if "full_attention" in rope else {})


class Keys:
    """Lists the keys of one source of settings, by what Forerun does with them."""

    def __init__(
        self,
        *bases: "Keys",
        read: str = "",
        harmless: str = "",
        only: Mapping[str, Collection[Any]] | None = None,
        unsupported: str = "",
    ) -> None:
        """Adds to the lists of the `bases`. Each string holds names with spaces between them.

        A `harmless` key cannot change an answer. `only` has the values that are supported, and an
        `unsupported` key must be off: null, false, zero or empty. A key that is in several lists
        counts as in the first, so a family can add support for one that its base refuses.
        """
        self.read: set[str] = set(read.split()).union(*(each.read for each in bases))
        self.harmless: set[str] = set(harmless.split()).union(*(each.harmless for each in bases))
        self.only: Mapping[str, Collection[Any]] = {
            key: values for each in bases for key, values in each.only.items()
        } | dict(only or {})
        inherited = (each.unsupported for each in bases)
        self.unsupported: set[str] = set(unsupported.split()).union(*inherited)

    def knows(self, key: str) -> bool:
        return any(key in each for each in (self.read, self.harmless, self.only, self.unsupported))

    def heeds(self, key: str) -> bool:
        """Says whether a key's value is used, or at least checked."""
        return key in self.read or (self.knows(key) and key not in self.harmless)

    def check(
        self, config: ModelConfig, suspect: re.Pattern[str] | None = None, remedy: str = ""
    ) -> None:
        """Raises if a key asks for something that would be ignored.

        A key that is in no list is refused if it is on and its name has a match for `suspect`.
        """
        for key, value in config.values.items():
            if value is None or key in self.read or key in self.harmless:
                continue
            if key in self.only:
                is_refused = value not in list(self.only[key])
            else:
                is_refused = bool(value and (self.knows(key) or (suspect and suspect.search(key))))
            if is_refused:
                problem = f"{key:.80}={value!r:.80} is not supported"
                raise config.error(f"{problem}. {remedy}" if remedy else problem)


ANY_KEY = re.compile("")  # As `suspect`, it suits a source in which every key is a setting.
