"""Parses the command line, and turns a failure into one line and a status."""

import argparse
import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from forerun import __version__
from forerun.backends.recorder import TRACE_OPENING, Recorder
from forerun.cli import vllm_flags
from forerun.cli.flags import model_arguments
from forerun.cli.parser import Parser
from forerun.cli.terminal import LogFormatter, print_err
from forerun.errors import logger
from forerun.files import check_output
from forerun.llm import LLM
from forerun.parallel.launcher import launched
from forerun.parallel.world import import_mpi
from forerun.system import system

# Each command is the module of its name, which has `add_flags` and `run`.
NAMES = """generate chat embed serve launch pull list rm info cache bench compare quantize
train-speculator check-device"""
COMMANDS = {name: import_module(f"forerun.cli.{name.replace('-', '_')}") for name in NAMES.split()}
ALIASES = {"run": "chat", "ls": "list"}  # Ollama's names


def build_parser() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(prog="forerun", description="Runs language models, fast and exactly.")
    parser.add_argument("--version", action="version", version=f"forerun {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, module in COMMANDS.items():
        summary = module.__doc__
        others = [alias for alias, meant in ALIASES.items() if meant == name]
        commands[name] = subparsers.add_parser(
            name, aliases=others, help=summary, description=summary
        )
        module.add_flags(commands[name])
    return parser, commands


@contextmanager
def _profiling(path: Path | None) -> Iterator[Recorder | None]:
    if path is None:
        yield None
        return
    check_output(path, own_mark=TRACE_OPENING)
    recorder = Recorder()
    try:
        yield recorder
    finally:  # What ran before Ctrl-C is worth seeing too.
        if summary := recorder.finish(path):
            print(summary, file=sys.stderr)
        elif not sys.exception():
            print(f"No step ran in this process, so {path} is not written.", file=sys.stderr)


def _follow(command: str, args: argparse.Namespace) -> int:
    """Runs a later rank under a launcher, which holds a part of the model while the first rank runs
    the command.
    """
    if command in ("serve", "train-speculator"):  # The first rank needs them to drain or save.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if "tensor_parallel_size" in args and command != "info" and args.tensor_parallel_size != 1:
        LLM(**model_arguments(args))  # It ends this process.
    return 0


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter("%(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logger.setLevel(logging.INFO)


def _cause(error: Exception) -> str:
    """Returns the error's message. When an allocation fails, that is empty or says too little."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        detail = f" ({error})" if str(error) else ""
        return (
            f"memory ran out{detail}. Shorten the longest input, lower --max-model-len, "
            "--max-num-seqs or --kv-cache-memory-bytes, or quantize with -q"
        )
    return str(error) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    system.prepare_console()
    words = list(sys.argv[1:] if argv is None else argv)
    words[:1] = [ALIASES.get(word, word) for word in words[:1]]
    parser, commands = build_parser()
    if not words or words[0] not in commands:
        parser.parse_args(words or ["--help"])  # Prints help, the version or an error, and exits.
    vllm_flags.add(commands[words[0]], words[0])
    # Only this kind of parsing lets a prompt follow the flags, and it cannot have subcommands.
    args = commands[words[0]].parse_intermixed_args(words[1:])
    paths = {name: value for name, value in vars(args).items() if isinstance(value, Path)}
    vars(args).update({name: system.any_length(path) for name, path in paths.items()})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model writes any character.
    _start_logging()
    try:
        if launched()[1] and not getattr(args, "data_parallel", False):
            return _follow(words[0], args)
        vllm_flags.check(args, words[0])
        with _profiling(getattr(args, "profile", None)) as args.recorder:
            status: int = COMMANDS[words[0]].run(args)
        return status
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError, MemoryError) as error:
        if system.is_reader_gone(error):
            # The reader has all it wants. Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if os.environ.get("FORERUN_TRACEBACK"):
            raise
        print_err(f"forerun: error: {_cause(error)}")
        if launched()[0] > 1 and "mpi4py.MPI" not in sys.modules and "tensor_parallel_size" in args:
            # A launcher takes no note of a rank that never joined.
            with suppress(ImportError, ValueError):
                import_mpi().COMM_WORLD.Abort(1)
        return 1
