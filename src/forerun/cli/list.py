"""List the models on this machine: Forerun's downloads, Ollama's and LM Studio's."""

import argparse
from datetime import date

from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.stores import catalog
from forerun.checkpoints.stores.downloaded import downloads
from forerun.checkpoints.stores.outline import outline_of
from forerun.cli import flags
from forerun.cli.terminal import print_err, print_out
from forerun.machine import format_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    help = flags.MODEL_FLAGS["download_dir"][1]
    parser.add_argument("--download-dir", type=flags.path, metavar="DIR", help=help)


def run(args: argparse.Namespace) -> int:
    access = HubAccess(args.download_dir)
    found = catalog.on_this_machine(access)
    unfinished = {each.name for each in downloads(access.cache()) if each.is_unfinished}
    for name, store, path, size, modified in found:
        notes = [] if store == catalog.HUB else [f"in {store}"]
        if name in unfinished or not path:
            notes.append("has an unfinished download")
        elif fault := outline_of(path).fault:
            notes.append(fault)
        note = f"  ({'; '.join(notes)})" if notes else ""
        print_out(f"{format_bytes(size):>9}  {date.fromtimestamp(modified)}  {name}{note}")
    if not found:
        print_err("This machine has no models. `forerun run` offers some, and downloads one.")
    return 0
