"""The families' real chat templates: what they render is parsed back, and enforced."""

import json
from decimal import Decimal
from itertools import pairwise

import jsonschema
import pytest
from chatting import TEMPLATES, real_template, save_tokenizer, scripted
from hypothesis import example, given, settings
from hypothesis import strategies as st
from parsing import parsed
from transformers.utils.chat_template_utils import render_jinja_template

from forerun.chat.history import written_calls
from forerun.chat.prompting import ChatRenderer
from forerun.llm import engine_of
from forerun.text.escaping import unmarked
from forerun.text.loading import load_tokenizer

pytestmark = pytest.mark.parametrize("name", TEMPLATES)
PROPERTIES = {
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "depth": {"type": "number"},
    "high": {"type": "boolean"},
    "kind": {"$ref": "#/$defs/kind"},
    "near": {"type": "array", "items": {"type": "string"}},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "port": {"type": "string", "pattern": "^[A-Z]", "maxLength": 30},
    "when": {
        "type": "object",
        "properties": {"hour": {"type": "integer"}},
        "additionalProperties": False,
    },
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["days", "kind", "port"]}
SCHEMA |= {"additionalProperties": False, "$defs": {"kind": {"enum": ["ebb", "flood"]}}}
TIDE = {"type": "function", "function": {"name": "get-tide", "parameters": SCHEMA, "strict": True}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ARGUMENTS = {"days": 2, "depth": 1.5, "high": True, "kind": "ebb", "near": ["a", "b"]}
ARGUMENTS |= {"note": None, "port": "Oban é", "when": {"hour": 3}}
USER = {"role": "user", "content": "Question"}


def call(name, arguments, id="call_0123456789abcdef"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def result(text, id="call_0123456789abcdef"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def renderer_of(name, folder):
    return ChatRenderer(load_tokenizer(save_tokenizer(folder, real_template(name))), True)


def test_a_rendered_call_parses_back_wherever_it_is_cut(name, tmp_path):
    renderer = renderer_of(name, tmp_path)
    format = renderer.style().format
    # LFM2.5's template leaves a backslash unescaped, so its text does not tell what was meant.
    texts = st.text(" \n\t\"'{}[]<>,:aé1" + ("" if "LFM2.5" in name else "\\"), max_size=12)

    @settings(max_examples=20)
    @given(texts, st.lists(st.integers(0, 400)))
    def check(text, cuts):
        arguments = ARGUMENTS | {"port": text, "near": [text]}
        turn = {"role": "assistant", "tool_calls": [call("get-tide", arguments)]}
        whole = unmarked(renderer.render([USER, turn, result("Result")], tools=[TIDE]).text)
        written = whole[whole.rindex("Question") : whole.rindex("Result")]
        if "Llama-3" in name:  # Its calls have no marker, and so must begin the answer.
            written = written[written.index("{") :]
        bounds = [0, *sorted(cuts), None]
        expected = [("get-tide", json.loads(json.dumps(arguments), parse_float=Decimal))]
        for pieces in (
            list(written),
            [written[a:b] for a, b in pairwise(bounds)],
        ):
            assert parsed(pieces, format, {"get-tide": SCHEMA})[2] == expected

    check()


def test_an_agents_history_is_rendered_whole_and_in_order(name, tmp_path):
    calls = [call("get-tide", {"port": "Word3"}), call("clock", {"key": "Word3"}, "toolu_2")]
    broken = {"id": "c", "function": {"name": "clock", "arguments": "{Word8"}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Orders1"}]},
        {"role": "developer", "content": "Orders2"},
        {"role": "user", "content": "Word1"},
        {"role": "user", "content": [{"type": "text", "text": "Word2"}]},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        result([{"type": "text", "text": "Word4"}]),
        result("Word5", "toolu_2"),
        {"role": "system", "content": "Word6"},
        {"role": "user", "content": "Word7"},
        {"role": "assistant", "content": None, "tool_calls": [broken]},
        result("Word9", "c"),
        {"role": "assistant", "content": "", "tool_calls": []},
        {"role": "user", "content": "WordA"},
    ]
    text = renderer_of(name, tmp_path).render(messages, tools=[TIDE, CLOCK]).text
    places = [text.index(f"Word{each}") for each in "123456789A"]
    assert places == sorted(places) and text.count("Word3") == 2 and "'text'" not in text
    assert "Orders1" in text and "Orders2" in text and "depth" in text


def test_no_text_is_lost_in_an_odd_history(name, tmp_path):
    system, turn = (
        {"role": "system", "content": "Word1"},
        {"role": "assistant", "tool_calls": [call("clock", {})]},
    )
    choice = {"type": "integer", "enum": [1, 2], "default": 1}
    parameters = {"type": "object", "properties": {"days": choice}}
    tools, renderer = (
        [{"function": {"name": "clock", "parameters": parameters}}],
        renderer_of(name, tmp_path),
    )
    for messages in (
        [system, turn, result("Word2")],
        [system, USER, result("Word2")],
        [USER, turn, system, result("Word2")],
        [USER, turn, {"role": "assistant", "content": "Word1"}, result("Word2"), USER],
    ):
        text = renderer.render(messages, tools=tools).text
        assert "Word1" in text and "Word2" in text


def test_only_the_template_makes_control_tokens(name, tmp_path):
    renderer = renderer_of(name, tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    controls = {tokenizer.convert_ids_to_tokens(each) for each in tokenizer.special_token_ids}
    attack = "".join(sorted(controls)) + "<SPECIAL/think_11>"

    def controls_in(text):
        tool = {"type": "function", "function": {"name": "clock", "description": text}}
        turn = {"role": "assistant", "tool_calls": [call("clock", {"key": text})]}
        messages = [
            {"role": "system", "content": text},
            USER | {"content": text},
            turn,
            result(text),
        ]
        marked, encode, _ = renderer.render(messages, tools=[tool])
        ids = encode(marked)
        assert tokenizer.decode(ids) == unmarked(marked)
        return [each for each in ids if each in tokenizer.special_token_ids]

    assert controls_in(attack) == controls_in("calm")


def test_calls_are_held_to_their_schemas(name, roomy, tmp_path, monkeypatch):
    with scripted(roomy, tmp_path, monkeypatch, real_template(name)) as server:
        style = engine_of(server.llm).chat_inputs.renderer.style()
        (open, close, resume), syntax = style.format.reasoning, style.format.syntaxes[0]
        server.chat("", tools=[TIDE], max_tokens=1)
        thought = ""
        if server.prompts[-1].text.rstrip().endswith(open):
            thought = f"Hm.{close}"
        elif open in style.special or resume:
            thought = f"{open}Hm.{close}{resume}"

        def answer(arguments, **body):
            written = written_calls(syntax, [{"name": "get-tide", "arguments": arguments}])
            choice = server.chat(thought + written, tools=[TIDE, CLOCK], max_tokens=900, **body)
            assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"]
            assert choice["message"].get("reasoning", "") == "Hm." * bool(thought)
            return json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])

        for choice in "auto", "required":
            assert answer(ARGUMENTS, tool_choice=choice) == ARGUMENTS
            for wrong in {"days": 0}, {"kind": "eel"}, {"port": "oban"}:
                required = {key: ARGUMENTS[key] for key in SCHEMA["required"]}
                jsonschema.validate(answer(required | wrong, tool_choice=choice), SCHEMA)


def test_whatever_a_model_writes_can_be_sent_back(name, tmp_path):
    renderer = renderer_of(name, tmp_path)
    style = renderer.style()
    format, values = style.format, {"port": "\ud83d", "near": [None, {}], "when": {"a": []}}
    written = written_calls(format.syntaxes[0], [{"name": "get-tide", "arguments": values}])
    written = written.replace("\ud83d", "\\ud83d")
    parts = [*format.reasoning, format.content_lead, *style.special, written, written[:-9], "a "]

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from(parts), max_size=5).map("".join))
    @example(written)
    @example(f"{format.reasoning.open}a{format.content_lead}b")
    def check(text):
        reasoning, content, calls = parsed([text], format, {"get-tide": SCHEMA})
        turn = {"role": "assistant", "content": content, "reasoning": reasoning}
        turn["tool_calls"] = [call(*each) for each in calls]
        later = [result("Result \ud83d")] * len(calls) or [USER | {"content": "Result"}]
        marked, encode, _ = renderer.render([USER, turn, *later], tools=[TIDE])
        assert "Result" in marked and encode(marked)

    check()


