"""List the weight cache, or remove from it. All that it holds can be made again."""

import argparse
from contextlib import suppress

from forerun.checkpoints.weight_cache import BUSY, SOUND, CachedFile, cached_files, size_limit
from forerun.cli.terminal import print_out
from forerun.files import open_to_read
from forerun.machine import cache_folder, format_bytes


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prune", action="store_true", help="remove the files that no model can use")
    add("--clear", action="store_true", help="remove all the cached weights")
    add("--verify", action="store_true", help="read each file, to find a disk's damage")


def _is_damaged(file: CachedFile) -> bool:
    with suppress(FileNotFoundError), open_to_read(file.path) as stream:
        return file.header is not None and not file.header.is_intact(stream)
    return False


def run(args: argparse.Namespace) -> int:
    limit, kept, freed = size_limit(), 0, 0
    for file in cached_files():
        state = "damaged" if args.verify and _is_damaged(file) else file.state
        if state != BUSY and (args.clear or (args.prune and state != SOUND)):
            freed += file.remove()
            state = "removed" if state == SOUND else f"removed: {state}"
        else:
            kept += file.size
        print_out(f"{format_bytes(file.size):>9}  {file.path.name}  {state}".rstrip())
    summary = f"{cache_folder()} holds {format_bytes(kept)}, of at most {format_bytes(limit)}"
    print_out(f"{summary}; freed {format_bytes(freed)}" if freed else summary)
    return 0
