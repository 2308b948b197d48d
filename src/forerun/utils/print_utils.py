"""Prints results in short."""

from collections.abc import Sequence

__all__ = ["print_embeddings"]
SHOWN_VALUES = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    """Prints a vector's first values and its size."""
    shown = [str(value) for value in embeds[:SHOWN_VALUES]]
    if len(embeds) > SHOWN_VALUES:
        shown.append("...")
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
