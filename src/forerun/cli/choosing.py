"""Offers a person who has named no model a few that suit the machine."""

import sys
from typing import NamedTuple

from forerun.capabilities import Capability
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.stores import catalog
from forerun.checkpoints.stores.outline import outline_of
from forerun.cli.terminal import print_err
from forerun.machine import format_bytes, room_for_weights

MOST_LOCAL, MOST_NEW = 6, 3


class Offer(NamedTuple):
    name: str
    size: float
    note: str


# The best come first. A size is that of the download.
OFFERS = (
    Offer("unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M", 22e9, "strong, and quick for its size"),
    Offer("ggml-org/gpt-oss-20b-GGUF", 12.1e9, "reasons, and is quick for its size"),
    Offer("unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 5.7e9, "good at most things, and best with a GPU"),
    Offer("unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 2.7e9, "reasons, calls tools and reads images"),
    Offer("HuggingFaceTB/SmolLM2-360M-Instruct", 0.73e9, "tiny, for a first try"),
)


def offers(access: HubAccess) -> list[Offer]:
    """Returns the latest chat models of this machine, and then the best others that fit it."""
    listed = sorted(catalog.on_this_machine(access), key=lambda each: -each.modified)
    local = [
        Offer(each.name, each.size, "on this machine")
        for each in listed
        if each.path and (outline := outline_of(each.path)).capability is Capability.GENERATE
        if not outline.fault
    ]
    *good, tiny = (each._replace(note=f"to download; {each.note}") for each in OFFERS)
    fitting = [each for each in good if each.size <= room_for_weights()][:MOST_NEW]
    return local[:MOST_LOCAL] + [e for e in (*fitting, tiny) if not catalog.find(e.name, listed)]


def choose_model(access: HubAccess | None = None) -> str:
    """Lists the offers, and returns the name that the person picks or types."""
    offered = offers(access or HubAccess())
    width = max(len(each.name) for each in offered)
    for number, (name, size, note) in enumerate(offered, 1):
        print_err(f"{number:>2}. {name:<{width}}  {format_bytes(size):>8}  {note}")
    if not (sys.stdin and sys.stdin.isatty()):
        raise ValueError("name a model, such as one of these")
    while True:
        print("Which one? Type its number, or any model's name: ", end="", file=sys.stderr)
        try:
            typed = input().strip()
        except EOFError:
            raise ValueError("no model was chosen") from None
        if typed.isdecimal() and 1 <= int(typed) <= len(offered):
            return offered[int(typed) - 1].name
        if typed and not typed.isdecimal():
            return typed
