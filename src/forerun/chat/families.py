"""Lists the answer formats of the model families, and finds a model's by its markers."""

from collections.abc import Container
from dataclasses import replace
from re import escape

from forerun.chat.format import (
    AnswerFormat,
    CallRegion,
    CallSyntax,
    JsonArguments,
    JsonCalls,
    Pairs,
    PythonCalls,
    Reasoning,
    TaggedArguments,
)

NAME = r"(?P<name>[\w.:/-]{1,128})"
MISTRAL_REASONING = Reasoning("[THINK]", "[/THINK]")
JSON_HEAD = '{"name": "NAME", "arguments": '


def _trigger(marker: str) -> str:
    """Leaves out a marker's last character, which may share a token with what follows it."""
    return escape(marker[:-1])


def _listed(marker: str, close: str = "") -> AnswerFormat:
    """Returns the format whose calls are a JSON list after a marker."""
    region = CallRegion(escape(marker), JsonCalls(), escape(close))
    syntax = CallSyntax(_trigger(marker), (JSON_HEAD,), "}", ", ", f"{marker}[", f"]{close}")
    return AnswerFormat((region,), (syntax,))


def _glm(newline: str) -> AnswerFormat:
    arguments = TaggedArguments(
        r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>",
        r"</arg_value>(?=\s*(<arg_key>|</tool_call>|\Z))",
    )
    pairs = Pairs(f"<arg_key>KEY</arg_key>{newline}<arg_value>", f"</arg_value>{newline}")
    heads = (f"<tool_call>NAME{newline}",)
    return AnswerFormat(
        (CallRegion(rf"<tool_call>\s*{NAME}", arguments, "</tool_call>"),),
        (CallSyntax(_trigger("<tool_call>"), heads, "</tool_call>", newline, pairs=pairs),),
        endings=("<|observation|>", "<|user|>"),
    )


def _mistral(syntax: CallSyntax) -> AnswerFormat:
    named = CallRegion(rf"\[TOOL_CALLS\]\s*{NAME}(\[CALL_ID\]\w*)?\[ARGS\]", JsonArguments())
    regions = named, *_listed("[TOOL_CALLS]").regions
    return AnswerFormat(regions, (syntax,))


def _mistral_named(middle: str) -> AnswerFormat:
    return _mistral(CallSyntax(_trigger("[TOOL_CALLS]"), (f"[TOOL_CALLS]NAME{middle}",), "", ""))


