"""Runs `generate` or `embed` as a batch job, with --input and --output."""

import argparse

from forerun.backends.choice import chosen_platform
from forerun.batch.embeddings import INPUT_COLUMNS
from forerun.batch.entries import JobSettings
from forerun.batch.job import run_job
from forerun.capabilities import Capability
from forerun.cli import flags
from forerun.cli.terminal import print_err
from forerun.config.arguments import EngineArgs, checked
from forerun.engine import Engine
from forerun.parallel.launcher import launched
from forerun.parallel.world import World
from forerun.prompt_files import PROMPT_COLUMNS


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batch job").add_argument
    add("--input", type=flags.path, metavar="FILE", help="prompts, as text, JSON Lines or CSV")
    add("--output", type=flags.path, metavar="FILE", help="JSON Lines; the same command resumes")
    add("--data-parallel", action="store_true", help="under mpiexec, share the rows among ranks")


def run(args: argparse.Namespace) -> int:
    """Runs `generate` on a file. A model that embeds gives embeddings."""
    if args.prompt is not None or args.num_beams:
        raise ValueError("a batch job takes neither a PROMPT nor --num-beams")
    sampling = flags.given(args, flags.SAMPLING_FLAGS)
    seed, is_chat = sampling.pop("seed", 0), args.chat or bool(flags.given(args, flags.CHAT_FLAGS))
    settings = JobSettings(sampling, seed, is_chat, args.system, args.chat_template_kwargs)
    return run_with(args, settings)


def run_with(
    args: argparse.Namespace, settings: JobSettings, capability: Capability | None = None
) -> int:
    if not (args.input and args.output):
        raise ValueError("a batch job needs both --input and --output")
    world = None
    if args.data_parallel:
        if (args.tensor_parallel_size or 1) > 1:
            raise ValueError("--data-parallel and --tensor-parallel-size do not combine")
        args.tensor_parallel_size = 1
        if launched()[0] > 1:
            world = World()
            args.num_threads = world.take_cores(args.num_threads)

    def load() -> Engine:
        if world:
            config = checked(EngineArgs(args.model, backend=args.backend, device=args.device))
            platform = chosen_platform(config, world.local_rank)
            args.device = args.device if platform.is_on_host else platform.device
        engine = flags.load_engine(args, "auto", capability=capability)
        if engine.model.capability is not Capability.EMBED:
            engine.inputs.require(Capability.GENERATE)
        return engine

    columns = INPUT_COLUMNS if capability is Capability.EMBED else PROMPT_COLUMNS
    results = run_job(load, args.input, args.output, settings, world, columns)
    if results is None:  # The first rank reports.
        return 0
    failed = f', of which {results.failures} have an "error"' if results.failures else ""
    print_err(f"{args.output} has {results.count} rows{failed}.")
    if results.failures < results.count:
        return 0
    print_err(f"forerun: error: every row has failed, the first with: {results.first_error}")
    return 1
