"""Reads the items of a request's input as messages."""

from typing import Annotated, Any

from forerun.chat.conversation import Json
from forerun.chat.dialects import CUSTOM_KEY
from forerun.chat.turn import function_call
from forerun.errors import ParameterError
from forerun.server.bodies import InPieces, Open
from forerun.server.fields import STATELESS
from forerun.server.parts import content_of, record_of, text_of
from forerun.server.responses.tools import BUILT_IN, CALL_FIELDS, Tools, full_name

TOOL_LISTS = ("additional_tools", "tool_search_output")  # Their tools are offered too.
HOSTED_CALLS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)


class Item(Open):
    type: str = "message"
    id: str | None = None
    role: str | None = None
    content: str | Annotated[list[Any], InPieces] | None = None
    summary: Annotated[list[Any], InPieces] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    status: Any = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None
    tools: Tools | None = None


def add_item(messages: list[Json], item: Item) -> None:
    """Adds an item to the messages. Reasoning, text and calls in a row are one assistant's turn."""

    def turn(*without: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def add_call(name: str, arguments: object) -> None:
        turn().setdefault("tool_calls", []).append(function_call(call_id, name, arguments))

    def add_result(content: object) -> None:
        messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    call_id = item.call_id or item.id or ""
    match item.type:
        case "message" if item.role == "assistant":
            turn("content")["content"] = text_of(item.content, "input")
        case "message":
            if item.role is None:
                raise ParameterError("a message needs a role", "input")
            messages.append({"role": item.role, "content": content_of(item.content, "input")})
        case "reasoning":
            if text := text_of(item.content or item.summary, "input"):
                turn("content", "tool_calls", "reasoning")["reasoning"] = text
        case "function_call" | "custom_tool_call":
            if item.name is None or item.call_id is None:
                raise ParameterError(f"a {item.type} needs a name and a call_id", "input")
            arguments = item.arguments if item.type == "function_call" else {CUSTOM_KEY: item.input}
            add_call(full_name(item.namespace, item.name), arguments)
        case "shell_call" | "local_shell_call" | "apply_patch_call" | "tool_search_call":
            name = item.type.removesuffix("_call")
            add_call(name, _as_written(name, getattr(item, CALL_FIELDS[name][0])))
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            add_result(content_of(item.output, "input", is_result=True))
        case "shell_call_output":
            outputs = item.output if isinstance(item.output, list) else [item.output]
            add_result("\n".join(map(_shell_output, outputs)))
        case "apply_patch_call_output":
            add_result(f"{item.status}\n{text_of(item.output, 'input', is_result=True)}".strip())
        case "tool_search_output":
            add_result(f"Found: {', '.join(tool.full_name for tool in item.tools or ()) or 'none'}")
        case "additional_tools":
            pass
        case kind if kind in HOSTED_CALLS:  # Such an item has both a call and its result.
            unread = {"id", "type", "status", "result"}  # A result is an image's data.
            if record := item.model_dump(exclude=unread, exclude_none=True):
                add_call(kind.removesuffix("_call"), {})
                add_result(record_of(record))
        case kind:
            advice = f": {STATELESS.advice}" if kind in ("item_reference", "compaction") else ""
            raise ParameterError(f"an item of type {kind!r:.80} is not supported{advice}", "input")


def _as_written(tool: str, arguments: object) -> object:
    """Returns the arguments in the schema's order and without defaults, as the model most likely
    wrote them, so that the prefix cache has the call.
    """
    if not isinstance(arguments, dict):
        return arguments
    ordered, defaults = dict.fromkeys(BUILT_IN[tool].parameters["properties"]), CALL_FIELDS[tool][1]
    merged = ordered | arguments
    return {key: each for key, each in merged.items() if each not in (None, defaults.get(key))}


def _shell_output(output: object) -> str:
    match output:
        case {"stdout": str(stdout), "stderr": str(stderr), "outcome": dict(outcome)}:
            ending = f"exit code {outcome['exit_code']}" if "exit_code" in outcome else "timed out"
            return "\n".join(filter(None, (stdout, stderr, f"[{ending}]")))
    raise ParameterError("a shell's output needs stdout, stderr and an outcome", "input")
