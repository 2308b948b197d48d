"""Turns a scheduled batch into a step, with the rows that its graph takes beside the tokens."""

from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Tokens

import numpy as np
from numpy.typing import NDArray

from forerun.backends.step import MultiStep, Span, Step
from forerun.engine.image_encoding import ImageEncoder
from forerun.engine.images import PlacedPiece
from forerun.engine.scheduler import Batch
from forerun.engine.sequence import Sequence
from forerun.graph.graph import LOGITS, POSITIONS, TOKEN_TYPES
from forerun.graph.images import IS_TEXT, NUM_AXES


def step_for(
    batch: Batch, drafts: Mapping[Sequence, Tokens[int]], multi: MultiStep | None, kept_rows: int
) -> Step:
    """Returns a batch's step. The backend can pick later only from `kept_rows` rows."""
    spans, outputs, num_outputs = [], set[str](), 0
    for sequence, rows in batch.rows.items():
        memory, draft = sequence.memory, drafts.get(sequence, ())
        begin = memory.num_cached
        tokens = (*sequence.tokens[begin : begin + rows], *draft)
        wanted = max(0, begin + len(tokens) - max(begin, sequence.first_wanted()))
        span = memory.span(sequence.tokens, tokens, begin, wanted, begin + rows, len(draft))
        if sequence.request.prompt.bidirectional_spans:
            span = span._replace(is_bidirectional=sequence.is_at_bidirectional_span())
        if sequence.is_picked and wanted:
            span = span._replace(picks=sequence.picks(draft))
        spans.append(span)
        outputs |= sequence.outputs
        num_outputs += wanted
    for index, sequence in enumerate(batch.rows if num_outputs > kept_rows > 0 else ()):
        if sequence.is_picked_later:
            spans[index] = spans[index]._replace(picks=None)
            outputs.add(LOGITS)
    return Step(tuple(spans), outputs, batch.page_copies, {}, multi)


def with_encoder_inputs(step: Step, batch: Batch) -> Step:
    """Adds each token's type. An encoder's spans are whole texts."""
    types = list[int]()
    for sequence, rows in batch.rows.items():
        types += sequence.request.prompt.token_types or [0] * rows
    return step._replace(inputs={TOKEN_TYPES: np.array(types, np.float32)[:, None]})


def needs_images(batch: Batch, encoder: ImageEncoder) -> bool:
    """Says whether an image's rows are still to come, or an image has shifted the positions."""
    for sequence in batch.rows:
        if (pieces := sequence.request.prompt.images) and (
            encoder.vision.rules.sections or sequence.memory.num_cached < pieces[-1].mark.end
        ):
            return True
    return False


def with_image_inputs(step: Step, batch: Batch, encoder: ImageEncoder) -> Step:
    """Adds the rows of the images that the step's spans touch."""
    vision, total = encoder.vision, sum(len(span.tokens) for span in step.spans)
    names = vision.rules.row_inputs
    rows = np.zeros((total, len(names) * vision.text_width), np.float32)
    is_text = np.ones((total, 1), np.float32)
    spans, positions, first_row = [], [], 0
    for sequence, span in zip(batch.rows, step.spans, strict=True):
        pieces, tokens = sequence.request.prompt.images, np.array(span.tokens)
        for (begin, end, _), piece in pieces:
            places = np.arange(max(begin, span.start), min(end, span.start + len(tokens)))
            if not len(places):
                continue
            rows[first_row + places - span.start] = encoder.rows[piece.key][places - begin]
            is_text[first_row + places - span.start] = 0
            if vision.filler is not None:
                tokens[places - span.start] = vision.filler
        spans.append(span._replace(tokens=tuple(tokens.tolist())))
        positions.append(_rotary_positions(span, pieces if vision.rules.sections else ()))
        first_row += len(tokens)
    inputs = {IS_TEXT: is_text, POSITIONS: np.concatenate(positions)}
    inputs |= zip(names, np.hsplit(rows, len(names)), strict=True)
    return step._replace(spans=tuple(spans), inputs=inputs, image_rules=vision.rules)


def _rotary_positions(span: Span, pieces: Iterable[PlacedPiece]) -> NDArray[np.float32]:
    """Returns M-RoPE's time, row and column. An image takes its longer side in positions."""
    places = np.arange(span.start, span.start + len(span.tokens))
    positions, skipped = np.tile(places[:, None], NUM_AXES), 0
    for (begin, end, _), piece in pieces:
        is_inside = (begin <= places) & (places < end)
        row, column = np.divmod(places[is_inside] - begin, piece.grid[1])
        positions[is_inside] = np.stack([0 * row, row, column], axis=1) + begin - skipped
        skipped += end - begin - max(piece.grid)
        positions[places >= end] = places[places >= end, None] - skipped
    return positions.astype(np.float32)
