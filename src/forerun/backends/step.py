"""Defines a step, which is what a backend runs, and its result."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.picks import Pick
from forerun.graph.graph import LOGITS, POSITIONS
from forerun.graph.images import ImageRules, of_text
from forerun.graph.lora import Adapter
from forerun.graph.variants import Variant

NamedRows = Mapping[str, NDArray[np.float32]]  # each [row, feature]
NO_ROWS: NamedRows = {}


class StateUse(NamedTuple):
    """Says how a span takes its sequence's recurrent state further.

    A slot's state has seen the tokens before some position. Its log has up to MAX_LOGGED later
    ones, which may have been rejected. The span replays those that come before its own start.
    """

    source: int  # the slot to begin with, or ABSENT at position 0. Only the target has a log.
    target: int
    source_position: int
    target_position: int  # It is the source's, or else within the span. Later tokens are logged.
    snapshots: Sequence[tuple[int, int]] = ()  # rising positions up to that, each with its slot


class Span(NamedTuple):
    """A Span is consecutive tokens of one sequence, whose earlier ones are in the cache."""

    tokens: tuple[int, ...]
    start: int  # the first token's position
    # For each cache group, its pages, with room for these tokens. One behind a window is ABSENT.
    page_tables: Sequence[Sequence[int]]
    num_outputs: int  # Results are wanted for this many rows, the last ones.
    uses_long_rope: bool = False  # LongRoPE's long factors, which the pages were filled with too
    num_drafted: int = 0  # This many tokens, the last ones, are a draft.
    state: StateUse | None = None  # for a model with recurrent layers
    adapter: bytes | None = None  # the digest of one of the step's adapters
    first_seen: int = 0  # A drafter's attention sees no earlier position.
    is_bidirectional: bool = False  # Attention that is not causal lets its rows see each other.
    # With these the backend picks each output row's token, and gives no logits for it. If there
    # are none, it takes the argmax.
    picks: Sequence[Pick] | None = None
    stops: Collection[int] = ()  # If it picks one of these, the chain that it is in ends.
    history: Sequence[int] = ()  # the tokens before `start`, as many as an n-gram may need


class PageCopy(NamedTuple):
    group: int
    source: int
    target: int


class Lookup(NamedTuple):
    """Holds the settings of prompt lookup, as speculation/ngram.py does it."""

    shortest: int
    longest: int
    length: int  # of a draft
    takes_only_free_rows: bool = False


class MultiStep(NamedTuple):
    """Lets spans of one token go on by themselves until one of them ends. Each list is by span."""

    histories: Sequence[Sequence[int]]  # its last tokens, as many as lookup is to see
    limits: Sequence[int]  # the most new tokens, which its pages have room for
    stops: Sequence[Collection[int]]
    lookup: Lookup | None


class Step(NamedTuple):
    """A Step is the input of one pass through the model, for all sequences in the batch."""

    spans: tuple[Span, ...]
    outputs: Collection[str] = ()  # the names of the graph's outputs that are wanted
    page_copies: Sequence[PageCopy] = ()  # These are made in order, before all else.
    inputs: NamedRows = NO_ROWS
    multi_step: MultiStep | None = None  # only for a backend that `runs_multi_step`
    # If a span has one, these are all that the backend is to hold. None stands for one that it has.
    adapters: Mapping[bytes, Adapter | None] = {}
    layers: tuple[int, ...] = ()  # whose inputs make up LAYER_STATES
    image_rules: ImageRules | None = None  # if a sequence has an image

    @property
    def variant(self) -> Variant:
        return Variant(bool(self.adapters), self.layers, self.image_rules)

    def input(self, name: str, width: int) -> NDArray[np.float32]:
        """Returns the rows of one of the graph's inputs. Those of text follow from the spans."""
        if name in self.inputs:
            return self.inputs[name]
        runs = [span.start + np.arange(len(span.tokens), dtype=np.float32) for span in self.spans]
        positions = np.concatenate(runs)[:, None].repeat(width, axis=1)
        return positions if name == POSITIONS else np.full_like(positions, of_text(name))


class Iteration(NamedTuple):
    """Holds what one pass through the model gave for one sequence."""

    position: int  # of its first output row
    argmax_ids: Sequence[int]  # for its output rows
    first_row: int  # in the step's outputs
    draft: Sequence[int]  # A backend that drafts by itself reports only the part that was right.
    num_drafted: int


class StepResult(NamedTuple):
    """Holds the results of a step's output rows, in the order of its spans."""

    argmax_ids: list[int]  # or the spans' picks; NO_TOKEN or RULED_OUT where there is none
    outputs: NamedRows  # The next step may overwrite them.
    multi_step: Sequence[Sequence[Iteration]] = ()  # by span, in place of the others
    # A backend that `picks` gives each token's logit, and its chance if its Pick wants that.
    top_logits: Sequence[float] = ()
    chances: Sequence[float] = ()

    @property
    def logits(self) -> NDArray[np.float32]:
        return self.outputs[LOGITS]

    def iterations(self, step: Step) -> Sequence[Sequence[Iteration]]:
        """Returns each span's iterations. A step that is no multi-step has one for each."""
        if step.multi_step:
            return self.multi_step
        by_span, row = [], 0
        for tokens, start, _, num_outputs, _, num_drafted, *_ in step.spans:
            ids, size = self.argmax_ids[row : row + num_outputs], len(tokens)
            draft = tokens[size - num_drafted :]
            by_span.append([Iteration(start + size - num_outputs, ids, row, draft, num_drafted)])
            row += num_outputs
        return by_span
