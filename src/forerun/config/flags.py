"""Reads the values of flags, and adds tables of flags to a parser."""

import argparse
import json
import os
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

# This maps a flag's name to its parser (`bool` for a switch, `list` for a repeated flag) and help.
Flags = Mapping[str, tuple[Callable[[str], Any], str]]
SHORT_FLAGS = {"quantization": ["-q"], "n": ["-n"], "tensor_parallel_size": ["-tp", "--tp"]}
SHORT_FLAGS |= {"n_gpu_layers": ["-ngl"], "n_cpu_moe": ["-ncmoe"], "cpu_moe": ["-cmoe"]}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a JSON object")
    return value


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in re.split(r"[,\s]+", text.strip("[] "))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a list such as 20,65") from None


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not an integer of at least 1")
    return int(text)


def size(text: str) -> int:
    """Reads an integer that may have vLLM's suffixes: 8k is 8,000, and 8K is 8,192."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text.strip()):
        number, suffix = filter(None, match.groups())
        base = 1000 if suffix.islower() else 1024
        return int(Fraction(number) * base ** ("kmgt".index(suffix.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        message = f"{text!r:.80} is not a number such as 8000, 8k (8,000) or 8K (8,192)"
        raise argparse.ArgumentTypeError(message) from None


def size_or_auto(text: str) -> int:
    """Reads auto as -1, which is vLLM's way to ask for whatever fits."""
    return -1 if text.strip().lower() == "auto" else size(text)


def layer_count(text: str) -> int:
    """Reads llama.cpp's auto and all as -1, which sets no limit."""
    return -1 if text.strip().lower() in ("auto", "all") else size(text)


def json_object_or_pairs(text: str) -> dict[str, Any]:
    """Reads JSON, or vLLM's earlier image=2,video=0."""
    if re.fullmatch(r"(\w+=\d+,?)+", text):
        return {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", text)}
    return json_object(text)


def json_object_or_level(text: str) -> dict[str, Any]:
    return {"level": int(text)} if text.isdecimal() else json_object(text)


def add_group(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, description) in flags.items():
        options: dict[str, Any] = {"type": kind, "metavar": name.rpartition("_")[2].upper()}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is list:
            options = {"action": "append", "metavar": "FILE" if name == "image" else "TEXT"}
        elif name == "hf_token":  # As in vLLM, the bare flag asks for the saved token.
            options |= {"nargs": "?", "const": True}
        spellings = [*SHORT_FLAGS.get(name, []), flag_of(name)]
        group.add_argument(*spellings, dest=name, help=description, **options)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def has_flag(parser: argparse.ArgumentParser, flag: str) -> bool:
    return flag in parser._option_string_actions
