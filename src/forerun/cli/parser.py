"""Parses a command's words, also as they are spelt for other engines."""

import argparse
import json
import re
import sys
from typing import Any, NoReturn

from forerun.cli.flags import json_object, json_object_or_level
from forerun.cli.terminal import escaped

# These spellings of transformers, vLLM and llama.cpp mean the same as a flag of ours.
OTHER_SPELLINGS = {
    "--max-new-tokens": "--max-tokens",
    "--min-new-tokens": "--min-tokens",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--spec-method": "--spec-decode",
    "--spec-model": "--draft-model",
    "--spec-tokens": "--spec-length",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
    "-t": "--num-threads",
    "--threads": "--num-threads",
}
# These flags of llama.cpp are refused with the name of their nearest match. Left to argparse,
# some would be read as a flag of ours with its value attached, such as -np as `-n p`.
LLAMA_CPP_FLAGS = {
    "MODEL": ("-m", "-hf", "--hf-repo"),
    "PROMPT": ("-p", "--prompt"),
    "standard input": ("-f", "--file"),
    "--device": ("-ngl", "--gpu-layers", "--n-gpu-layers", "-dev"),
    "--draft-model": ("-md", "--model-draft"),
    "--max-model-len": ("-c", "--ctx-size"),
    "--max-num-batched-tokens": ("-b", "-ub", "--batch-size", "--ubatch-size"),
    "--max-num-seqs": ("-np", "--parallel"),
    "--max-tokens": ("--predict", "--n-predict"),
    "--num-threads": ("-tb", "--threads-batch"),
    "--repetition-penalty": ("--repeat-penalty",),
    "--seed": ("-s",),
    "--stop": ("-r", "--reverse-prompt"),
    "--system": ("-sys", "--system-prompt"),
    "--temperature": ("--temp",),
    "--tensor-parallel-size": ("-ts", "--tensor-split"),
}
# vLLM can give one key of a flag's JSON value, as in `--attention-config.backend=FLASH_ATTN`.
DOTTED_KEY = re.compile(r"(?P<flag>--?[\w-]+)\.(?P<key>[\w-]+)(=(?P<value>.*))?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Extends argparse's parser with other engines' spellings and errors of one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag begins the same way.
        super().__init__(**options, allow_abbrev=False)

    def has_flag(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Brings the words before any `--` into our own spelling, then parses them all."""
        end = args.index("--") if "--" in args else len(args)
        words = _join_custom_ops([_dashed(word) for word in args[:end]])
        words = self._with_keys_as_json([self._respelt(word) for word in words])
        if any(action.dest == "model" for action in self._actions):
            words = _with_model_first(words)
        return super().parse_intermixed_args(words + args[end:], namespace)

    def error(self, message: str) -> NoReturn:
        line = f"forerun: error: {message} (see `{self.prog} --help`)\n"
        self.exit(2, escaped(line, sys.stderr))

    def _respelt(self, word: str) -> str:
        if re.fullmatch(r"-O\d", word):  # vLLM takes its level as a compiler does.
            word = f"-O={word[2]}"
        flag, equals, value = word.partition("=")
        is_prose = " " in word and flag not in OTHER_SPELLINGS
        if self.has_flag(flag) or is_prose:
            return word
        if self.has_flag(OTHER_SPELLINGS.get(flag, "")):
            return OTHER_SPELLINGS[flag] + equals + value
        for ours, theirs in LLAMA_CPP_FLAGS.items():
            if flag in theirs:
                self.error(f"{flag} is llama.cpp's flag; the nearest here is {ours}")
        return word

    def _with_keys_as_json(self, words: list[str]) -> list[str]:
        """Gathers each flag's dotted keys into one JSON object."""
        kept: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        remaining = iter(words)
        for word in remaining:
            dotted = DOTTED_KEY.fullmatch(word)
            flag = self._respelt(_dashed(dotted["flag"])) if dotted else ""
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


def _dashed(word: str) -> str:
    """Takes underscores in a flag's name for dashes."""
    return re.sub(r"^--[\w-]+(?==|$)", lambda match: match[0].replace("_", "-"), word)


def _join_custom_ops(words: list[str]) -> list[str]:
    """Joins the words of --custom-ops' value, since argparse would take -RMSNorm for a flag."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--custom-ops"] and not word.startswith("--"):
            joined[-1] += f"={word}"
        elif "".join(joined[-1:]).startswith("--custom-ops=") and re.fullmatch(
            r"[+-][A-Za-z]\w\w+|all|none", word
        ):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _with_model_first(words: list[str]) -> list[str]:
    """Turns vLLM's `--model M` into the first positional argument, which is MODEL."""
    for index, word in enumerate(words):
        before, after = words[:index], words[index + 1 :]
        if word.startswith("--model="):
            return [word.removeprefix("--model="), *before, *after]
        if word == "--model" and after and not after[0].startswith("-"):
            return [after[0], *before, *after[1:]]
    return words
