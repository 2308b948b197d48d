"""Renders a conversation as the prompt that a model gets."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from forerun.chat.abilities import REASONING_KEYS, abilities_of
from forerun.chat.families import family_format
from forerun.chat.format import AnswerFormat
from forerun.chat.history import fitted
from forerun.chat.images import in_order, without_images
from forerun.text.chat_template import plain_messages, render, select_template
from forerun.text.shield import Shield
from forerun.text.tokenizer import Tokenizer

CACHED_TEMPLATES = 8


class ChatStyle(NamedTuple):
    """Holds a chat template, and what follows from it and the model's tokens."""

    template: str
    format: AnswerFormat
    special: dict[str, int]  # the special tokens that are markers of the format
    tags: dict[str, int]  # the markers that are added tokens, but not special ones
    shield: Shield | None


class Rendered(NamedTuple):
    """Holds a prompt's text with the shield's marks in it, and the function that encodes that."""

    text: str
    encode: Callable[[str], list[int]]
    images: Sequence[object] = ()  # in the order of their placeholders


class ChatRenderer:
    """Renders conversations for one model. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, splits_special_tokens: bool, image_text: str = ""
    ) -> None:
        """`image_text` is what stands for an image in a prompt, if the model reads any."""
        self._image_text = image_text
        self._tokenizer, self._has_shield = tokenizer, splits_special_tokens
        self._style = lru_cache(CACHED_TEMPLATES)(self._find_style)

    def style(self, chosen: str | None = None, has_tools: bool = False) -> ChatStyle:
        return self._style(select_template(self._tokenizer.templates, chosen, has_tools))

    def render(
        self,
        messages: Any,
        /,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_content_format: str = "auto",
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> Rendered:
        """Renders a conversation. Further arguments are the template's variables."""
        messages, images = without_images(messages, is_readable=bool(self._image_text))
        style, turns = self.style(chat_template, tools is not None), plain_messages(messages)
        offered: Any = tools
        if shield := style.shield:
            turns, offered = [_marked(turn, style, shield) for turn in turns], shield.marked(tools)
            if "documents" in variables:
                variables["documents"] = shield.marked(variables["documents"])
        if offered and not all(isinstance(tool, Mapping) for tool in offered):
            turns, _ = fitted(turns, None, abilities_of(style.template), style.format)
        else:
            turns, offered = fitted(turns, offered, abilities_of(style.template), style.format)
        text = render(
            style.template,
            turns,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            content_format=chat_template_content_format,
            image_text=self._image_text,
            variables=self._tokenizer.special_tokens_map | variables | {"tools": offered},
        )
        encode = shield.encode if shield else self._tokenizer.encode_chat
        return Rendered(text, encode, in_order(turns, images))

    def _find_style(self, template: str) -> ChatStyle:
        tokenizer = self._tokenizer
        added = {
            token.content: (index, token.special)
            for index, token in tokenizer.backend.get_added_tokens_decoder().items()
        }
        format = family_format(template, added)
        if tokenizer._response_template:
            from forerun.chat.response_template import with_response_template  # It brings `regex`.

            format = with_response_template(format, tokenizer._response_template)
        markers = format.markers
        special = {text: index for text, (index, is_special) in added.items() if is_special}
        tags = {
            text: index
            for text, (index, is_special) in added.items()
            if not is_special and _is_tag(text) and (text in template or text in markers)
        }
        shield = Shield(tokenizer, special | tags) if self._has_shield else None
        own = {text: index for text, index in special.items() if text in markers}
        return ChatStyle(template, format, own, tags, shield)


def _is_tag(text: str) -> bool:
    return len(text) > 2 and text[0] + text[-1] in ("<>", "[]")


def _marked(turn: dict[str, Any], style: ChatStyle, shield: Shield) -> dict[str, Any]:
    """Marks a message. The assistant's own words keep their tokens, and a system message keeps the
    tags with which it may teach a format.
    """
    own = ("role", "content", *REASONING_KEYS) if turn["role"] == "assistant" else ("role",)
    kept = style.tags if turn["role"] in ("system", "developer") else ()
    return {key: each if key in own else shield.marked(each, kept) for key, each in turn.items()}
