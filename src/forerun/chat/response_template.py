"""Reads transformers' `response_template`, in which a checkpoint describes its own answers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import regex

from forerun.errors import logger
from forerun.models import answers

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_VALUE_GROUP = regex.compile(r"\(\?P?<value>(?:[^()\\]|\\.)*\)")


def with_response_template(
    format: answers.AnswerFormat, template: Mapping[str, Any]
) -> answers.AnswerFormat:
    """Returns the format with the template's fields before its own. A field that cannot be used
    is passed over with a warning, since the model still answers without it.
    """
    fields: Any = template.get("fields")
    for name, field in (fields if isinstance(fields, Mapping) else {"fields": fields}).items():
        try:
            format = _with_field(format, name, field)
        except (ValueError, TypeError, KeyError, AttributeError, regex.error) as error:
            logger.warning(
                "the response_template's field %.40r cannot be used: %.200s", name, error
            )
    return format


def _with_field(
    format: answers.AnswerFormat, name: str, field: Mapping[str, Any]
) -> answers.AnswerFormat:
    open, close = _pattern(field, "open"), _pattern(field, "close")
    if name in REASONING_FIELDS:
        markers = _literal(field, "open").rstrip(), _literal(field, "close").strip()
        if markers == format.reasoning[:2]:
            return format
        return replace(format, reasoning=answers.Reasoning(*markers))
    if name == "content":
        return replace(format, hidden=(*format.hidden, *filter(None, (open, close))))
    if name != "tool_calls":
        return format
    if not open:
        raise ValueError("it has no opener")
    region = answers.CallRegion(open, _body(field, open), close)
    syntaxes = format.syntaxes
    if isinstance(region.body, answers.JsonCalls) and "open" in field:
        own = _json_syntax(field, region.body)
        if _literal(field, "open").strip() not in format.markers:
            syntaxes = own, *syntaxes
    return replace(format, regions=(region, *format.regions), syntaxes=syntaxes)


def _pattern(field: Mapping[str, Any], key: str) -> str:
    texts = field.get(key, [])
    ordered = sorted([texts] if isinstance(texts, str) else texts, key=len, reverse=True)
    pattern: str = field.get(f"{key}_pattern") or "|".join(map(regex.escape, ordered))
    if pattern and regex.fullmatch(pattern, ""):
        if key == "open":
            raise ValueError("its opener can be empty")
        return ""  # The region goes on to the end of the answer.
    return pattern


def _literal(field: Mapping[str, Any], key: str) -> str:
    """Returns a marker as text. A pattern will do if it is text, with or without space around."""
    if texts := field.get(key):
        return str(texts if isinstance(texts, str) else texts[0])
    pattern = regex.sub(r"\\[sn][*+?]", "", field[f"{key}_pattern"])
    text: str = regex.sub(r"\\(\W)", r"\1", pattern.replace(r"\n", "\n"))
    if not regex.fullmatch(pattern, text):
        raise ValueError(f"its {key}_pattern is no plain marker")
    return text


def _body(field: Mapping[str, Any], open: str) -> Any:
    kind, options = field.get("content"), field.get("content_args", {})
    if kind == "python-call-list":
        return answers.PythonCalls()
    function = field.get("transform") or {}
    function = function.get("function", function)
    name, arguments = (
        str(function.get(key, key) if isinstance(function, Mapping) else key).strip("{}")
        for key in ("name", "arguments")
    )
    if name not in regex.compile(open).groupindex:
        if kind != "json":
            raise ValueError("its opener does not capture the tool's name")
        name, arguments = (each.removeprefix("content.") for each in (name, arguments))
        return answers.JsonCalls((name,), (arguments, "parameters"))
    if name != "name":
        raise ValueError("the group that captures the tool's name must be called name")
    if kind == "json":
        return answers.JsonArguments(tuple(map(tuple, options.get("string_delims", ()))))
    if kind == "kv-lines":
        middle, end = options.get("kv_sep", ":"), regex.escape(options.get("line_sep", "\n"))
        closer = _pattern(field, "close") or r"\Z"
        key = rf"(?P<key>[\w.-]+) *{regex.escape(middle)} *"
        return answers.TaggedArguments(key, rf" *(?:{end}|(?={closer})|\Z)")
    if kind == "xml-inline":
        before, after = _VALUE_GROUP.split(options["tag_pattern"])
        regex.compile(before), regex.compile(after)
        return answers.TaggedArguments(before, after)
    raise ValueError(f"its content is {kind!r}")


def _json_syntax(field: Mapping[str, Any], body: answers.JsonCalls) -> answers.CallSyntax:
    open, close = _literal(field, "open"), _literal(field, "close") if "close" in field else ""
    head = f'{{"{body.name_keys[0]}": "NAME", "{body.argument_keys[0]}": '
    trigger = regex.escape(open.strip()[:-1] or open)
    if field.get("transform_each"):
        return answers.CallSyntax(trigger, (head,), "}", ", ", f"{open}[", f"]{close}")
    return answers.CallSyntax(trigger, (open + head,), f"}}{close}")
