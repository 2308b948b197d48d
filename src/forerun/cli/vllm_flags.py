"""Adds the flags that exist only so that vLLM's command lines run."""

import argparse

from forerun.config.flags import has_flag
from forerun.config.vllm_arguments import (
    ENGINE_ARGUMENTS,
    SERVER_ARGUMENTS,
    Table,
    add_vllm_flags,
    check_vllm_arguments,
)

PREFIX = "vllm_"  # It keeps their values apart from those of the command's own flags.


def _table(command: str) -> Table:
    return {**ENGINE_ARGUMENTS, **SERVER_ARGUMENTS} if command == "serve" else ENGINE_ARGUMENTS


def add(parser: argparse.ArgumentParser, command: str) -> None:
    """Adds vLLM's flags to a command that runs a model."""
    if has_flag(parser, "--tensor-parallel-size"):
        add_vllm_flags(parser, _table(command), PREFIX)


def check(args: argparse.Namespace, command: str) -> None:
    """Refuses the values that could change an answer, by the rules that `LLM` applies."""
    table = _table(command)
    check_vllm_arguments({name: getattr(args, PREFIX + name, None) for name in table}, table)
