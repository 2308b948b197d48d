"""Stop strings in text that grows."""

from collections.abc import Sequence


def first_stop(text: str, checked: int, stops: Sequence[str]) -> tuple[str, int] | None:
    """The stop string that ends first after `checked` characters, and where it begins."""
    found = [(stop, text.find(stop, max(0, checked - len(stop) + 1))) for stop in stops]
    hits = [hit for hit in found if hit[1] >= 0]
    return min(hits, key=lambda hit: hit[1] + len(hit[0]), default=None)


def safe_length(text: str, stops: Sequence[str]) -> int:
    """How much of the text cannot become part of a stop string."""
    longest = max(map(len, stops), default=0)
    for begin in range(max(0, len(text) - longest + 1), len(text)):
        if any(stop.startswith(text[begin:]) for stop in stops):
            return begin
    return len(text)
