"""The parser gives one result wherever an answer is cut."""

import json
from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parsing import parsed

from forerun.chat.calls import Kind
from forerun.chat.formats import FORMATS as BY_MARKER
from forerun.chat.formats import family_format
from forerun.chat.history import written_calls
from forerun.chat.parser import AnswerParser
from forerun.chat.response_template import with_response_template
from forerun.models import gemma4, gpt_oss, qwen3_5
from forerun.models.answers import HERMES, CallRegion, PythonCalls

CALL = '{"name": "f", "arguments": {"x": "</tool_call>"}}'
PARSED = ("f", {"x": "</tool_call>"})
FORMATS = list(dict.fromkeys(BY_MARKER.values()))
TYPES = {"s": "string", "n": "integer", "b": "boolean", "l": "array", "o": ["string", "null"]}
TOOLS = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}}


def both_ways(text, format=HERMES, **options):
    whole = parsed([text], format, TOOLS, **options)
    assert parsed(list(text), format, TOOLS, **options) == whole
    return whole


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
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", [PARSED] * 2)),
        ('<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f"}', ("", "", [("f", {})] * 2)),
        ('{"arguments": "{\\"n\\": 1}", "name": "f"}', ("", "", [("f", {"n": 1})])),
        (
            "{'name': 'f', 'arguments': {'b': True, 's': 'it's \\d',}}",
            ("", "", [("f", {"b": True, "s": "it's \\d"})]),
        ),
        (
            '{"name": "f", "arguments": {"n": 1.000000000000000001}}',
            ("", "", [("f", {"n": Decimal("1.000000000000000001")})]),
        ),
        (f"<think>a</think>{CALL}", ("a", "", [PARSED])),
        (f"<think>a\n<tool_call>{CALL}</tool_call>\n", ("a", "", [PARSED])),
        (
            f"<think><tool_call>{CALL}</tool_call> no</think>b",
            (f"<tool_call>{CALL}</tool_call> no", "b", []),
        ),
        ('<think><tool_call>{"name": "</think>b', ('<tool_call>{"name": "', "b", [])),
    ],
)
def test_each_style(text, expected):
    assert both_ways(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>{oops}</tool_call> so",
        '<tool_call>{"name": "g", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": "cut',
        '<tool_call>{"name": "f", "arguments": {"x": ' + "[" * 500,
        '{"name": "Ada", "age": 36}',
        '{"name": "f", "age": 3}',
    ],
)
def test_what_is_no_call_stays_content(text):
    assert both_ways(text) == ("", text, [])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", " 12 \n", " 12 \n"),
        ("s", "a</parameter>b", "a</parameter>b"),
        ("n", "12", 12),
        ("n", "twelve", "twelve"),
        ("b", "True", True),
        ("l", "['a', None]", ["a", None]),
        ("o", "None", None),
        ("o", "Nonesuch", "Nonesuch"),
        ("other", '{"a": 1}', {"a": 1}),
        ("other", "[a", "[a"),
    ],
)
def test_the_schema_types_unquoted_values(key, written, value):
    text = f"<function=f>\n<parameter={key}>\n{written}\n</parameter>\n</function>"
    assert both_ways(text, qwen3_5.ANSWERS) == ("", "", [("f", {key: value})])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>final<|message|>Noon.", ("hm", "Noon.", [])),
        (
            "<|channel|>commentary<|message|>a<|end|><|channel|>analysis<|message|>b",
            ("hmb", "a", []),
        ),
        (
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
            ("hm", "", [("f", {})]),
        ),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            " to=functions.f<|channel|>commentary json<|message|>{}",
            ("hm", "Wait.", [("f", {})]),
        ),
    ],
)
def test_harmonys_channels(text, expected):
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    assert both_ways(thought + text, gpt_oss.HARMONY) == expected


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ('So.<do>f(s="a)\\nf(", b=true)\nf()</do>', "So.", [{"s": "a)\nf(", "b": True}, {}]),
        (
            "<do>\nf(s='it's')\nf(s='a'), f(s='b')\n</do>",
            "",
            [{"s": s} for s in ("it's", "a", "b")],
        ),
        ("<do>f(s='a')", "", [{"s": "a"}]),
        ("<do>f(n=1) Done.", "Done.", [{"n": 1}]),
        ("<do>g(n=1)</do>", "<do>g(n=1)</do>", []),
    ],
)
def test_python_calls_outside_a_list(text, content, arguments):
    format = replace(HERMES, regions=(CallRegion("<do>", PythonCalls(is_listed=False), "</do>"),))
    reasoning, found, calls = both_ways(text, format)
    assert (reasoning, found.strip(), calls) == ("", content, [("f", each) for each in arguments])


