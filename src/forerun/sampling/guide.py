"""Follows a sample through its reasoning and its answer, and says which tokens may come next.

Reasoning is free, up to its budget. A grammar holds from where the answer begins, or from where
the model begins a call. All of it follows from the sample's own tokens, so it is exact.
"""

import re
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.matcher import GrammarMatcher, Mask
from forerun.sampling.structured import StructuredOutputsParams

Tokens = tuple[int, ...]
LONGEST_TRIGGER = 256  # characters
GAPS = ("\n", "\n\n")  # Models write one of these between their reasoning and their answer.
MOST_GAP_TOKENS = 2


class Continuation(NamedTuple):
    """A Continuation is one form that the whole answer may take: some tokens, then a grammar."""

    lead: Tokens
    structure: StructuredOutputsParams


class Trigger(NamedTuple):
    """A Trigger starts a grammar in a free answer, from its match or from the group `call`."""

    pattern: re.Pattern[str]
    structure: StructuredOutputsParams


class ReasoningRules(NamedTuple):
    """Holds the markers of reasoning, and where a request stands with it."""

    open: str
    close: str
    resume: str  # It follows `close`.
    content_lead: str  # It comes before content, and is no part of it.
    is_open: bool  # The prompt has opened it.
    opener: Tokens  # the tokens of `open`, if it may come before an answer that has a grammar
    skips_space: bool  # Space may come before `open`.
    budget: int | None


class Rules(NamedTuple):
    """Holds all that guides the samples of one request."""

    continuations: Sequence[Continuation] = ()  # With none, the answer is free.
    triggers: Sequence[Trigger] = ()
    reasoning: ReasoningRules | None = None
    endings: frozenset[int] = frozenset()  # tokens that end the answer, beside EOS
    shown: frozenset[int] = frozenset()  # special tokens that stay in the text, as markers
    encode: Callable[[str], Tokens] = lambda _: ()


class _Branch(NamedTuple):
    """A branch is one way for the text to go on. With no matcher, it is free after its lead."""

    lead: Tokens
    matcher: GrammarMatcher | None = None


class _Phase(Enum):
    UNDECIDED = 0  # Reasoning may yet begin.
    REASONING = 1
    ANSWER = 2


