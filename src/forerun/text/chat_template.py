"""Finds and renders chat templates as transformers does."""

import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from forerun.errors import check_choice
from forerun.files import parse_json, read_json_object, read_text

Message = Mapping[str, Any]
CONTENT_FORMATS = ("auto", "string", "openai")
# This marks where the final message ends. Its trailing space shows whether the template trims.
_END_MARK = "FORERUN_MESSAGE_END "
# A message needs one of these.
_SUBSTANCE = {"content", "tool_calls", "reasoning", "reasoning_content"}
_WAS_LISTED = "_was_listed"  # This key of a plain message says that its content came as parts.
_WRITTEN = "_written"  # This key of a call's function has its arguments as the text that came.
# An image's number follows this. Digits pass unchanged through all that edits text.
_IMAGE_FENCE = f"1{secrets.randbelow(10**24):024}"
IMAGE_MARK = re.compile(rf"{_IMAGE_FENCE}(\d{{9}})")
_BLANK_TOKENS = dict.fromkeys(("bos_token", "eos_token"), "")
_LOOP_OVER_PARTS = re.compile(r"""for\s+\w+\s+in\s+\w+(\.content|\[["']content["']\])""")


def find_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Returns a folder's chat templates by name. Template files come before the tokenizer's config,
    and that before a processor's.
    """
    files = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    stored = tokenizer_config.get("chat_template") or read_json_object(
        folder / "chat_template.json", optional=True
    ).get("chat_template", {})
    try:
        if isinstance(stored, list):
            return {entry["name"]: entry["template"] for entry in stored}
        return {"default": stored} if isinstance(stored, str) else dict(stored)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{folder}: chat_template must be a string or a list of named ones"
        ) from None


def template_text(text_or_path: str | Path) -> str:
    if isinstance(text_or_path, str) and ("{{" in text_or_path or "{%" in text_or_path):
        return text_or_path
    path = Path(os.path.expanduser(text_or_path))
    if not path.is_file():
        raise ValueError(
            f"chat_template {str(text_or_path)!r} is neither a file nor a Jinja template"
        )
    return read_text(path)


def is_batch(messages: object) -> bool:
    """Says whether this is a list of conversations, and not one."""
    return isinstance(messages, Sequence) and any(isinstance(m, list | tuple) for m in messages[:1])


def select_template(templates: Mapping[str, str], chosen: str | None, has_tools: bool) -> str:
    """Returns the template that is named or given as `chosen`, or else the model's own."""
    if chosen is not None:
        return templates.get(chosen) or template_text(chosen)
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if name not in templates:
        raise ValueError("this model has no chat template; pass one as chat_template")
    return templates[name]


def image_mark(number: int) -> str:
    return f"{_IMAGE_FENCE}{number:09}"


