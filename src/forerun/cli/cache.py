"""List the weight cache, or remove from it. All that it holds can be made again."""

import argparse
from contextlib import suppress
from pathlib import Path

from forerun.checkpoints.packed import LAYOUT_VERSION, SUFFIX
from forerun.checkpoints.source import fingerprint_of
from forerun.checkpoints.weight_file_header import WeightFileHeader
from forerun.cli.terminal import print_out
from forerun.files import claim
from forerun.machine import cache_folder, format_bytes

SOUND, BUSY = "", "being written"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prune", action="store_true", help="remove the files that no model can use")
    add("--clear", action="store_true", help="remove all files")
    add("--verify", action="store_true", help="read each file, to find a disk's damage")


def _state(path: Path, verifies: bool) -> str:
    if path.suffix != SUFFIX:
        with path.open("rb") as file:
            return "unfinished" if claim(file, path) else BUSY
    stamp = WeightFileHeader.read(path)
    if stamp is None or (verifies and not stamp.is_intact(path)):
        return "damaged"
    if stamp.layout_version != LAYOUT_VERSION:
        return "from another version"
    with suppress(OSError):
        if not stamp.source or list(fingerprint_of(Path(str(stamp.source[0])))) == stamp.source:
            return SOUND
    return "its model is gone or changed"


def run(args: argparse.Namespace) -> int:
    folder, kept, freed = cache_folder(), 0, 0
    for path in sorted([*folder.glob(f"*{SUFFIX}"), *folder.glob(f"*{SUFFIX}.partial")]):
        size, state = path.stat().st_size, _state(path, args.verify)
        if state != BUSY and (args.clear or (args.prune and state != SOUND)):
            path.unlink()  # A process that has it mapped keeps it until it ends.
            freed, state = freed + size, f"removed{state and ': '}{state}"
        else:
            kept += size
        print_out(f"{format_bytes(size):>9}  {path.name}  {state}".rstrip())
    print_out(
        f"{folder} holds {format_bytes(kept)}{f'; freed {format_bytes(freed)}' * bool(freed)}"
    )
    return 0
