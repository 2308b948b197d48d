"""Finds a model's answer format by its markers, since a fine-tune may have any family's."""

from collections.abc import Container
from dataclasses import replace

from forerun.models import FAMILIES, answers

MISTRAL_REASONING = answers.Reasoning("[THINK]", "[/THINK]")


def _glm(newline: str) -> answers.AnswerFormat:
    arguments = answers.TaggedArguments(
        r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>",
        r"</arg_value>(?=\s*(<arg_key>|</tool_call>|\Z))",
    )
    pairs = answers.Pairs(f"<arg_key>KEY</arg_key>{newline}<arg_value>", f"</arg_value>{newline}")
    heads = (f"<tool_call>NAME{newline}",)
    return answers.AnswerFormat(
        (answers.CallRegion(rf"<tool_call>\s*{answers.NAME}", arguments, "</tool_call>"),),
        (
            answers.CallSyntax(
                answers.trigger_of("<tool_call>"), heads, "</tool_call>", newline, pairs=pairs
            ),
        ),
        endings=("<|observation|>", "<|user|>"),
    )


_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK = answers.AnswerFormat(
    (
        answers.CallRegion(
            rf"({_CALLS})?{_CALL}(function{_SEPARATOR})?{answers.NAME}({_SEPARATOR}|\s*```json)",
            answers.JsonArguments(),
            rf"(```)?{_CALL_END}({_CALLS_END})?",
        ),
    ),
    (
        answers.CallSyntax(
            answers.trigger_of(_CALLS),
            (f"{_CALL}function{_SEPARATOR}NAME\n```json\n",),
            f"\n```{_CALL_END}",
            open=_CALLS,
            close=_CALLS_END,
        ),
    ),
)
# From V3.1 on, a call has neither its kind nor a fence.
_BARE = DEEPSEEK.syntaxes[0]._replace(
    heads=(f"{_CALL}NAME{_SEPARATOR}",), tail=_CALL_END, separator=""
)

_OF_FAMILIES = {marker: each for f in FAMILIES for marker, each in f.answer_formats.items()}
# The first row whose marker a model has gives its format.
FORMATS = {
    **{marker: each for marker, each in _OF_FAMILIES.items() if not each.yields_to_hermes},
    "</arg_key>\n": _glm("\n"),
    "<arg_key>": _glm(""),
    "<tool_call>": answers.HERMES,
    _CALLS: DEEPSEEK,
} | _OF_FAMILIES


def family_format(template: str, added_tokens: Container[str]) -> answers.AnswerFormat:
    """Returns the format whose marker is in the chat template, or else among the added tokens.

    Hermes' calls are read in every one, since a fine-tune of any family may write them.
    """
    sources = template, added_tokens
    known = (each for source in sources for marker, each in FORMATS.items() if marker in source)
    format = next(known, answers.HERMES)
    if format is DEEPSEEK and _SEPARATOR in template and "```json" not in template:
        format = replace(format, syntaxes=(_BARE,))
    format = replace(
        format, regions=tuple(dict.fromkeys([*format.regions, answers.HERMES.regions[0]]))
    )
    openers = (each for source in sources for each in ("<think>", "[THINK]") if each in source)
    if next(openers, None) == "[THINK]":
        return replace(format, reasoning=MISTRAL_REASONING, keeps_reasoning_inline=True)
    return format
