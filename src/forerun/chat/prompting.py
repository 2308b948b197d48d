"""Renders a conversation as the prompt that a model gets."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from forerun.chat.abilities import REASONING_KEYS, abilities_of
from forerun.chat.dialects import in_usual_form
from forerun.chat.formats import family_format
from forerun.chat.history import fitted
from forerun.chat.images import in_order, without_images
from forerun.models.answers import AnswerFormat
from forerun.text.chat_template import IMAGE_MARK, plain_messages, render, select_template
from forerun.text.escaping import Escaper, marked_in
from forerun.text.tokenizer import Tokenizer

CACHED_TEMPLATES = 8


class ChatStyle(NamedTuple):
    """Holds a chat template, and what follows from it and the model's tokens."""

    template: str
    format: AnswerFormat
    special: dict[str, int]  # the special tokens that are markers of the format
    tags: dict[str, int]  # the markers that are added tokens, but not special ones
    escaper: Escaper | None
    image_tokens: Sequence[str] = ()  # Only an image may make these.


class Rendered(NamedTuple):
    """Holds a prompt's text with the escaper's marks in it, and the function that encodes that."""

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
        self._tokenizer, self._has_escaper = tokenizer, splits_special_tokens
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
        messages, images = without_images(in_usual_form(messages), bool(self._image_text))
        style, turns = self.style(chat_template, tools is not None), plain_messages(messages)
        offered: Any = tools
        if escaper := style.escaper:
            offered = escaper.marked(tools)
            if "documents" in variables:
                variables["documents"] = escaper.marked(variables["documents"])

        def rendered(turns: list[dict[str, Any]]) -> Rendered:
            can_fit = all(isinstance(tool, Mapping) for tool in offered or ())
            abilities = abilities_of(style.template)
            turns, shown = fitted(turns, offered if can_fit else None, abilities, style.format)
            text = render(
                style.template,
                turns,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                content_format=chat_template_content_format,
                image_text=self._image_text,
                variables=self._tokenizer.special_tokens_map
                | variables
                | {"tools": shown if can_fit else offered},
            )
            encode = escaper.encode if escaper else self._tokenizer.encode_chat
            return Rendered(text, encode, in_order(turns, images))

        if escaper is None:
            return rendered(turns)
        try:
            return rendered([_marked(turn, style, escaper, keeps_own=True) for turn in turns])
        except ValueError:  # A template may refuse a marker that the model wrote out of place.
            return rendered([_marked(turn, style, escaper, keeps_own=False) for turn in turns])

    def _find_style(self, template: str) -> ChatStyle:
        tokenizer = self._tokenizer
        tokens = tokenizer.backend.get_added_tokens_decoder().items()
        added = {token.content: (index, token.special) for index, token in tokens}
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
        images = {text: index for text, (index, _) in added.items() if text in self._image_text}
        escaper = Escaper(tokenizer, special | tags | images) if self._has_escaper else None
        own = {text: index for text, index in special.items() if text in markers}
        return ChatStyle(template, format, own, tags, escaper, tuple(images))


def _is_tag(text: str) -> bool:
    return len(text) > 2 and text[0] + text[-1] in ("<>", "[]")


def _marked(
    turn: dict[str, Any], style: ChatStyle, escaper: Escaper, keeps_own: bool
) -> dict[str, Any]:
    """Marks a message. A system message keeps the tags with which it may teach a format. With
    `keeps_own`, the assistant's words keep all of their tokens but an image's.
    """
    own = ("content", *REASONING_KEYS) if keeps_own and turn["role"] == "assistant" else ()
    kept = style.tags.keys() - style.image_tokens if turn["role"] in ("system", "developer") else ()
    marked = {
        key: marked_in(each, style.image_tokens)
        if key in own and isinstance(each, str)
        else escaper.marked(each, kept)
        for key, each in turn.items()
    }
    return marked | {"role": turn["role"]}


def final_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """Returns the text of the last message, from which an answer may go on."""
    last, _ = without_images(in_usual_form(messages[-1:]), is_readable=True)
    return IMAGE_MARK.sub("", plain_messages(last)[0]["content"])
