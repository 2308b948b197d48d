"""List the models that have been downloaded."""

import argparse
from datetime import date
from pathlib import Path

from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.downloaded import downloads
from forerun.cli import flags
from forerun.cli.terminal import print_err, print_out
from forerun.machine import format_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    help = flags.MODEL_FLAGS["download_dir"][1]
    parser.add_argument("--download-dir", type=flags.path, metavar="DIR", help=help)


def cache_of(args: argparse.Namespace) -> Path:
    return HubAccess(args.download_dir).cache()


def run(args: argparse.Namespace) -> int:
    found = downloads(cache_of(args))
    for name, size, modified, is_unfinished in found:
        note = "  (has an unfinished download)" if is_unfinished else ""
        print_out(f"{format_bytes(size):>9}  {date.fromtimestamp(modified)}  {name}{note}")
    if not found:
        print_err(f"{cache_of(args)} has no models; `forerun pull MODEL` downloads one")
    return 0
