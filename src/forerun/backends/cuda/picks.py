"""Writes the rules by which the GPU picks tokens. csrc/gpu/ops/argmax.h follows them."""

from collections.abc import Collection, Sequence

import numpy as np

from forerun.backends.cuda.records import LogitEdit, PickRule
from forerun.backends.cuda.upload import Upload
from forerun.backends.picks import Change, Edit, Pick
from forerun.backends.step import Span
from forerun.graph.plan import pack_records

PICKED = np.dtype([("token", "i4"), ("stops", "i4"), ("logit", "f4"), ("chance", "f4")])
GREEDY = Pick()


def put_rules(spans: Sequence[Span], size: int, upload: Upload) -> int:
    """Returns the address of a rule for each output row, or 0 if all take the argmax."""
    if not any(span.picks or span.stops for span in spans):
        return 0
    rules = [
        rule_of(pick, size, upload, span.stops)
        for span in spans
        for pick in span.picks or [GREEDY] * span.num_outputs
    ]
    return upload.put(pack_records(rules))


def rule_of(pick: Pick, size: int, upload: Upload, stops: Collection[int] = ()) -> PickRule:
    """Returns the rule for a row of `size` logits, and puts there what that points to."""
    allowed, edits = pick.allowed, []
    if allowed is not None and len(allowed) != size:
        raise ValueError("a mask must have a value for each logit")
    for edit in pick.edits:
        if len(edit.tokens) and not 0 <= edit.tokens.min() <= edit.tokens.max() < size:
            raise ValueError("a token id is outside the vocabulary")
        if edit.change is Change.KEEP_ONLY:
            listed = np.zeros(size, np.bool_)
            listed[edit.tokens] = True
            allowed = listed if allowed is None else listed & allowed
        else:
            edits.append(_put_edit(edit, upload))
    return PickRule(
        pick.seed - (pick.seed >> 63 << 64),
        *pick[1:5],
        min(pick.top_k, size),
        pick.top_p,
        pick.wants_chance,
        0 if allowed is None else upload.put(np.packbits(allowed, bitorder="little").tobytes()),
        upload.put(pack_records(edits)) if edits else 0,
        len(edits),
        upload.put(np.fromiter(stops, np.int32).tobytes()) if stops else 0,
        len(stops),
    )


def _put_edit(edit: Edit, upload: Upload) -> LogitEdit:
    tokens, values = edit.tokens, -np.inf if edit.change is Change.BAN else edit.values
    if np.ndim(values) == 0:  # Only then may a token come twice.
        is_listed = np.zeros(tokens.max(initial=0) + 1, np.bool_)
        is_listed[tokens] = True
        tokens = np.flatnonzero(is_listed)
    arrays = tokens.astype(np.int32), np.full(len(tokens), values, np.float32)
    places, own = (upload.put(each.tobytes()) for each in arrays)
    return LogitEdit(places, own, len(tokens), edit.change is Change.PENALIZE)