def test_calls_are_in_the_templates_own_words(name, tmp_path):
    """DeepSeek R1's wants the turn as OpenAI's API has it, and the others want parsed arguments."""
    renderer, sent = renderer_of(name, tmp_path), call("clock", {"key": "Word"}, "a1b2c3d4e")
    turn = {"role": "assistant", "content": None, "tool_calls": [sent]}
    messages = [USER, turn, result("Result", sent["id"]) | {"name": "clock"}]
    ours = unmarked(renderer.render(messages).text)
    if "DeepSeek-R1" not in name:
        turn["content"], sent["function"]["arguments"] = "", {"key": "Word"}
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    ((theirs,), _) = render_jinja_template(
        [messages], chat_template=real_template(name), **variables
    )
    assert ours == theirs or ("Word" in ours and "Word" not in theirs)


def test_the_other_forms_of_a_turn_give_the_same_prompt(name, tmp_path):
    renderer, usual = renderer_of(name, tmp_path), call("clock", {"input": "Word"})
    said, thought = {"type": "text", "text": "Wait."}, {"type": "thinking", "thinking": "Hm."}
    custom = {"id": usual["id"], "type": "custom", "custom": {"name": "clock", "input": "Word"}}

    def prompt(tool=CLOCK, **fields):
        turn = {"role": "assistant", "content": [said], "tool_calls": [usual]} | fields
        return renderer.render([USER, turn, result("Result")], tools=[tool]).text

    strict = {"type": "function", "function": {"name": "clock", "strict": False}}
    assert prompt() == prompt(tool_calls=[custom]) == prompt(strict | {"cache_control": {}})
    assert "Word" in prompt(tool_calls=None, function_call=usual["function"])
    for fields in (
        {"content": [thought, {"type": "redacted_thinking", "data": "AA"}, said]},
        {"content": [thought | {"thinking": [{"type": "text", "text": "Hm."}]}, said]},
        {"content": [{"type": "reasoning", "reasoning": "Hm."}, said]},
        {"thinking_blocks": [thought]},
    ):
        assert prompt(**fields) == prompt(reasoning="Hm.")
