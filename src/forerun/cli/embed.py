"""Print the embeddings of texts, or write those of a whole file."""

import argparse
import json

from forerun.batch.entries import JobSettings
from forerun.capabilities import Capability
from forerun.cli import batch, flags

EMBEDDING_FLAGS: flags.Flags = {
    "truncate_prompt_tokens": (int, "cut a longer text to this length, or with -1 to what fits"),
    "dimensions": (int, "cut each vector to this length, for a model that is trained for that"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_group(parser, "profiling", flags.PROFILE_FLAGS)
    parser.add_argument("texts", metavar="TEXT", nargs="*", help="each gets a line of JSON")
    flags.add_group(parser, "embedding", EMBEDDING_FLAGS)
    batch.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    options = flags.given(args, EMBEDDING_FLAGS)
    if bool(args.texts) == bool(args.input or args.output or args.data_parallel):
        raise ValueError("give either texts after the model, or --input and --output")
    if not args.texts:
        return batch.run_with(args, JobSettings(options, 0, False, None, None), Capability.EMBED)
    for result in flags.load_llm(args, capability=Capability.EMBED).embed(args.texts, **options):
        print(json.dumps(result.outputs.embedding))
    return 0
