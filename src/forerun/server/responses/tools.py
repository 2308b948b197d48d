"""Defines the tools of /v1/responses, and the item that a call of each becomes."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from forerun.chat.conversation import Json, function_tool
from forerun.server.bodies import MOST_TOOLS, InPieces, Open, ToolName
from forerun.server.tools import (
    INTEGER,
    TEXT,
    TEXTS,
    BuiltIn,
    callable_tools,
    custom_input,
    custom_tool,
    paragraphs,
    parsed_arguments,
)

BUILT_IN = {
    "shell": BuiltIn(
        "Runs shell commands on the user's machine, in order, and returns their output.",
        {"commands": TEXTS},
        {"timeout_ms": INTEGER, "max_output_length": INTEGER},
    ),
    "local_shell": BuiltIn(
        "Runs a program on the user's machine, and returns its output. The command is the program "
        'and its arguments, such as ["bash", "-lc", "ls"].',
        {"command": TEXTS},
        {"working_directory": TEXT, "timeout_ms": INTEGER},
    ),
    "apply_patch": BuiltIn(
        "Creates, updates or deletes one file. To create one, begin each line of the diff with +. "
        "To update one, begin each hunk with a line of @@, and each of its lines with a space to "
        "keep it, - to remove it or + to add it. Hunks have no line numbers.",
        {"type": TEXT | {"enum": ["create_file", "update_file", "delete_file"]}, "path": TEXT},
        {"diff": TEXT},
    ),
    "tool_search": BuiltIn("Finds further tools.", {}, {"query": TEXT}),
}
# The item of a built-in tool's call has the arguments in this field, with these defaults.
CALL_FIELDS: dict[str, tuple[str, Json]] = {
    "shell": ("action", {}),
    "local_shell": ("action", {"type": "exec", "env": {}}),
    "apply_patch": ("operation", {}),
    "tool_search": ("arguments", {}),
}


def full_name(namespace: str | None, name: str) -> str:
    """Returns the name that the model knows a tool by."""
    return f"{namespace}__{name}" if namespace else name


class Tool(Open):
    type: str = "function"
    name: ToolName
    namespace: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None  # of a custom tool
    environment: Json | None = None  # of a shell

    @model_validator(mode="before")
    @classmethod
    def _name_built_in(cls, given: Any) -> Any:
        match given:
            case {"type": str(kind)} if kind in BUILT_IN:
                return given | {"name": kind}
        return given

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)

    def as_function(self) -> Json:
        if self.type == "custom":
            return custom_tool(self.full_name, self.description, self.format)
        description, parameters = self.description, self.parameters
        if known := BUILT_IN.get(self.type):
            skills = (self.environment or {}).get("skills")
            listed = f"These skills are on it: {json.dumps(skills)}" if skills else None
            description = paragraphs(description or known.description, listed)
            parameters = parameters or known.parameters
        return function_tool(self.full_name, description, parameters, self.strict)

    def call_item(self, arguments: str) -> Json:
        """Returns the fields of a call's item. A built-in tool's call whose arguments do not fit
        that item comes as a function's, which the client can answer with an error.
        """
        named = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.type == "custom":
            return {"type": "custom_tool_call", **named, "input": custom_input(arguments)}
        if known := BUILT_IN.get(self.type):
            (field, defaults), values = CALL_FIELDS[self.type], parsed_arguments(arguments)
            if values.get("type") in ("create_file", "update_file"):
                defaults = {"diff": ""}
            if all(_fits(values.get(key), schema) for key, schema in known.required.items()):
                place = {"execution": "client"} if self.type == "tool_search" else {}
                return {"type": f"{self.type}_call", field: defaults | values, **place}
        return {"type": "function_call", **named, "arguments": arguments}


def _fits(value: object, schema: Json) -> bool:
    """Says whether a value is the string, or the list of them, that a schema asks for."""
    if "items" in schema:
        return isinstance(value, list) and all(_fits(each, schema["items"]) for each in value)
    return isinstance(value, str) and value in schema.get("enum", [value])


def _flattened(tools: Any) -> Any:
    """Puts the tools of each namespace in its place. The first of them gets its description."""
    if not isinstance(tools, list):
        return tools
    flat = []
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": name, "tools": list(own)}:
                members = [t | {"namespace": name} if isinstance(t, dict) else t for t in own]
                match tool.get("description"), members:
                    case str(text), [dict(first), *_] if text:
                        first["description"] = f"{text}\n\n{first.get('description') or ''}".strip()
                flat += members
            case _:
                flat.append(tool)
    return flat


Tools = Annotated[
    list[Tool],
    Field(max_length=MOST_TOOLS),
    InPieces,
    callable_tools("function", "custom", *BUILT_IN),
    BeforeValidator(_flattened),
]
