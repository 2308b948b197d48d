"""Reads content that is given as a list of parts, in any of the protocols."""

import json
from collections.abc import Iterator
from typing import Any

from forerun.errors import ParameterError
from forerun.images import DATA_URL


def content_of(content: object, param: str, is_result: bool = False) -> str | list[Any]:
    """Returns the parts' text or, if there is an image, the parts in the form of chat completions.

    A tool's result may have other parts, since an agent cannot take one back: each stands as a
    note to the model.
    """
    parts: list[Any] = []
    for part in _flat_parts(content):
        url = _image_url(part)
        if url is not None and (not is_result or DATA_URL.match(url)):
            parts.append({"type": "image_url", "image_url": {"url": url}})
        else:
            parts.append(text_of(part, param, is_result))
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def text_of(content: object, param: str, is_result: bool = False) -> str:
    """Returns the text of content that may have no image."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in _flat_parts(content):
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "tool_reference", "tool_name": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if is_result:
                texts.append(f"[{kind:.40}, which this model cannot read]")
            case _:
                got = part.get("type") if isinstance(part, dict) else part
                raise ParameterError(
                    f"content can have only text parts, or a user's images, got {got!r:.80}", param
                )
    return "\n".join(texts)


def record_of(value: object) -> str:
    """Returns what a hosted tool has done as JSON, less what only its provider can decrypt."""

    def legible(value: object) -> object:
        if isinstance(value, dict):
            return {k: legible(v) for k, v in value.items() if not k.startswith("encrypted_")}
        return list(map(legible, value)) if isinstance(value, list) else value

    return json.dumps(legible(value), ensure_ascii=False)


def _flat_parts(content: object) -> Iterator[object]:
    """Yields the parts, with a document's or a search result's heading and parts in its place."""
    for part in content if isinstance(content, list) else [content]:
        match part:
            case (
                {"type": "search_result", "content": own}
                | {"type": "document", "source": {"type": "content", "content": own}}
                | {"type": "document", "source": {"type": "text", "data": own}}
            ):
                assert isinstance(part, dict)
                heading = map(part.get, ("title", "source", "context"))
                yield from (each for each in heading if each and isinstance(each, str))
                yield from _flat_parts(own)
            case _:
                yield part


def _image_url(part: object) -> str | None:
    match part:
        case {"image_url": {"url": str(url)} | str(url)}:
            return url
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
        case {"type": "image", "source": {"url": str(url)}}:
            return url
    return None
