"""Writes a step as the kernel reads it, and reads the results. records.py has the layout."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import BackendConfig
from forerun.backends.step import Iteration, Span, Step
from forerun.backends.triton import records as r
from forerun.layout import MAX_LOGGED

HEADER, ROW, SEQUENCE = int(r.HEADER), int(r.ROW), int(r.SEQUENCE)


def check(step: Step, config: BackendConfig, vocabulary: int) -> None:
    """Raises unless every index is in range. The kernel trusts them, and would end the process."""
    sizes = [len(span.tokens) for span in step.spans]
    if sum(sizes) > config.max_rows:
        raise ValueError("a step has more rows than its plan")
    groups = list(zip(config.graph.cache_groups, config.num_pages, strict=True))
    limits = step.multi_step.limits if step.multi_step else sizes
    for span, count in zip(step.spans, limits, strict=True):
        if not all(0 <= token < vocabulary for token in span.tokens):
            raise ValueError("a token id is outside the vocabulary")
        if config.graph.state_floats:
            _check_state(span, config.num_states)
        if len(span.page_tables) != len(groups):
            raise ValueError("a span needs a page table for each group")
        for table, (group, num_pages) in zip(span.page_tables, groups, strict=True):
            if not 0 <= span.start <= len(table) * config.page_size - count:
                raise ValueError("a span has too few pages")
            seen = table[group.first_seen(span.start) // config.page_size :]
            if not 0 <= min(seen) <= max(seen) < num_pages:
                raise ValueError("a page index is outside the cache")


def _check_state(span: Span, slots: int) -> None:
    if span.state is None:
        raise ValueError("a span has no slot of recurrent state")
    (source, target, first, committed, snapshots), end = span.state, span.start + len(span.tokens)
    if not all(0 <= each < slots for each in (max(source, 0), target, *dict(snapshots).values())):
        raise ValueError("a slot of recurrent state is out of range")
    if not (
        span.start - MAX_LOGGED <= first <= span.start and end - MAX_LOGGED <= committed <= end
    ):
        raise ValueError("a span does not go on from its state, or has too long a draft")


def most_positions(step: Step) -> int:
    """Returns the most positions that any of the step's sequences can reach."""
    limits = step.multi_step.limits if step.multi_step else [len(s.tokens) for s in step.spans]
    return max((span.start + n for span, n in zip(step.spans, limits, strict=True)), default=1)


def _scramble(bits: int) -> int:
    """Hashes 64 bits, as csrc/sampling/noise.h does."""
    bits = (bits + 0x9E3779B97F4A7C15) % (1 << 64)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % (1 << 64)
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % (1 << 64)
    return bits ^ bits >> 31


def _draw_words(span: Span) -> tuple[int, ...]:
    """Returns the noise's key and 1 / temperature, or zeros for the argmax."""
    if not span.picks:
        return 0, 0, 0
    seed, sample, _, temperature, *_ = span.picks[0]
    key = _scramble(_scramble(seed) ^ sample)
    return struct.unpack("3i", struct.pack("=Qf", key, 1 / min(temperature, 1e30)))


def encode(step: Step, rows: int, segments: int, slot_floats: int) -> NDArray[np.int32]:
    """Returns the step's table, with room for the rows of its plan."""
    words = [0] * (HEADER + rows * ROW)

    def add(values: Sequence[int]) -> int:
        words.extend(values)
        return len(words) - len(values)

    tables = [
        add([*_draw_words(span), span.uses_long_rope, *map(add, span.page_tables)])
        - int(r.DRAW_KEY)
        for span in step.spans
    ]
    row = selected = 0
    recurrent: list[int] = []
    for span, table in zip(step.spans, tables, strict=True):
        if span.state:
            snapshots = [each for pair in span.state.snapshots for each in pair]
            recurrent += [row, span.start, span.start + len(span.tokens), *span.state[:4]]
            recurrent += [add(snapshots), len(snapshots) // 2]
        for index, token in enumerate(span.tokens):
            at = HEADER + row * ROW
            words[at : at + 3] = token, span.start + index, table
            if index >= len(span.tokens) - span.num_outputs:
                words[HEADER + selected * ROW + int(r.SELECTED)] = row
                selected += 1
            row += 1
    words[r.NUM_ROWS], words[r.NUM_SELECTED] = row, selected
    words[r.NUM_SPANS], words[r.SPANS] = len(recurrent) // int(r.SPAN), add(recurrent)
    words[r.SEGMENTS], words[r.SLOT_FLOATS] = segments, slot_floats
    if step.multi_step:
        histories, limits, stops, lookup = step.multi_step
        sequences = []
        for row, (span, history, limit) in enumerate(
            zip(step.spans, histories, limits, strict=True)
        ):
            length = len(history)
            sequences += [add([*history, *[0] * limit]), length, length + limit]
            sequences += [span.start + 1 - length, tables[row], add(list(stops[row]))]
            sequences += [len(stops[row]), row, 1, add([0] * 2 * limit)]
        words[r.NUM_SEQUENCES], words[r.SEQUENCES] = len(histories), add(sequences)
        if lookup:
            words[r.SHORTEST], words[r.LONGEST], words[r.DRAFT] = lookup[:3]
    return np.array(words, np.int32)


def argmax_ids_of(words: list[int]) -> list[int]:
    return words[HEADER + int(r.ARGMAX_ID) :: ROW][: words[r.NUM_SELECTED]]


def iterations_of(words: list[int], step: Step) -> list[list[Iteration]]:
    """Returns each span's iterations, from the log of a multi-step."""
    by_span = []
    for index, history in enumerate(step.multi_step.histories if step.multi_step else ()):
        sequence = words[words[r.SEQUENCES] + index * SEQUENCE :][:SEQUENCE]
        made, log, iterations = 0, sequence[r.LOG], []
        while len(history) + made < sequence[r.LENGTH]:
            drafted, emitted = words[log : log + 2]
            at = sequence[r.HISTORY] + len(history) + made
            ids = words[at : at + emitted]
            iterations.append(Iteration(step.spans[index].start + made, ids, 0, ids[:-1], drafted))
            made, log = made + emitted, log + 2
        by_span.append(iterations)
    return by_span
