"""Reads the tools of any protocol, and describes each as a function, which is all a model knows."""

import json
import re
from typing import Any, NamedTuple

from pydantic import BeforeValidator

from forerun.chat.conversation import Json, function_tool
from forerun.chat.dialects import CUSTOM_KEY
from forerun.server.fields import log_ignored

# Tools whose types begin so run at their providers. Agents offer some of them unasked.
HOSTED = (
    *("web_search", "web_fetch", "file_search", "tool_search", "code_interpreter", "mcp"),
    *("code_execution", "programmatic_tool_calling", "image_generation", "advisor", "clock"),
)
ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
TEXTS = {"type": "array", "items": TEXT}


class BuiltIn(NamedTuple):
    """Describes a tool that runs in the client, and that a provider's models know by its type."""

    description: str
    required: Json  # the schemas of its arguments
    optional: Json = {}  # noqa: RUF012

    @property
    def parameters(self) -> Json:
        properties = self.required | self.optional
        return {"type": "object", "properties": properties, "required": list(self.required)}


def _is_hosted(tool: Any) -> bool:
    match tool:
        case {"execution": "client"}:
            return False
        case {"type": "shell", "environment": {"type": str(place)}}:
            return place != "local"
        case {"type": str(kind)}:
            return kind.startswith(HOSTED)
    return False


def undated(kind: str) -> str:
    """Returns a tool's type without the date that Anthropic gives each version."""
    name, _, date = kind.rpartition("_")
    return name if date.isdecimal() else kind


def callable_tools(*kinds: str) -> BeforeValidator:
    """Leaves out the hosted tools, and refuses any other whose type is none of these."""

    def kept(tools: Any) -> Any:
        if not isinstance(tools, list):
            return tools
        log_ignored("tools that run at a provider", (t["type"] for t in tools if _is_hosted(t)))
        tools = [tool for tool in tools if not _is_hosted(tool)]
        for tool in tools:
            kind = tool.get("type") if isinstance(tool, dict) else None
            if isinstance(kind, str) and undated(kind) not in kinds:
                raise ValueError(f"the type {kind!r:.80} is not supported; declare a function")
        return tools

    return BeforeValidator(kept)


def paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def custom_tool(name: str, description: str | None, format: Json | None) -> Json:
    """Returns the function for a tool that takes free text. A regex binds that text, and the model
    is shown any other grammar.
    """
    text: Json = TEXT | {"description": "The tool's whole input, as plain text."}
    is_strict = False
    match (format or {}).get("grammar", format):  # Chat completions nest the grammar.
        case {"syntax": "regex", "definition": str(regex)}:
            text["pattern"], is_strict = f"^(?:{ANCHORS.sub('', regex)})$", True
        case {"definition": str(grammar)}:
            description = paragraphs(description, f"The input follows this grammar:\n{grammar}")
    return function_tool(name, description, BuiltIn("", {CUSTOM_KEY: text}).parameters, is_strict)


def parsed_arguments(arguments: str) -> Json:
    """Returns the arguments of a sound call, or none if Python cannot hold one of their numbers."""
    try:
        parsed: Json = json.loads(arguments)
        json.dumps(parsed, allow_nan=False)
    except ValueError:
        return {}
    return parsed


def custom_input(arguments: str) -> str:
    """Returns the text of a custom tool's call. If the model has written more than one string, the
    tool gets the whole JSON, and can tell it what is wrong.
    """
    match list(parsed_arguments(arguments).values()):
        case [str(text)]:
            return text
    return arguments
