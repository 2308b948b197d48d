"""Adds the flags that exist only so that vLLM's command lines run. --help leaves them out."""

import argparse
from typing import Any

from forerun.cli.flags import json_object
from forerun.cli.parser import Parser
from forerun.config.vllm_arguments import (
    ENGINE_ARGUMENTS,
    SERVER_ARGUMENTS,
    Table,
    check_vllm_arguments,
)

PREFIX = "vllm_"  # It keeps their values apart from those of the command's own flags.
OPTIONS_BY_KIND: dict[type, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    dict: {"type": json_object},
    list: {"nargs": "+"},
}


def _table(command: str) -> Table:
    return {**ENGINE_ARGUMENTS, **SERVER_ARGUMENTS} if command == "serve" else ENGINE_ARGUMENTS


def add(parser: Parser, command: str) -> None:
    """Adds vLLM's flags to a command that runs a model, wherever it has no such flag of its own."""
    if not parser.has_flag("--tensor-parallel-size"):
        return
    group = parser.add_argument_group()
    for name, argument in _table(command).items():
        flag = "--" + name.replace("_", "-")
        if not parser.has_flag(flag):
            options = OPTIONS_BY_KIND.get(argument.kind, {"type": argument.kind})
            group.add_argument(flag, dest=PREFIX + name, help=argparse.SUPPRESS, **options)


def check(args: argparse.Namespace, command: str) -> None:
    """Refuses the values that could change an answer, by the rules that `LLM` applies."""
    table = _table(command)
    check_vllm_arguments({name: getattr(args, PREFIX + name, None) for name in table}, table)
