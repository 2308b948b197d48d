"""Takes the images out of a conversation, and leaves a mark for each in its message's text.

So all that rewrites a conversation goes on working with plain strings.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun.text.chat_template import IMAGE_MARK, image_mark, part_text

UNREAD = "[image, which this model cannot read]"


def without_images(messages: Any, is_readable: bool) -> tuple[Any, list[object]]:
    """Returns the messages with marks, and the images by their numbers. An agent cannot take a
    tool's result back, so an image in one that is not readable becomes a note to the model.
    """
    images: list[object] = []

    def marked(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list) or all(_image_in(part) is None for part in content):
            return message
        text, separator = "", ""
        for part in content:
            image = _image_in(part)
            if image is not None and (is_readable or message.get("role") != "tool"):
                text, separator = text + image_mark(len(images)), ""
                images.append(image)
            else:
                own = part_text(part) if image is None else UNREAD
                text, separator = text + separator + own, "\n"
        return {**message, "content": text}

    is_list = isinstance(messages, Sequence) and not isinstance(messages, str)
    return [*map(marked, messages)] if is_list else messages, images


def in_order(turns: Sequence[Mapping[str, Any]], images: list[object]) -> list[object]:
    """Returns the images in the order that their marks have in the rewritten conversation."""
    texts = [turn["content"] for turn in turns] if images else []
    return [images[int(number)] for text in texts for number in IMAGE_MARK.findall(text)]


def _image_in(part: object) -> object:
    match part:
        case {"image_url": {"url": image}} | {"image_url": image} | {"image_pil": image}:
            return image
        case {"type": "image", "image": image} | {"type": "image", "url": image}:
            return image
    return None
