"""Remove downloaded models, and their files in the weight cache."""

import argparse

from forerun.checkpoints.downloaded import remove
from forerun.cli import list as listing
from forerun.cli.terminal import print_out
from forerun.machine import format_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name that `list` shows")
    listing.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    for name in args.models:
        freed, others = remove(listing.cache_of(args), name)
        print_out(f"removed {name}, and freed {format_bytes(freed)}")
        if others:
            print_out(f"Its folder keeps {others} files that Forerun does not download.")
    return 0
