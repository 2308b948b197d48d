"""Builds chains of steps, in which each runs the tokens that the one before has picked.

A backend that `picks` runs a whole chain before the host sees any of it.
"""

from collections.abc import Sequence

from forerun.backends.backend import Backend, EarlierRows, Link
from forerun.backends.step import Span, StateUse, Step

Picked = tuple[int, float]  # a token and its chance. After a negative one, the rest mean nothing.


def _following(span: Span) -> Span:
    """Returns the span of the token that this one picks. A recurrent state only logs that, as it
    does a draft, so no one need know yet whether it stands.
    """
    assert span.picks is not None
    picks = [pick._replace(position=pick.position + 1) for pick in span.picks]
    state = span.state
    if state:
        state = StateUse(state.target, state.target, state.target_position, state.target_position)
    start = span.start + len(span.tokens)
    return span._replace(tokens=(0,), start=start, num_drafted=0, state=state, picks=picks)


def run_ahead(
    step: Step, backends: Sequence[Backend], lengths: Sequence[int], block: Link | None = None
) -> list[list[Picked]]:
    """Returns up to so many tokens for each span of a step, which has one output row or none.

    The first of the `backends` runs the step, and each other one token further, with the outputs of
    the one before as its inputs. Those of a `block` that runs first take their place, row by row.
    """
    spans, links, owners = dict(enumerate(step.spans)), [block] if block else [], []
    starts, tokens = [0], None
    for span in block.step.spans if block else ():
        starts.append(starts[-1] + span.num_outputs)
    for depth, backend in enumerate(backends):
        inputs = EarlierRows(0, [starts[i] + depth for i in spans]) if block else tokens
        links.append(Link(backend, step, tokens, inputs))
        owners.append([index for index, span in spans.items() if span.num_outputs])
        rows = {index: row for row, index in enumerate(owners[-1]) if lengths[index] > depth + 1}
        if not rows:
            break
        spans = {index: _following(spans[index]) for index in rows}
        tokens = EarlierRows(len(links) - 1, list(rows.values()))
        step = step._replace(spans=tuple(spans.values()), page_copies=(), inputs={})
    found: list[list[Picked]] = [[] for _ in lengths]
    for indices, result in zip(owners, backends[0].run_chain(links)[bool(block) :], strict=False):
        for index, token, chance in zip(indices, result.argmax_ids, result.chances, strict=True):
            found[index].append((token, chance))
    return found
