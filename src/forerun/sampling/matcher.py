"""Follows one sample through a compiled grammar.

A mask usually takes under a millisecond, and is computed on the engine's thread. But it can take
seconds, as in an ambiguous grammar. That grammar's samples then do their work in the background,
and sit out steps until it is done. Where the work runs never changes a token.
"""

import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.background import Background
from forerun.errors import import_extra

Mask = NDArray[np.bool_]
SLOW_SECONDS = 0.02  # of a core's time, for one mask
QUICK_MASKS = 64  # After a run of quick ones of this length, a grammar is no longer slow.


class Pace:
    """Tells the samples of one grammar whether any of them has lately had a slow mask."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # In the background they take turns, and so use one core.
        self._quick_masks = QUICK_MASKS

    @property
    def is_slow(self) -> bool:
        return self._quick_masks < QUICK_MASKS

    def record(self, seconds: float) -> None:
        self._quick_masks = 0 if seconds >= SLOW_SECONDS else self._quick_masks + 1


class GrammarMatcher:
    """A matcher knows where one sample stands in its grammar."""

    def __init__(self, pace: Pace, matcher: Any, for_drafts: Any = None) -> None:
        """Wraps `matcher`. Drafts are tried on any `for_drafts`, to use up none of its limits."""
        self._pace, self._matcher, self._for_drafts = pace, matcher, for_drafts or matcher
        self._mask: bytes | None = None
        self._job: Background[None] | None = None
        self._is_cancelled = False
        self.is_finished = bool(matcher.is_stopped())  # by its last token

    @property
    def is_busy(self) -> bool:
        """Says whether it is at work in the background. Until then, it can only be cancelled."""
        if self._job and self._job.is_done:
            job, self._job = self._job, None
            job.result()
        return self._job is not None

    @property
    def fault(self) -> str:
        """Returns why it cannot go on, such as a limit on the grammar's complexity, or else ""."""
        cause = str(self._matcher.get_error()).partition("\n")[0]
        return cause and f"structured_outputs cannot go on: {cause}"

    def prepare(self) -> bool:
        """Computes the next mask, or begins to in the background. Says whether it is ready."""
        if not self.is_busy and self._mask is None:
            if self._pace.is_slow:
                self._job = Background(partial(self._work_in_background, None))
            else:
                self._compute_mask()
        return self._job is None

    def allowed(self) -> Mask:
        """Returns which tokens may come next, by id, for at least the whole vocabulary."""
        bits = np.frombuffer(self._mask or self._compute_mask(), np.uint8)
        return np.unpackbits(bits, bitorder="little").view(np.bool_)

    def takes(self, tokens: Sequence[int]) -> bool:
        """Says whether all these tokens may come next."""
        return bool(self._matcher.validate_tokens(list(tokens)) == len(tokens))

    def advance(self, token: int) -> None:
        """Takes the sample's next token, which may leave it busy."""
        if self._pace.is_slow:
            self._job = Background(partial(self._work_in_background, token))
        else:
            self.consume(token)

    def consume(self, token: int) -> None:
        """Takes a token at once."""
        self._matcher.consume_token(token)
        if self._for_drafts is not self._matcher:
            self._for_drafts.consume_token(token)
        self._mask, self.is_finished = None, bool(self._matcher.is_stopped())

    def cancel(self) -> None:
        """Drops any work that still waits for its turn."""
        self._is_cancelled = True

    def forced(self) -> list[int]:
        """Returns the tokens that must come next, which make a certain draft."""
        return [] if self._pace.is_slow else list(self._for_drafts.compute_ff_tokens())

    def allowed_part(self, draft: Sequence[int]) -> Sequence[int]:
        if self._pace.is_slow:  # The masks for a draft's rows would come too late.
            return ()
        return draft[: self._for_drafts.validate_tokens(list(draft))]

    def _compute_mask(self) -> bytes:
        began = time.thread_time()
        self._mask = bytes(self._matcher.compute_bitmask())
        self._pace.record(time.thread_time() - began)
        return self._mask

    def _work_in_background(self, token: int | None) -> None:
        with self._pace.lock:
            if self._is_cancelled:
                return
            if token is not None:
                # llguidance lets other threads run only while it advances at least two matchers.
                is_one = self._for_drafts is self._matcher
                pair = self._matcher, self._matcher.deep_copy() if is_one else self._for_drafts
                executor = import_extra("llguidance", "structured").LLExecutor(1)
                executor.consume_token_par([(each, token) for each in pair])
                self.is_finished = bool(self._matcher.is_stopped())
            self._compute_mask()
