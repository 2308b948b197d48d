"""Parses a command's words, also as they are spelt for other engines."""

import re
import sys
from typing import Any, NoReturn

from forerun.cli.terminal import escaped
from forerun.config.flags import has_flag
from forerun.utils.argparse_utils import VLLM_SPELLINGS, FlexibleArgumentParser

# These spellings of transformers, vLLM and llama.cpp mean the same as a flag of ours.
OTHER_SPELLINGS = {
    **VLLM_SPELLINGS,
    "--max-new-tokens": "--max-tokens",
    "--min-new-tokens": "--min-tokens",
    "--spec-method": "--spec-decode",
    "--spec-model": "--draft-model",
    "--spec-tokens": "--spec-length",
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


class Parser(FlexibleArgumentParser):
    """Parses a command, with other engines' spellings and errors of one line."""

    _spellings = OTHER_SPELLINGS

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag begins the same way.
        super().__init__(**options, allow_abbrev=False)

    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Brings the words before any `--` into our own spelling, then parses them all."""
        end = args.index("--") if "--" in args else len(args)
        words = _join_custom_ops(self._normalized(args[:end]))
        self._refuse_llama_cpp_flags(words)
        if any(action.dest == "model" and not action.option_strings for action in self._actions):
            words = _with_model_first(words)
        if self.get_default("passed_on") is not None:  # The rest belongs to another program.
            parsed = super().parse_intermixed_args(words, namespace)
            parsed.passed_on = args[end + 1 :]
            return parsed
        return super().parse_intermixed_args(words + args[end:], namespace)

    def error(self, message: str) -> NoReturn:
        line = f"forerun: error: {message} (see `{self.prog} --help`)\n"
        self.exit(2, escaped(line, sys.stderr))

    def _refuse_llama_cpp_flags(self, words: list[str]) -> None:
        for word in words:
            flag = word.partition("=")[0].replace("_", "-")
            for ours, theirs in LLAMA_CPP_FLAGS.items():
                is_prose = " " in word
                if flag in theirs and not is_prose and not has_flag(self, flag):
                    self.error(f"{flag} is llama.cpp's flag; the nearest here is {ours}")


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
