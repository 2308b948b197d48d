"""Defines what a proposer sees and returns. Nothing that it does can change an answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerun.sampling.sampler import Logits, Sampler


class Context:
    """A Context is one sequence. The same object comes at every step, so it can key a dict."""

    def __init__(
        self, tokens: list[int], num_prompt: int, vocabulary: int, sampler: Sampler, index: int
    ) -> None:
        self.tokens = tokens  # the prompt and all committed output; it only ever grows
        self.num_prompt_tokens = num_prompt
        self._vocabulary, self._sampler, self._index = vocabulary, sampler, index
        self.cache_salt: str | None = None  # What one salt's sequences teach, no other's may learn.
        self._hidden_state: Logits | None = None  # that gave the newest token, for a speculator
        self._memory: Any = None  # the target's, whose pages a drafter that reads states uses too
        self._seconds = 0.0  # that the target has spent on the sequence
        self._saved_seconds = 0.0  # by its drafts; less than none if they have lost time
        self._max_length = len(tokens)
        # This says whether a draft that a model has made so far is worth a further pass.
        self._goes_on: Callable[[Context, Draft], bool] = lambda *_: True

    def pick(self, logits: Logits, drafted: Sequence[int] = ()) -> int:
        """Returns the token that the request would choose after its tokens and `drafted`, or -1.

        It uses the request's own penalties, filters and noise. `logits` is cut or padded to the
        vocabulary.
        """
        row = np.asarray(logits, np.float32)[: self._vocabulary]
        if len(row) < self._vocabulary:
            row = np.concatenate([row, np.full(self._vocabulary - len(row), -np.inf, np.float32)])
        tokens = () if self._sampler.is_plain_argmax else [*self.tokens, *drafted]
        return self._sampler.pick(row, tokens, self._index)


@dataclass(slots=True)
class Draft:
    """A Draft is the tokens that a proposer expects next in one sequence."""

    tokens: Sequence[int]
    # For each token, a rough chance that it is right if those before it are. The controller learns
    # what each value is really worth, so it is enough that surer tokens get higher ones.
    confidences: Sequence[float] | None = None


@dataclass(slots=True)
class Verdict:
    """A Verdict is what the target made of a draft that ran."""

    draft: Sequence[int]  # the tokens that ran: perhaps fewer than proposed, or another's
    num_accepted: int
    predictions: Sequence[int]  # the target's argmax after each prefix of the draft, empty to whole


class Proposer:
    """A Proposer makes drafts. Only `propose` is required, and inheriting from this is optional."""

    def propose(
        self, contexts: Sequence[Context], limits: Sequence[int]
    ) -> Sequence[Draft | Sequence[int]]:
        """Returns up to its limit of likely next tokens for each context. A step can be skipped."""
        raise NotImplementedError

    def observe(self, context: Context, verdict: Verdict) -> None:
        """Learns from a step that ran a draft. The context has the new tokens already."""

    def release(self, context: Context) -> None:
        """Forgets a sequence that has ended. It may be one that `propose` never saw."""

    def reset(self) -> None:
        """Forgets all that ended sequences have taught."""