class Guide:
    """A Guide holds one sample's place in the rules."""

    def __init__(
        self,
        rules: Rules,
        compiler: GrammarCompiler,
        eos_tokens: Collection[int],
        size: int,
        stop_tokens: Collection[int] = (),
    ) -> None:
        """Compiles the grammars. `size` is that of the vocabulary."""
        self._rules, self._size, reasoning = rules, size, rules.reasoning
        self._eos_tokens, self._endings = list(eos_tokens), [*eos_tokens, *rules.endings]
        self._stop_tokens = list(set(stop_tokens).difference(self._endings))
        self.is_open = False  # The grammar could not end where the newest token was picked.
        self._continuations = [
            _Branch(lead, compiler.matcher(each)) for lead, each in rules.continuations
        ]
        self._triggers = [(pattern, compiler.matcher(each)) for pattern, each in rules.triggers]
        self._branches, self._masks = self._continuations, list[Mask]()
        self._has_grammar = bool(rules.continuations or rules.triggers)
        has_budget = reasoning is not None and reasoning.budget is not None
        self.may_mask = self._has_grammar or has_budget
        self.may_reason = reasoning is not None and not self._continuations
        self.num_reasoning_tokens = self._gap_tokens = self._searched = 0
        self.answer_begin: int | None = None if reasoning else 0  # in the sample's text
        self._text, self._offset = "", 0  # the text of this phase, and where that began
        self._phase = _Phase.UNDECIDED if reasoning else _Phase.ANSWER
        if reasoning and reasoning.is_open:
            self._begin_reasoning(reasoning, 0)
        elif reasoning and reasoning.opener and self._continuations:
            # A grammar that has a use for the marker keeps it.
            first = reasoning.opener[:1]
            matchers = (m for lead, m in self._continuations if m and not lead)
            self.may_reason = not any(each.takes(first) for each in matchers)
            if self.may_reason:
                self._branches = [*self._continuations, _Branch(reasoning.opener)]
                for index, (lead, structure) in enumerate(rules.continuations):
                    # Past such a lead, a grammar may follow some of the marker, and so be spent.
                    if lead and reasoning.opener[: len(lead)] == lead:
                        self._branches[index] = _Branch(lead, compiler.matcher(structure))

    @property
    def is_finished(self) -> bool:
        branches = self._branches
        return bool(branches) and all(m and not lead and m.is_finished for lead, m in branches)

    @property
    def is_busy(self) -> bool:
        """Says whether a grammar is at work in the background, so that nothing is known yet."""
        return any(m and m.is_busy for _, m in self._branches)

    @property
    def fault(self) -> str:
        return next((m.fault for _, m in self._branches if m and m.fault), "")

    @property
    def settled_length(self) -> int:
        """Returns the length of the text that is surely no part of the answer."""
        return self._offset + (len(self._text) if self._phase is _Phase.REASONING else 0)

    def prepare(self) -> bool:
        """Has the grammars compute their next masks, and says whether `allowed` may be called."""
        are_ready = [m.prepare() for lead, m in self._branches if m and not lead]
        return all(are_ready)

    def cancel(self) -> None:
        for _, matcher in self._branches:
            if matcher:
                matcher.cancel()

    def allowed(self, likeliest: int) -> Mask | None:
        """Returns which tokens may come next, or None if all may."""
        reasoning, self.is_open = self._rules.reasoning, False
        if (
            not self._branches
            and reasoning
            and self._has_grammar
            and self._phase is _Phase.REASONING
        ):
            if likeliest not in self._endings:
                return ~self._mask_of(self._endings)
            if not self._continuations and self._ends_soundly():
                return None
            self._branches = [_Branch(self._rules.encode(reasoning.close))]
        if not self._branches:
            return None
        self._masks = [self._allowed_by(branch, likeliest) for branch in self._branches]
        mask = self._masks[0]
        if len(self._masks) > 1 or self._gap_tokens:
            mask = np.logical_or.reduce([*self._masks, self._mask_of(self._gaps())])
        return self._without_early_stops(mask, likeliest) if self._stop_tokens else mask

    def advance(self, token: int, piece: str) -> None:
        """Takes a token that `allowed` let through, and the text that it adds."""
        if token in self._gaps():
            self._gap_tokens -= 1
        elif self._branches:
            self._gap_tokens, self._branches = 0, self._followed(token)
        self._text += piece
        if reasoning := self._rules.reasoning:
            if self._phase is _Phase.REASONING:
                self._reason(reasoning, len(piece))
            if self._phase is _Phase.UNDECIDED:
                self._decide(reasoning)
        if self._phase is _Phase.ANSWER and self._triggers and not self._branches:
            self._look_for_a_call()

    def settle(self) -> None:
        """Takes note that no more text will come."""
        if self._phase is _Phase.UNDECIDED and not self._offset:
            self.answer_begin = 0

    def forced(self) -> list[int]:
        """Returns the tokens that must come next, which make a certain draft."""
        if len(self._branches) != 1 or self._gap_tokens:
            return []
        lead, matcher = self._branches[0]
        return list(lead) if lead or not matcher else matcher.forced()

    def allowed_part(self, draft: Sequence[int]) -> Sequence[int]:
        """Returns a draft less an end that is sure to be rejected."""
        match self._branches:
            case [_Branch((), GrammarMatcher() as matcher)] if not self._gap_tokens:
                return matcher.allowed_part(draft)
        return draft

    def _gaps(self) -> list[int]:
        gaps = map(self._rules.encode, GAPS) if self._gap_tokens else ()
        return [tokens[0] for tokens in gaps if tokens]

    def _mask_of(self, tokens: Sequence[int]) -> Mask:
        mask = np.zeros(self._size, np.bool_)
        mask[list(tokens)] = True
        return mask

    def _allowed_by(self, branch: _Branch, likeliest: int) -> Mask:
        if branch.lead or not branch.matcher:
            return self._mask_of(branch.lead[:1])
        mask = branch.matcher.allowed()[: self._size]
        # llguidance allows only one spelling of text that it forces. A model that has reasoned its
        # way to an answer may keep its own.
        if self._offset and not mask[likeliest]:
            mask[likeliest] = branch.matcher.takes([likeliest])
        if self._rules.endings:
            mask[self._endings] = mask[self._eos_tokens].any()
        return mask

    def _without_early_stops(self, mask: Mask, likeliest: int) -> Mask:
        """Holds the request's stop tokens back until the grammar may end. One that the grammar
        needs, as its only way on or as its last token, stays allowed and counts as text.
        """
        matchers = [m for lead, m in self._branches if m and not lead]
        self.is_open = any(m for _, m in self._branches) and not mask[self._eos_tokens].any()
        if not self.is_open:
            return mask
        held = mask.copy()
        held[self._stop_tokens] = False
        if mask[likeliest] and not held[likeliest]:
            held[likeliest] = any(m.takes([likeliest, *self._eos_tokens[:1]]) for m in matchers)
        return held if held.any() else mask

    def _followed(self, token: int) -> list[_Branch]:
        branches = []
        for (lead, matcher), mask in zip(self._branches, self._masks, strict=True):
            if mask[token]:
                if matcher and not lead:
                    matcher.advance(token)
                elif not matcher and len(lead) == 1:
                    return []
                branches.append(_Branch(lead[1:], matcher))
        return branches

    def _enter(self, phase: _Phase, begin: int) -> None:
        self._phase, self._text, self._offset = phase, self._text[begin:], self._offset + begin

    def _decide(self, reasoning: ReasoningRules) -> None:
        """Goes on to reasoning or to the answer, once the text shows which it is."""
        text, lead, opener = self._text, reasoning.content_lead.lstrip(), reasoning.open.lstrip()
        if self._offset:
            if reasoning.resume.startswith(text):
                return
            text = text.removeprefix(reasoning.resume)
        text = text.lstrip() if reasoning.skips_space or self._offset else text
        may_reason = self.may_reason and not (self._offset and self._continuations)
        if may_reason and text.startswith(opener):
            self._begin_reasoning(reasoning, len(self._text) - len(text) + len(opener))
        elif not any(each.startswith(text) for each in (opener if may_reason else "", lead)):
            text = text.removeprefix(lead) if self._offset or lead else self._text
            self._enter(_Phase.ANSWER, len(self._text) - len(text))
            self.answer_begin = self._offset

    def _begin_reasoning(self, reasoning: ReasoningRules, begin: int) -> None:
        self._enter(_Phase.REASONING, begin)
        self._branches = []
        self._keep_to_budget(reasoning)

    def _reason(self, reasoning: ReasoningRules, added: int) -> None:
        close = reasoning.close
        found = self._text.find(close, max(0, len(self._text) - added - len(close)))
        if found < 0:
            self.num_reasoning_tokens += 0 if self._branches else 1
            self._keep_to_budget(reasoning)
            return
        self._enter(_Phase.UNDECIDED, found + len(close))
        resume = self._rules.encode(reasoning.resume) if self._continuations else ()
        self._branches = [_Branch(resume + lead, matcher) for lead, matcher in self._continuations]
        if self._branches and (begun := self._text.lstrip()):  # It shares the marker's last token.
            tokens = self._rules.encode(begun)
            self._branches = [b for b in self._branches if _began(b, tokens)] or self._branches
        elif self._branches and not resume:
            self._gap_tokens = MOST_GAP_TOKENS

    def _keep_to_budget(self, reasoning: ReasoningRules) -> None:
        is_spent = reasoning.budget is not None and self.num_reasoning_tokens >= reasoning.budget
        if is_spent and not self._branches:
            self._branches = [_Branch(self._rules.encode(reasoning.close))]

    def _ends_soundly(self) -> bool:
        """Says whether a turn may end in its reasoning: any call there must fit its grammar."""
        verdicts = [
            matcher.takes(self._rules.encode(self._text[_begin_of(found) :]))
            for pattern, matcher in self._triggers
            for found in list(pattern.finditer(self._text))[-1:]
        ]
        return not verdicts or any(verdicts)

    def _look_for_a_call(self) -> None:
        for pattern, matcher in self._triggers:
            for found in pattern.finditer(self._text, self._searched):
                if _began(_Branch((), matcher), self._rules.encode(self._text[_begin_of(found) :])):
                    self._branches = [_Branch((), matcher)]
                    return
        self._searched = max(0, len(self._text) - LONGEST_TRIGGER)


def _begin_of(call: re.Match[str]) -> int:
    return call.start("call" if "call" in call.re.groupindex else 0)


def _began(branch: _Branch, tokens: Tokens) -> bool:
    """Advances a branch over text that is out already, if that fits it."""
    if branch.lead or not branch.matcher or not branch.matcher.takes(tokens):
        return False
    for token in tokens:
        branch.matcher.consume(token)
    return True
