"""Remove downloaded models, and their files in the weight cache."""

import argparse

from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.stores import catalog
from forerun.checkpoints.stores.downloaded import remove
from forerun.cli import list as listing
from forerun.cli.terminal import print_out
from forerun.machine import format_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name that `list` shows")
    listing.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    access = HubAccess(args.download_dir)
    for name in args.models:
        listed = catalog.find(name, catalog.on_this_machine(access))
        if listed and listed.store != catalog.HUB:
            raise ValueError(f"{listed.name} belongs to {listed.store}; remove it there")
        freed, others = remove(access.cache(), name)
        print_out(f"removed {name}, and freed {format_bytes(freed)}")
        if others:
            print_out(f"Its folder keeps {others} files that Forerun does not download.")
    return 0
