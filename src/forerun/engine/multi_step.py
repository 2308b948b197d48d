"""Decides when a backend may decode several tokens in one step, and reserves their pages."""

from collections.abc import Collection

from forerun.backends.step import Lookup, MultiStep
from forerun.engine.sequence import Sequence

# This bounds a multi-step, since a stream's pieces and a new request both wait for its end.
MOST_TOKENS = 32
FREE_ROWS = 16  # The matrix units take as long for one row as for these.


def is_plain_decoding(sequence: Sequence) -> bool:
    """Says whether a sequence needs only one pick after another, each like the one before."""
    length = len(sequence.tokens)
    is_decoding = sequence.memory.num_cached + 1 == length and not sequence.outputs
    is_steady = sequence.request.sampler.is_steady(length) and not sequence.is_picked_later
    return is_decoding and is_steady


def reserve(sequences: Collection[Sequence], lookup: Lookup | None, max_rows: int) -> MultiStep:
    """Reserves the pages for a multi-step and returns it. It takes only free pages, so it preempts
    nothing.
    """
    limits = []
    for sequence in sequences:
        completion, cached = sequence.completion, sequence.memory.num_cached
        wanted = min(MOST_TOKENS, completion.max_tokens - len(completion.token_ids))
        wanted = min(wanted, sequence.memory.longest_draft)
        wanted = sequence.runnable(cached + wanted) - cached
        sequence.memory.reserve(cached + wanted)
        limits.append(min(wanted, sequence.memory.capacity - cached))
    if lookup:
        rows = min(max_rows, FREE_ROWS) if lookup.takes_only_free_rows else max_rows
        length = min(lookup.length, MOST_TOKENS - 1, rows // len(sequences) - 1)
        lookup = lookup._replace(length=length) if length > 0 else None
    histories = [each.tokens if lookup else each.tokens[-1:] for each in sequences]
    stops = [each.completion.ending_tokens for each in sequences]
    return MultiStep(histories, limits, stops, lookup)