def render(
    template: str,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
    content_format: str = "auto",
    image_text: str = "",
    variables: Mapping[str, Any],
) -> str:
    """Renders messages, whose content the template gets as a string, as a list of parts
    (`openai`), or as it was given if the template can show that (`auto`). An image's mark becomes a
    part if the template writes `image_text` for that, and otherwise that text itself.
    """
    if add_generation_prompt and continue_final_message:
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    chosen = check_choice("chat_template_content_format", content_format, CONTENT_FORMATS)
    turns = plain_messages(messages)
    if continue_final_message:
        turns[-1]["content"] += _END_MARK
    for turn in turns:
        was_listed = turn.pop(_WAS_LISTED, False)
        if turn.get("tool_calls") and isinstance(turn["tool_calls"], list):
            form = _call_form(template)
            turn["tool_calls"] = [_call_in(form, call) for call in turn["tool_calls"]]
            if form.has_null_content and not turn["content"]:
                turn["content"] = None
                continue
        if _IMAGE_FENCE in turn["content"]:
            if chosen != "string" and _shows_images(template, turn["role"], image_text):
                turn["content"] = _parts(turn["content"])
                continue
            turn["content"] = IMAGE_MARK.sub(lambda _: image_text, turn["content"])
        as_text, as_parts = _shown_forms(template, turn["role"])
        if chosen == "openai" or (chosen == "auto" and as_parts and (was_listed or not as_text)):
            turn["content"] = _parts(turn["content"])
    text = _rendered(template, turns, add_generation_prompt, variables)
    if not text:
        raise ValueError("the chat template gives no text")
    if not continue_final_message:
        return text
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise ValueError("the chat template drops the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def _rendered(
    template: str, turns: Sequence[Message], add_generation_prompt: bool, variables: Message
) -> str:
    try:
        text: str = _compile(template).render(
            {"tools": None, "documents": None, **variables},
            messages=turns,
            add_generation_prompt=add_generation_prompt,
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {error}") from None
    return text


def _parts(text: str) -> list[dict[str, str]]:
    first, *rest = IMAGE_MARK.split(text)[::2]
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for each in rest:
        parts.append({"type": "image"})
        parts += [{"type": "text", "text": each}] if each else []
    return parts


@lru_cache(maxsize=64)
def _shown_forms(template: str, role: str) -> tuple[bool, bool]:
    """Says whether a template shows this role's text as a string, and as a list of parts."""
    if not _LOOP_OVER_PARTS.search(template):
        return True, False
    return _shows(template, role, "Sample"), _shows(template, role, _parts("Sample"))


@lru_cache(maxsize=64)
def _shows_images(template: str, role: str, image_text: str) -> bool:
    return _shows(template, role, _parts(f"{image_mark(0)}Sample"), image_text)


def _shows(template: str, role: str, content: object, further: str = "") -> bool:
    """Says whether a template writes a message's word Sample as it is, and any further text."""
    others: list[Message] = []
    if role != "user":
        as_text, _ = _shown_forms(template, "user")
        others = [{"role": "user", "content": "Hello" if as_text else _parts("Hello")}]
    own: list[Message] = [{"role": role, "content": content}]
    turns = [*own, *others] if role == "system" else [*others, *own]
    try:
        text = _rendered(template, turns, False, _BLANK_TOKENS)
    except ValueError:
        return False
    return "Sample" in text and "'Sample'" not in text and further in text


class _CallForm(NamedTuple):
    """Says how a template wants a turn of calls. Some read it only as OpenAI's API has it."""

    has_null_content: bool = False
    has_text_arguments: bool = False


@lru_cache(maxsize=16)
def _call_form(template: str) -> _CallForm:
    """Returns the first form in which a template shows a call, or else the usual one."""
    function = {"name": "Called", "arguments": {"key": "Sample"}}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    for form in (_CallForm(null, text) for null in (False, True) for text in (False, True)):
        turn = {"role": "assistant", "content": None if form.has_null_content else ""}
        called = turn | {"tool_calls": [_call_in(form, call)]}
        turns: list[Any] = [{"role": "user", "content": "Hello"}, called]
        with suppress(ValueError):
            if "Sample" in _rendered(template, turns, False, _BLANK_TOKENS):
                return form
    return _CallForm()


def _call_in(form: _CallForm, call: Any) -> Any:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        return call
    function = dict(call["function"])
    written = function.pop(_WRITTEN, None)
    if form.has_text_arguments and isinstance(function.get("arguments"), Mapping):
        function["arguments"] = written or _to_json(function["arguments"])
    return {**call, "function": function}


def plain_messages(messages: object) -> list[dict[str, Any]]:
    """Returns copies of the messages, in which each content is one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("messages must be a list of at least one {'role': ..., 'content': ...}")
    return list(map(_plain_message, messages))


def _plain_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message must be a dict with a 'role', got {message!r}")
    content, refusal = message.get("content"), message.get("refusal")
    if not refusal and not message.keys() & _SUBSTANCE:
        raise ValueError(f"a message must have 'content', got {message!r}")
    if isinstance(content, list):
        content = "\n".join(map(part_text, content))
    if not isinstance(content, str | None):
        raise ValueError(f"a message's content must be text, got {content!r}")
    if refusal:  # OpenAI's API keeps the text of a refusal apart.
        if not isinstance(refusal, str):
            raise ValueError(f"a message's refusal must be text, got {refusal!r:.80}")
        if not (content or "").endswith(refusal):
            content = f"{content}\n{refusal}" if content else refusal
    plain = {**message, "content": content or ""}
    if isinstance(message.get("content"), list):
        plain[_WAS_LISTED] = True
    if isinstance(message.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_parsed_call, message["tool_calls"]))
    return plain


def _parsed_call(call: Any) -> Any:
    """Parses a call's arguments: OpenAI's clients give JSON text, and templates want objects."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = parse_json(function["arguments"] or "{}", "arguments")
    except ValueError:  # A model wrote them, and the history has them as they were.
        return call
    both = {"arguments": arguments, _WRITTEN: function["arguments"]}
    return {**call, "function": {**function, **both}}


def part_text(part: object) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise ValueError(
            f"a message's content can have only text parts and images, got {part!r:.80}"
        )
    return text


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, whose escaping of HTML models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def check_syntax(template: str) -> None:
    try:
        _compile(template)
    except Exception as error:  # Python's own compiler has limits too, such as that on nesting.
        raise ValueError(f"the chat template cannot be compiled: {error}") from None


@lru_cache(maxsize=16)
def _compile(template: str) -> Any:
    from jinja2 import ext, parser, sandbox

    from forerun.text.go_chat import GO_HELPERS

    class GenerationTag(ext.Extension):
        """Renders just the body of {% generation %}, which marks text for training masks."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return environment.from_string(template, helpers | GO_HELPERS)
