"""Parses flags in the spellings that vLLM takes."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from forerun.config.flags import has_flag, json_object, json_object_or_level

__all__ = ["FlexibleArgumentParser"]
VLLM_SPELLINGS = {
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
}
# vLLM can give one key of a flag's JSON value, as in `--attention-config.backend=FLASH_ATTN`.
DOTTED_KEY = re.compile(r"(?P<flag>--?[\w-]+)\.(?P<key>[\w-]+)(=(?P<value>.*))?", re.DOTALL)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Extends argparse's parser with underscores for dashes, and JSON values given key by key."""

    _spellings = VLLM_SPELLINGS

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self._normalized(sys.argv[1:] if args is None else args)
        return super().parse_known_args(words, namespace)

    def _normalized(self, args: Sequence[str]) -> list[str]:
        """Brings the words before any `--` into the parser's own spelling."""
        end = args.index("--") if "--" in args else len(args)
        return [*self._with_keys_as_json(list(map(self._respelt, args[:end]))), *args[end:]]

    def _respelt(self, word: str) -> str:
        if re.fullmatch(r"-O\d", word) and has_flag(self, "--optimization-level"):
            word = f"-O={word[2]}"  # vLLM takes its level as a compiler does.
        flag, equals, value = word.partition("=")
        dashed = flag.replace("_", "-")
        for spelling in (flag, dashed, self._spellings.get(dashed, "")):
            if has_flag(self, spelling):
                return spelling + equals + value
        return word

    def _with_keys_as_json(self, words: list[str]) -> list[str]:
        """Gathers each flag's dotted keys into one JSON object."""
        kept: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        remaining = iter(words)
        for word in remaining:
            dotted = DOTTED_KEY.fullmatch(word)
            flag = self._respelt(dotted["flag"]) if dotted else ""
            if not dotted or not self._takes_json(flag):
                kept.append(word)
                continue
            value = next(remaining, None) if dotted["value"] is None else dotted["value"]
            if value is None or value.startswith("--"):
                self.error(f"{word} needs a value")
            if any(other.partition("=")[0] == flag for other in words):
                self.error(f"give {flag} as JSON or key by key, not both")
            objects.setdefault(flag, {})[dotted["key"].replace("-", "_")] = _json_or_text(value)
        return kept + [f"{flag}={json.dumps(keys)}" for flag, keys in objects.items()]

    def _takes_json(self, flag: str) -> bool:
        action = self._option_string_actions.get(flag)
        return action is not None and action.type in (json_object, json_object_or_level)


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (json.JSONDecodeError, RecursionError):
        return value