@pytest.mark.parametrize("format", FORMATS)
def test_arguments_stream_as_they_are_written(format):
    text = written_calls(format.syntaxes[0], [{"name": "f", "arguments": {"s": "ebb and flood"}}])
    deltas = AnswerParser(format, TOOLS).feed(text.partition("flood")[0])
    assert "".join(each.text for each in deltas if each.kind is Kind.ARGUMENTS) == '{"s": "ebb and '


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=60)
@given(data=st.data())
def test_how_the_text_is_cut_changes_nothing(format, data):
    call = written_calls(format.syntaxes[0], [{"name": "f", "arguments": {"s": "a\n", "l": [1.5]}}])
    parts = [*format.reasoning, call, call[: len(call) // 2], call[len(call) // 2 :], *'{ \n"\\a<']
    text = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=7)))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), None]
    pieces = [text[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)]
    options = {"is_reasoning": data.draw(st.booleans())}
    assert parsed(pieces, format, TOOLS, **options) == both_ways(text, format, **options)


def as_function(**fields):
    return {"type": "function", "function": fields or "{content}"}


NAMED = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>"}
NAMED["transform"] = as_function(name="{name}", arguments="{content}")
LISTED = {"open": "<do>", "close": "</do>", "transform_each": True}


@pytest.mark.parametrize(
    ("field", "call"),
    [
        (
            {"open": "<do>", "close": "</do>", "content": "json", "transform": as_function()},
            '<do>{"name": "f", "arguments": {"s": "a b", "n": 2}}</do>',
        ),
        (
            LISTED
            | {"content": "json", "transform": as_function(name="{tool}", arguments="{with}")},
            '<do>[{"tool": "f", "with": {"s": "a b", "n": 2}}]</do>',
        ),
        (
            LISTED
            | {
                "content": "python-call-list",
                "transform": as_function(name="{name}", arguments="{arguments}"),
            },
            '<do>[f(s="a b", n=2)]</do>',
        ),
        (
            NAMED
            | {
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]},
            },
            "<do f>{s:«a b»,n:2}</do>",
        ),
        (
            NAMED
            | {
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<(?P<key>\w)>\s*(?P<value>.*?)\s*<end>"},
            },
            "<do f>\n<s> a b <end><n>2<end></do>",
        ),
        (NAMED | {"content": "kv-lines"}, "<do f>\ns: a b\nn: 2</do>"),
    ],
)
def test_a_response_template_is_read_as_transformers_reads_it(field, call):
    chat_parsing = pytest.importorskip("transformers.utils.chat_parsing")
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"close": "<fin>"}}
    fields["tool_calls"] = field | {"repeats": True}
    template, text = {"start_anchor": "<me>", "fields": fields}, f"<hm>so</hm>Wait.{call}<fin>"
    tools = [as_function(name="f", parameters=TOOLS["f"])]
    theirs = chat_parsing.parse_response(text, template, prefix="<me>", tools=tools)
    found = theirs["tool_calls"][0] if field.get("transform_each") else theirs["tool_calls"]
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in found]
    format = with_response_template(HERMES, json.loads(json.dumps(template)))
    assert both_ways(text, format) == (theirs["thinking"], theirs["content"], calls)
    assert calls == [("f", {"s": "a b", "n": 2})]


@pytest.mark.parametrize("fields", [3, {"tool_calls": {"open_pattern": "("}}, {"thinking": {}}])
def test_a_response_template_that_cannot_be_used_gets_a_warning(fields, caplog):
    assert with_response_template(HERMES, {"fields": fields}) == HERMES
    assert "cannot be used" in caplog.text


def test_a_fine_tune_may_keep_to_other_markers_than_its_familys():
    format = family_format("", ["[TOOL_CALLS]"])
    assert both_ways(f"<think>a</think><tool_call>{CALL}", format) == ("a", "", [PARSED])


def gemma_call(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>".replace("^", gemma4.QUOTE)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("s:Paris, France^,n:5", {"s": "Paris, France", "n": 5}),
        ("n:5,s:2 Quay St^", {"n": 5, "s": "2 Quay St"}),
        ("s:true, I think^, b: true", {"s": "true, I think", "b": True}),
        ("l:[a^,^b ^c^^,3]", {"l": ["a", 'b "c"', 3]}),
        ("s:^sql(^^^x^^^, ^y^)^,n:1", {"s": 'sql("""x""", "y")', "n": 1}),
        ("s:^d = {^a^: ^b^, ^c^: [^e^]}^", {"s": 'd = {"a": "b", "c": ["e"]}'}),
        ("s:^a 5^ pipe^", {"s": 'a 5" pipe'}),
        ("s:^a,n:1^,x:{^k^:^^,my key:'v'}", {"s": "a,n:1", "x": {"k": "", "my key": "v"}}),
    ],
)
def test_gemmas_loose_quotes(written, arguments):
    assert both_ways(gemma_call(written), gemma4.ANSWERS) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("written", ["s:^a,o:^b^", "s:^a^o:^b^", "s:a,o:^b^", "s:a,o:b^", "s:a"])
def test_no_repair_of_quotes_swallows_an_argument(written):
    assert both_ways(gemma_call(written), gemma4.ANSWERS) == ("", gemma_call(written), [])
