"""Turns a model's Markdown into HTML that can neither run nor load anything."""

import re
import time
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun.server.errors import ApiError

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

MOST_CHARACTERS = 200_000
MOST_SECONDS = 1.0  # of the CPU, for one text
MOST_DEPTH = 100  # of elements; the sanitizer's time grows with its square
MOST_LINK_CHARACTERS = 2 * MOST_CHARACTERS  # A reference repeats its address at each use.
TURN_SECONDS = 0.0005  # for which the parser keeps the interpreter from the engine's thread
BLOCK_TAGS = {"blockquote", "hr", "li", "ol", "p", "pre", "ul", *(f"h{n}" for n in range(1, 7))}
TABLE_TAGS = {"table", "tbody", "td", "th", "thead", "tr"}
INLINE_TAGS = {"a", "br", "code", "em", "s", "strong"}
ATTRIBUTES = {
    "*": set(),
    "a": {"href", "title"},
    "code": {"data-language"},
    "ol": {"start"},
    "td": {"align"},
    "th": {"align"},
}
SCHEMES = {"http", "https", "mailto"}


class Rendered(NamedTuple):
    """Holds a text's HTML in two parts, so that a text that grows need not be sent whole again."""

    settled: str  # the blocks that further text would not change
    lines: int  # that those blocks take in the text
    tail: str


class _Clock:
    """A Clock ends a rendering that takes too long, and lets other threads run meanwhile."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MOST_SECONDS
        self._turn_end = time.perf_counter() + TURN_SECONDS

    def check(self) -> None:
        if time.perf_counter() < self._turn_end:
            return
        if time.thread_time() > self._deadline:
            raise _too_intricate()
        time.sleep(0)
        self._turn_end = time.perf_counter() + TURN_SECONDS


def render(text: str) -> Rendered:
    if len(text) > MOST_CHARACTERS:
        raise ApiError(f"the text is over {MOST_CHARACTERS:,} characters", 413, "text")
    text = re.sub(r"[\ud800-\udfff]", "\ufffd", re.sub(r"\r\n?", "\n", text))
    parser, clock = _parser(), _Clock()
    tokens = parser.parse(text, {"clock": clock})
    _check_size(tokens)
    for token in tokens:
        clock.check()
        _adapt(token)
    # A block ends those before it only once its first line is whole: "2" may become a list's item.
    whole_lines, cut, lines = text.count("\n"), 0, 0
    for index, token in enumerate(tokens):
        if index and token.level == 0 and token.map and token.map[0] < whole_lines:
            cut, lines = index, token.map[0]
    return Rendered(_html(tokens[:cut]), lines, _html(tokens[cut:]))


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            """Refuses relative addresses too, which would lead to this server's routes."""
            scheme, colon, _ = url.partition(":")
            return bool(colon) and scheme.lower() in SCHEMES

    def check_clock(state: Any, *_: object) -> bool:
        state.env["clock"].check()
        return False

    parser = Parser("js-default", {"breaks": True, "html": False, "maxNesting": 30})
    # The parser tries its rules in order at each place, so the first one sees all of its progress.
    ended_blocks = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.before("table", "clock", check_clock, {"alt": ended_blocks})
    parser.inline.ruler.before("text", "clock", check_clock)
    return parser


def _check_size(tokens: Sequence["Token"]) -> None:
    """Refuses a short text whose HTML would be huge or very deep."""
    depth = link_characters = 0
    for token in (each for block in tokens for each in block.children or [block]):
        depth += token.nesting
        link_characters += sum(len(str(value)) for value in token.attrs.values())
        if depth > MOST_DEPTH or link_characters > MOST_LINK_CHARACTERS:
            raise _too_intricate()


def _adapt(token: "Token") -> None:
    """Rewrites what the page's security policy would block: inline styles, and images."""
    if style := token.attrs.pop("style", None):
        token.attrs["align"] = str(style).removeprefix("text-align:")
    if token.type == "fence" and token.info.strip():
        token.attrs["data-language"] = token.info.split()[0][:40]
    if token.children:
        token.children = _without_images(token.children)


def _without_images(tokens: Sequence["Token"]) -> list["Token"]:
    """Puts a link in each image's place, or only its description if it is in a link already."""
    from markdown_it.token import Token

    kept, open_links = [], 0
    for token in tokens:
        open_links += token.nesting if token.tag == "a" else 0
        if token.type != "image":
            kept.append(token)
            continue
        words = Token("text", "", 0, content=f"[image: {token.content or token.attrs['src']}]")
        link = Token("link_open", "a", 1, {"href": token.attrs["src"]})
        kept += [words] if open_links else [link, words, Token("link_close", "a", -1)]
    return kept


def _html(tokens: Sequence["Token"]) -> str:
    import nh3

    if not tokens:
        return ""
    return nh3.clean(
        _parser().renderer.render(tokens, _parser().options, {}),
        tags=BLOCK_TAGS | TABLE_TAGS | INLINE_TAGS,
        attributes=ATTRIBUTES,
        url_schemes=SCHEMES,
        link_rel="noopener noreferrer",
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )


def _too_intricate() -> ApiError:
    return ApiError("the text is too intricate to render", 422, "text")
