"""The chat page's files, and the rendering of its Markdown, without a browser."""

import mimetypes
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import httpx
import pytest

from forerun.server import page
from forerun.server.errors import ApiError
from forerun.server.page import markdown

DOCUMENT = """\
# Tides

High water is at **noon**,
not ~~one~~.

1. Oban

2. Mull
   - Iona

| port | height |
| --- | ---: |
| Oban | 4.1 |

```python
def tide():

    return 1 < 2
```
> Quoted.

Heading
---
The end."""
LONGEST = markdown.MOST_CHARACTERS


def whole(text):
    rendered = markdown.render(text)
    return rendered.settled + rendered.tail


def elements(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def test_tables_code_and_strikethrough():
    html = whole(DOCUMENT)
    assert "<strong>noon</strong>,<br>\nnot <s>one</s>" in html
    assert '<td align="right">4.1</td>' in html
    assert '<code data-language="python">def tide():\n\n    return 1 &lt; 2\n</code>' in html


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_settled_blocks_add_up_to_the_whole(ending):
    text, settled, start, longest = DOCUMENT.replace("\n", ending), "", 0, 0
    for end in range(len(text) + 1):
        rendered, longest = markdown.render(text[start:end]), max(longest, end - start)
        settled += rendered.settled
        start += sum(map(len, text[start:end].splitlines(keepends=True)[: rendered.lines]))
    assert settled + rendered.tail == whole(DOCUMENT)
    assert longest < len(text) / 3


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "<img src=x onerror=alert(1)>",
        "[a](javascript:alert(1)) [b](JaVaScRiPt&colon;alert(1)) <javascript:alert(1)>",
        "[a](data:text/html,x) ![b](data:image/png;base64,AAAA)",
        "[a](/v1/models) [b](//example.test/) [c](https)",
        '```"><script>alert(1)</script>\nx\n```',
    ],
)
def test_nothing_becomes_active(text):
    found = elements(whole(text))
    assert found and {tag for tag, _ in found} <= {"p", "pre", "code"}
    assert {name for _, attributes in found for name in attributes} <= {"data-language"}


def test_an_image_becomes_a_link():
    safe = {"target": "_blank", "rel": "noopener noreferrer"}
    html = whole("![a cat](https://a.test/c.png) [![](https://a.test/d.png)](https://b.test/)")
    assert elements(html)[1:] == [
        ("a", {"href": "https://a.test/c.png"} | safe),
        ("a", {"href": "https://b.test/"} | safe),
    ]
    assert "[image: a cat]" in html


def test_the_sanitizer_holds_without_the_parser(monkeypatch):
    monkeypatch.setitem(markdown._parser().options, "html", True)
    html = whole('<p onclick="x()"><img src="https://a.test/"><script>x()</script>Hi</p>')
    assert html == "<p>Hi</p>"


INTRICATE = {
    "brackets": "[" * LONGEST,
    "images": "![" * (LONGEST // 2),
    "links": "[a](" * (LONGEST // 4),
    "emphasis": "*" * (LONGEST // 2 - 1) + "a" + "*" * (LONGEST // 2 - 1),
    "unmatched": "*a_ " * (LONGEST // 4),
    "quotes": "> " * 40 + "a\n" * (LONGEST // 2 - 40),
    "lists": "- a\n" * (LONGEST // 4),
    "backticks": "".join("`" * n + "a" for n in range(600)),
    "entities": "&" * LONGEST,
    "references": f"[a]: https://a.test/{'a' * (LONGEST // 2)}\n\n" + "[a] " * 2000,
    "definitions": "[a]: https://a.test/ '" + "a\n" * (LONGEST // 2 - 20),
    "cells": ("|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250 + "\n") * 100,
    "columns": "|a" * (LONGEST // 4 - 1) + "\n" + "|-" * (LONGEST // 4 - 1),
}


@pytest.mark.parametrize("kind", INTRICATE)
@pytest.mark.sweep("brackets", "references")
def test_time_and_size_are_bounded(kind, monkeypatch):
    monkeypatch.setattr(markdown, "MOST_SECONDS", 0.3)
    began = time.thread_time()
    try:
        assert len(whole(INTRICATE[kind])) < 10 * LONGEST
    except ApiError as error:
        assert error.status == 422
    assert time.thread_time() - began < 3


def test_deep_nesting_is_refused():
    with pytest.raises(ApiError, match="too intricate"):
        whole("*" * 500 + "a" + "*" * 500)


def test_the_route_and_its_limit(server):
    def post(body):
        headers = {"Content-Type": "application/json"}
        return httpx.post(f"{server.url}/page/markdown", content=body, headers=headers, timeout=60)

    expected = {"settled": "<p>\ufffd</p>\n", "lines": 2, "tail": "<p><em>b</em></p>\n"}
    assert post(r'{"text": "\ud800\n\n*b*\n"}').json() == expected
    refused = post(f'{{"text": "{"a" * (LONGEST + 1)}"}}')
    assert refused.status_code == 413 and "200,000" in refused.json()["error"]["message"]
    assert post('{"text": 1}').status_code == 400
    assert not any(
        "page" in path for path in httpx.get(f"{server.url}/openapi.json").json()["paths"]
    )


def test_rendering_holds_up_nothing_else_and_its_queue_is_bounded(monkeypatch, request):
    has_begun, may_end = threading.Event(), threading.Event()

    def held(text):
        has_begun.set()
        may_end.wait(60)
        return markdown.Rendered("", 0, text)

    monkeypatch.setattr(page, "MOST_WAITING", 1)
    monkeypatch.setattr(markdown, "render", held)
    url = request.getfixturevalue("model").url
    with httpx.Client(base_url=url, timeout=30) as http, ThreadPoolExecutor() as pool:
        first = pool.submit(http.post, "/page/markdown", json={"text": "a"})
        try:
            assert has_begun.wait(30)
            assert http.post("/page/markdown", json={"text": "b"}).status_code == 429
        finally:
            may_end.set()
        assert first.result().json()["tail"] == "a"


def test_files_have_their_types_whatever_the_system_says(model, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    types = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    with httpx.Client(base_url=model.url, timeout=60) as http:
        for path in set(page.STATIC.iterdir()) - {page.STATIC / "index.html"}:
            response = http.get(f"/page/{path.name}")
            assert response.headers["content-type"].split(";")[0] == types[path.suffix]
            assert response.content == path.read_bytes()
        for name in ("index.html", "missing.js", "..%2F__init__.py", "..%5Cmarkdown.py"):
            assert http.get(f"/page/{name}").status_code == 404
        document = http.get("/", headers={"Accept": "text/html"})
    policy = document.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert not re.search(r"unsafe|\*|http", policy)
