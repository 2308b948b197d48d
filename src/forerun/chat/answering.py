"""Turns what a request asks of an answer into the rules that guide it, and into its turn."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from forerun.chat.call_grammar import Signature, call_grammar
from forerun.chat.parser import AnswerParser
from forerun.chat.prompting import ChatStyle
from forerun.chat.turn import Turn
from forerun.models.answers import CallSyntax
from forerun.sampling.guide import Continuation, ReasoningRules, Rules, Trigger
from forerun.sampling.structured import StructuredOutputsParams
from forerun.text.tokenizer import Tokenizer

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
NO_ARGUMENTS = {"additionalProperties": False}
# A template that knows no efforts gets these tokens of reasoning. The others have no limit.
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
# Templates that know efforts know only low, medium and high.
TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength")  # The second is Muse Glimmer's.


class Function(NamedTuple):
    """A Function is a tool that the answer may call."""

    name: str
    parameters: Mapping[str, Any] | None
    is_strict: bool


@dataclass
class AnswerOptions:
    """Holds what a request asks of its answer."""

    functions: Sequence[Function] = ()
    must_call: bool = False
    may_call_many: bool = True
    structure: StructuredOutputsParams | None = None  # of the content, and not of a call
    thinks: bool | None = None  # With None, the template decides.
    effort: str | None = None
    budget: int | None = None  # tokens of reasoning
    shows_reasoning: bool = True

    def template_variables(self) -> dict[str, Any]:
        thinks = self.thinks
        if thinks is None and (self.effort or self.budget is not None):
            thinks = self.effort != "none" and self.budget != 0
        variables: dict[str, Any] = {}
        if thinks is not None:
            variables = {"enable_thinking": thinks, "thinking": thinks}
        if self.effort:
            effort = TEMPLATE_EFFORTS.get(self.effort, self.effort)
            variables |= dict.fromkeys(EFFORT_VARIABLES, effort)
        return variables

    def reasoning_budget(self, template: str) -> int | None:
        if self.thinks is False or self.effort == "none":
            return 0
        if self.budget is not None or any(name in template for name in EFFORT_VARIABLES):
            return self.budget
        return EFFORT_BUDGETS.get(self.effort or "")


class AnswerPlan:
    """Plans the answers to one prompt."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        style: ChatStyle,
        answer: AnswerOptions,
        prompt: str,
        begun: str = "",
    ) -> None:
        """`begun` is the text of the answer that the prompt has already, if it goes on from one."""
        self._tokenizer, self._style, self._answer = tokenizer, style, answer
        self._tokens = lru_cache(8)(self._encode)  # A guide asks for the same few at each step.
        open, close, resume = style.format.reasoning
        before = prompt.rstrip().removesuffix(begun.strip()).rstrip()
        turn = next((each for each in (open, close) if before.endswith(each)), "") + begun
        self._is_reasoning = turn.rfind(open) > turn.rfind(close)
        self._has_reasoned = close in turn and not resume

    def rules(self) -> Rules:
        answer, format = self._answer, self._style.format
        continuations, triggers = [], []
        if answer.functions and (answer.must_call or answer.structure):
            syntax = format.syntaxes[0]
            continuations.append(Continuation(self._tokens(syntax.lead), self._grammar(syntax)))
        elif any(function.is_strict for function in answer.functions):
            names = "|".join(re.escape(function.name) for function in answer.functions)
            triggers = [
                Trigger(
                    re.compile(each.trigger.replace("NAME", f"(?:{names})")), self._grammar(each)
                )
                for each in format.syntaxes
            ]
        if answer.structure and not answer.must_call:
            continuations.append(Continuation(self._tokens(format.content_lead), answer.structure))
        known = map(self._tokenizer.convert_tokens_to_ids, format.endings)
        endings = frozenset(token for token in known if token is not None)
        shown = frozenset(self._style.special.values()) - endings
        if not answer.functions:
            unused = "".join([*format.reasoning, *format.hidden]).replace("\\", "")
            shown -= {token for text, token in self._style.special.items() if text not in unused}
        return Rules(continuations, triggers, self._reasoning(), endings, shown, self._tokens)

    def new_turn(self, may_reason: bool) -> Turn:
        answer = self._answer
        tools = {function.name: function.parameters or {} for function in answer.functions}
        is_verbatim = answer.structure is not None and not answer.must_call
        format = self._style.format
        parser = AnswerParser(format, tools, self._is_reasoning, may_reason, is_verbatim)
        return Turn(parser, answer.may_call_many, answer.shows_reasoning)

    def _reasoning(self) -> ReasoningRules:
        style, markers = self._style, self._style.format.reasoning
        opener = self._tokens(markers.open)
        is_token = not {*style.special.values(), *style.tags.values()}.isdisjoint(opener)
        return ReasoningRules(
            *markers,
            content_lead=style.format.content_lead,
            is_open=self._is_reasoning,
            opener=opener if is_token and not self._has_reasoned else (),
            skips_space=is_token or markers.open in style.template,
            budget=self._answer.reasoning_budget(style.template),
        )

    def _grammar(self, syntax: CallSyntax) -> StructuredOutputsParams:
        """Returns the grammar of calls. One that the model chooses to make is held only to the
        schema of a strict tool, and only as far as a grammar can check that.
        """
        answer = self._answer
        tools = [
            Signature(name, schema or NO_ARGUMENTS, is_strict and answer.must_call)
            if is_strict or answer.must_call
            else Signature(name, {}, False)
            for name, schema, is_strict in answer.functions
        ]
        grammar = call_grammar(syntax, tools, answer.may_call_many, self._style.special)
        return StructuredOutputsParams(grammar=grammar)

    def _encode(self, text: str) -> tuple[int, ...]:
        """Encodes text that goes on from other text, and so gets no space from SentencePiece."""
        lead, whole = (self._tokenizer.encode(f"\0{each}", False) for each in ("", text))
        is_apart = whole[: len(lead)] == lead
        return tuple(whole[len(lead) :] if is_apart else self._tokenizer.encode(text, False))
