"""Reads the text of content that is given as a list of parts."""

from forerun.errors import ParameterError


def text_of(content: object, param: str, is_result: bool = False) -> str:
    """Returns the parts' text. A tool's result may have other parts, since an agent cannot take
    one back: each stands as a note to the model.
    """
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                texts.append(text)
            case {"type": "tool_reference", "tool_name": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if is_result:
                texts.append(f"[{kind:.40}, which this model cannot read]")
            case _:
                got = part.get("type") if isinstance(part, dict) else part
                raise ParameterError(f"content can have only text parts, got {got!r:.80}", param)
    return "\n".join(texts)