# A model that has no known marker is read as this, and is taught to write the first syntax.
HERMES = AnswerFormat(
    (
        CallRegion("<tool_call>", JsonCalls(), "</tool_call>"),
        CallRegion(r"<\|python_tag\|>|(?=\{)", JsonCalls(), only_first=True),
    ),
    (
        CallSyntax(_trigger("<tool_call>"), (f"<tool_call>\n{JSON_HEAD}",), "}\n</tool_call>"),
        CallSyntax(
            r'\A(<\|python_tag\|>)?\s*(?P<call>\{"name": ?"NAME")',
            tuple(
                f'{{"name":{space}"NAME",{space}"{key}":{space}'
                for space in (" ", "")
                for key in ("parameters", "arguments")
            ),
            "}",
            "; ",
        ),
    ),
)
LLAMA_3 = replace(HERMES, syntaxes=HERMES.syntaxes[::-1], endings=("<|eom_id|>",))
QWEN_XML = AnswerFormat(
    (
        CallRegion(
            rf"(<tool_call>\s*)?<function={NAME}>",  # Models often leave out the outer tag.
            TaggedArguments(
                r"<parameter=(?P<key>[^>\n]*)>\n?",
                r"\n?</parameter>(?=\s*(<parameter=|</function>|\Z))",
            ),
            r"</function>(\s*</tool_call>)?",
        ),
    ),
    tuple(
        CallSyntax(
            trigger,
            (f"{before}<function=NAME>\n",),
            f"</function>{after}",
            pairs=Pairs("<parameter=KEY>\n", "\n</parameter>\n"),
        )
        for trigger, before, after in (
            (_trigger("<tool_call>"), "<tool_call>\n", "\n</tool_call>"),
            ("<function=", "", ""),
        )
    ),
)
GEMMA_QUOTE = '<|"|>'
GEMMA_4 = AnswerFormat(
    (
        CallRegion(
            rf"<\|tool_call>call:{NAME}",
            JsonArguments(((GEMMA_QUOTE, GEMMA_QUOTE),)),
            r"<tool_call\|>",
        ),
    ),
    (
        CallSyntax(
            _trigger("<|tool_call>"),
            ("<|tool_call>call:NAME{",),
            "}<tool_call|>",
            "",
            pairs=Pairs("KEY:", "", ",", GEMMA_QUOTE),
        ),
    ),
    Reasoning("<|channel>thought", "<channel|>"),
    endings=("<|tool_response>", "<turn|>"),
)
HARMONY = AnswerFormat(
    (
        CallRegion(
            rf"(<\|channel\|>\w+)? ?to=functions\.{NAME}"
            r"(<\|channel\|>\w+)? ?(<\|constrain\|>)? ?\w*<\|message\|>",
            JsonArguments(),
        ),
    ),
    (
        CallSyntax(
            r"(\A|<\|channel\|>\w+|<\|start\|>assistant) ?(?P<call>to=functions)",
            (
                "to=functions.NAME <|constrain|>json<|message|>",
                "to=functions.NAME<|channel|>commentary json<|message|>",
                "to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>",
            ),
            separator=None,
            lead="<|channel|>commentary ",
        ),
    ),
    Reasoning("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    hidden=(
        r"<\|channel\|>(final|commentary)( ?<\|constrain\|> ?\w+)?<\|message\|>",
        r"<\|start\|>assistant",
        r"<\|end\|>",
    ),
    content_lead="<|channel|>final<|message|>",
    endings=("<|return|>", "<|call|>"),
)
LFM2 = AnswerFormat(
    (CallRegion(r"<\|tool_call_start\|>", PythonCalls(), r"<\|tool_call_end\|>"),),
    (
        CallSyntax(
            _trigger("<|tool_call_start|>"),
            ("NAME(",),
            ")",
            ", ",
            "<|tool_call_start|>[",
            "]<|tool_call_end|>",
            Pairs("KEY=", "", ", ", None),
        ),
    ),
)
GRANITE_3 = _listed("<|tool_call|>")
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK = AnswerFormat(
    (
        CallRegion(
            rf"({_CALLS})?{_CALL}(function{_SEPARATOR})?{NAME}({_SEPARATOR}|\s*```json)",
            JsonArguments(),
            rf"(```)?{_CALL_END}({_CALLS_END})?",
        ),
    ),
    (
        CallSyntax(
            _trigger(_CALLS),
            (f"{_CALL}function{_SEPARATOR}NAME\n```json\n",),
            f"\n```{_CALL_END}",
            open=_CALLS,
            close=_CALLS_END,
        ),
    ),
)

# The first row whose marker a model has gives its format.
FORMATS = {
    "<|channel|>": HARMONY,
    "<|tool_call>": GEMMA_4,
    "<parameter=": QWEN_XML,
    "</arg_key>\n": _glm("\n"),
    "<arg_key>": _glm(""),
    "<|tool_call_start|>": LFM2,
    "<|tool_list_start|>": LFM2,
    "<tool_call>": HERMES,
    "[CALL_ID]": _mistral_named("[CALL_ID]NONCE[ARGS]"),
    "[ARGS]": _mistral_named("[ARGS]"),
    "[TOOL_CALLS]": _mistral(_listed("[TOOL_CALLS]").syntaxes[0]),
    "<TOOLCALL>": _listed("<TOOLCALL>", "</TOOLCALL>"),
    "<|tool_call|>": GRANITE_3,
    _CALLS: DEEPSEEK,
    "<|python_tag|>": LLAMA_3,
    "<|start_header_id|>ipython": LLAMA_3,
}


def family_format(template: str, added_tokens: Container[str]) -> AnswerFormat:
    """Returns the format whose marker is in the chat template, or else among the added tokens.

    Hermes' calls are read in every one, since a fine-tune of any family may write them.
    """
    sources = template, added_tokens
    known = (each for source in sources for marker, each in FORMATS.items() if marker in source)
    format = next(known, HERMES)
    format = replace(format, regions=tuple(dict.fromkeys([*format.regions, HERMES.regions[0]])))
    openers = (each for source in sources for each in ("<think>", "[THINK]") if each in source)
    if next(openers, None) == "[THINK]":
        return replace(format, reasoning=MISTRAL_REASONING, keeps_reasoning_inline=True)
    return format
