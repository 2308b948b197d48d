"""Writes a step as the kernel reads it, and reads the results. records.py has the layout."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import Round, Step
from forerun.backends.triton import records as r

HEADER, ROW, SEQUENCE = int(r.HEADER), int(r.ROW), int(r.SEQUENCE)


def check(step: Step, most_rows: int, vocabulary: int, num_pages: int, page_size: int) -> None:
    """The kernel trusts every index, and a wrong one would end the process."""
    limits = step.ahead.limits if step.ahead else [len(span.tokens) for span in step.spans]
    if sum(len(span.tokens) for span in step.spans) > most_rows:
        raise ValueError("a step has more rows than its plan")
    for span, count in zip(step.spans, limits, strict=True):
        if not all(0 <= token < vocabulary for token in span.tokens):
            raise ValueError("a token id is outside the vocabulary")
        if not 0 <= span.start <= len(span.pages) * page_size - count:
            raise ValueError("a span has too few pages")
        if not 0 <= min(span.pages) <= max(span.pages) < num_pages:
            raise ValueError("a page index is outside the cache")


def encode(step: Step, rows: int) -> NDArray[np.int32]:
    """With room for so many rows."""
    words = [0] * (HEADER + rows * ROW)

    def add(values: Sequence[int]) -> int:
        words.extend(values)
        return len(words) - len(values)

    tables = [add([span.uses_long_rope, *span.pages]) + 1 for span in step.spans]
    row = selected = 0
    for span, table in zip(step.spans, tables, strict=True):
        for index, token in enumerate(span.tokens):
            at = HEADER + row * ROW
            words[at : at + 3] = token, span.start + index, table
            if index >= len(span.tokens) - span.num_outputs:
                words[HEADER + selected * ROW + int(r.SELECTED)] = row
                selected += 1
            row += 1
    words[r.NUM_ROWS], words[r.NUM_SELECTED] = row, selected
    if step.ahead:
        histories, limits, stops, lookup = step.ahead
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


def picks_of(words: list[int]) -> list[int]:
    return words[HEADER + int(r.PICK) :: ROW][: words[r.NUM_SELECTED]]


def rounds_of(words: list[int], step: Step) -> list[list[Round]]:
    results = []
    for index, history in enumerate(step.ahead.histories if step.ahead else ()):
        sequence = words[words[r.SEQUENCES] + index * SEQUENCE :][:SEQUENCE]
        at, log, rounds = sequence[r.HISTORY] + len(history), sequence[r.LOG], []
        while at < sequence[r.HISTORY] + sequence[r.LENGTH]:
            drafted, emitted = words[log : log + 2]
            rounds.append(Round(drafted, words[at : at + emitted]))
            at, log = at + emitted, log + 2
        results.append(rounds)
    return results
