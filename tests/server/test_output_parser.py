import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.server.output_parser import TAGS, OutputParser

CALL = '{"name": "f", "arguments": {"x": "</tool_call>"}}'
PARSED = ("f", {"x": "</tool_call>"})


def split(pieces, tools=("f",), is_thinking=False):
    splitter = OutputParser(tools, is_thinking, is_verbatim=False)
    results = [splitter.feed(piece, i == len(pieces) - 1) for i, piece in enumerate(pieces)]
    return (
        "".join(each.reasoning for each in results),
        "".join(each.content for each in results),
        [(name, json.loads(arguments)) for each in results for name, arguments in each.calls],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <b> \n", ("", " plain <b> \n", [])),
        ("<think>\nhm\n</think>\n\nyes", ("hm", "yes", [])),
        ("<think>cut </thi", ("cut </thi", "", [])),
        ("say <think>", ("", "say <think>", [])),
        (
            f"So:\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            ("", "So:", [PARSED] * 2),
        ),
        (f"<tool_call>{CALL}", ("", "", [PARSED])),
        ("<tool_call>{oops}</tool_call> so", ("", "<tool_call>{oops}</tool_call> so", [])),
        ('<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f"}', ("", "", [("f", {})] * 2)),
        ('{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        ('{"name": "f", "age": 3}', ("", '{"name": "f", "age": 3}', [])),
        (
            '{"name": "f", "arguments": {"x": 1e999}}',
            ("", '{"name": "f", "arguments": {"x": 1e999}}', []),
        ),
        (f"<think>a</think>{CALL}", ("a", "", [PARSED])),
    ],
)
def test_each_style(text, expected):
    assert split([text]) == split(list(text)) == expected


def test_required_calls_come_one_by_one():
    splitter = OutputParser(["f"], False, False, is_required=True)
    assert len(splitter.feed(f"{CALL}\n{CALL[:8]}", False).calls) == 1
    assert splitter.feed("", True).content == CALL[:8]


def test_a_prompt_may_open_the_reasoning():
    assert split(["hm</think> yes"], is_thinking=True) == ("hm", "yes", [])


@given(
    st.lists(
        st.sampled_from([*TAGS, CALL, "{", " ", "\n", "a", "<", "<|python_tag|>"]), max_size=9
    ),
    st.lists(st.integers(0, 150)),
    st.sampled_from([(), ("f",)]),
    st.booleans(),
)
def test_how_the_text_is_cut_changes_nothing(words, cuts, tools, is_thinking):
    text, bounds = "".join(words), [0, *sorted(cuts), None]
    pieces = [text[bounds[i] : bounds[i + 1]] for i in range(len(bounds) - 1)]
    assert split(pieces, tools, is_thinking) == split([text], tools, is_thinking)
    if not tools and not is_thinking and not text.lstrip().startswith(TAGS[0]):
        assert split(pieces, tools) == ("", text, [])
