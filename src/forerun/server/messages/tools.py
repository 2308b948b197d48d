"""Defines the tools of /v1/messages."""

import json
from typing import Annotated, Any

from pydantic import Field

from forerun.chat.conversation import Json, function_tool
from forerun.server.bodies import MOST_TOOLS, InPieces, Open, ToolName
from forerun.server.tools import INTEGER, TEXT, BuiltIn, callable_tools, paragraphs, undated

_COMMANDS = ["view", "create", "str_replace", "insert"]
_EDITING = (
    "view shows a folder, or a file with any view_range of its lines. create writes file_text. "
    "str_replace replaces old_str, which must occur once, with new_str. insert puts insert_text "
    "after the line insert_line."
)
_EDITS = {
    "view_range": {"type": "array", "items": INTEGER},
    **dict.fromkeys(("file_text", "old_str", "new_str", "insert_text"), TEXT),
    "insert_line": INTEGER,
}
BUILT_IN = {
    "bash": BuiltIn(
        "Runs a command in a bash session that keeps its state, or restarts that session.",
        {},
        {"command": TEXT, "restart": {"type": "boolean"}},
    ),
    "text_editor": BuiltIn(
        f"Views and edits files. {_EDITING}",
        {"command": TEXT | {"enum": _COMMANDS}, "path": TEXT},
        _EDITS,
    ),
    "memory": BuiltIn(
        "Keeps notes between conversations, as files under /memories. View that folder before you "
        f"begin a task. {_EDITING} delete removes path, and rename moves old_path to new_path.",
        {"command": TEXT | {"enum": [*_COMMANDS, "delete", "rename"]}},
        dict.fromkeys(("path", "old_path", "new_path"), TEXT) | _EDITS,
    ),
}
# The first editors can undo, and take the text to insert as new_str.
_FIRST_EDITOR = BuiltIn(
    f"Views and edits files. {_EDITING.replace('insert_text', 'new_str')} undo_edit takes back the "
    "last edit.",
    {"command": TEXT | {"enum": [*_COMMANDS, "undo_edit"]}, "path": TEXT},
    {key: each for key, each in _EDITS.items() if key != "insert_text"},
)
VERSIONS = dict.fromkeys(("text_editor_20241022", "text_editor_20250124"), _FIRST_EDITOR)


class Tool(Open):
    type: str | None = None
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        description, parameters, kind = self.description, self.input_schema, self.type or ""
        if known := VERSIONS.get(kind) or BUILT_IN.get(undated(kind)):
            description, parameters = known.description, known.parameters
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = paragraphs(description, f"Examples of its input: {examples}")
        return function_tool(self.name, description, parameters, self.strict)


Tools = Annotated[
    list[Tool], Field(max_length=MOST_TOOLS), InPieces, callable_tools("custom", *BUILT_IN)
]
