"""Applies vLLM's `chat_template_content_format` to a conversation before it is rendered."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import check_choice
from forerun.text.chat_template import part_text

CONTENT_FORMATS = ("auto", "string", "openai")


def in_content_format(conversation: Any, content_format: str) -> Any:
    """Makes each message's content one string (`string`) or a list of parts (`openai`).

    With `auto` it stays as it is given. Whatever is malformed is left for the renderer to name.
    """
    chosen = check_choice("chat_template_content_format", content_format, CONTENT_FORMATS)
    if chosen == "auto" or not isinstance(conversation, list | tuple):
        return conversation
    return [_converted(message, chosen) for message in conversation]


def _converted(message: Any, content_format: str) -> Any:
    content = message.get("content") if isinstance(message, Mapping) else None
    if content_format == "string" and isinstance(content, list):
        return {**message, "content": "\n".join(map(part_text, content))}
    if content_format == "openai" and isinstance(content, str):
        return {**message, "content": [{"type": "text", "text": content}]}
    return message
