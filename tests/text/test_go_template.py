"""The prompts in the two tables, and the thinking flags, are those that Ollama 0.24.0 gave."""

import random
import re
from contextlib import suppress
from datetime import date

import pytest

from forerun.chat.abilities import abilities_of
from forerun.chat.formats import FORMATS, family_format
from forerun.text.chat_template import render
from forerun.text.go_template import jinja_of


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def prompt(source, messages, add_generation_prompt=True, **variables):
    template = jinja_of(source)
    return render(
        template, messages, add_generation_prompt=add_generation_prompt, variables=variables
    )


CHAT = [say("system", "S"), say("user", "Zoë"), say("user", "U2"), say("assistant", "A")]
CHAT += [say("system", "S2"), say("user", "U3")]
PROPERTIES = {
    "z": {"enum": [1.0, "é"], "type": "string", "default": "é"},
    "a": {"type": ["integer", "null"]},
}
SCHEMA = {
    "type": "object",
    "required": ["z"],
    "additionalProperties": False,
    "properties": PROPERTIES,
}
TOOL = {"type": "function", "function": {"name": "f", "description": "a<b", "parameters": SCHEMA}}
ARGUMENTS = {"z": "<é>", "n": [12345678, 1e21, 1e-7, 0.5, None], "m": {"b": True, "a": 2}}
CALL = {"id": "c", "function": {"name": "f", "arguments": ARGUMENTS}}
CALLS = [say("user", "U"), say("assistant", "", reasoning_content="T", tool_calls=[CALL])]
CALLS += [say("tool", "1", name="f", tool_call_id="c"), say("tool", "2")]
NEEDS_TOOLS = "{{ if and .Messages .Tools }}{{ end }}"

PROMPTS = [
    ("a \n{{- /* no }} text */ -}} \n b {{-3}} {{len .Messages  -}}\n c", "ab -3 5c"),
    (
        "{{ .System }}|{{ range .Messages }}{{ .Role }}={{ .Content }};{{ end }}",
        "S\n\nS2|system=S;user=Zoë\n\nU2;assistant=A;system=S2;user=U3;",
    ),
    (
        "{{ range $i, $m := .Messages }}{{ if eq $i 0 2 }}{{ continue }}{{ else if gt $i 3 }}"
        "{{ break }}{{ end }}{{ $m.Role }}{{ end }}",
        "usersystem",
    ),
    (
        "{{ range .Messages }}{{ continue }}{{ else }}no{{ end }}{{ range slice .Messages 5 }}"
        "{{ else }}{{ .System }}{{ end }}",
        "S\n\nS2",
    ),
    (
        "{{ $x := 1 }}{{ range .Messages }}{{ $x = .Role }}{{ $x := 2 }}{{ $x = 3 }}{{ end }}"
        "{{ $x }}",
        "user",
    ),
    (
        "{{ $x := 1 }}{{ if $y := not .Messages }}{{ $x := 2 }}{{ else }}{{ $x }}{{ $y }}{{ end }}",
        "1false",
    ),
    (
        "{{ with .Suffix }}no{{ else with index .Messages 1 }}{{ .Role }}{{ $.System }}{{ end }}",
        "userS\n\nS2",
    ),
    (
        '{{ or .Suffix 0 "x" }}{{ and .Messages 0 (index .Messages 9) }}{{ eq .Suffix "" }}'
        "{{ .Prompt }}",
        "x0false<no value>",
    ),
    (
        "{{ $c := index .Messages 1 }}{{ $c = $c.Content }}{{ len $c }}{{ slice $c 2 4 }}"
        "{{ index $c 0 }}",
        "8ë90",
    ),
    (
        '{{ len .Messages | printf "%s%%%3d%*s|%v" "a" 7 -2 "c" | print 1 2 "b" true }}',
        "1 2btruea%  7c |5",
    ),
    (
        '{{ println "\\t\\u00e9\\x41\\101\\"}}" `\\n` (le 1 (len .Messages)) nil }}',
        '\téAA"}} \\n true <nil>\n',
    ),
    (
        "{{ range 2 }}{{ . }}{{ end }}{{ json .Tools }}{{ json (index .Messages 0) }}",
        '01null{"Role":"system","Content":"S","Thinking":"","Images":null,"ToolCalls":null,'
        '"ToolName":"","ToolCallID":""}',
    ),
    (
        "{% raw %}{# ' \\ \r\n #}{{ \"' ~ 7 * 7 ~ '\" }}{{ if .Messages }}\n{{ end }}",
        "{% raw %}{# ' \\ \r\n #}' ~ 7 * 7 ~ '\n",
    ),
    (
        "{{ if .System }}[{{ .System }}]{{ end }}Q:{{ .Prompt }} A:{{ .Response }}<end>",
        "[S]Q:Zoë\n\nU2 A:A<end>[S2]Q:U3 A:",
    ),
    ("{{ .System }}({{ .Prompt }})", "S(Zoë\n\nU2)AS2(U3)"),
    ("{{ .Prompt }}{{ if .Response }}>{{ .Response }}<{{ end }}!", "Zoë\n\nU2>A<!U3"),
    ("{{ .Prompt }}>{{ $.Response }}<", "Zoë\n\nU2>A<U3><"),
]
PROMPTS_WITH_TOOLS = [
    (
        "{{ .Tools }}",
        '[{"type":"function","function":{"name":"f","description":"a\\u003cb",'
        '"parameters":{"type":"object","required":["z"],"properties":{"a":{"type":["integer",'
        '"null"]},"z":{"type":"string","enum":[1,"é"]}}}}}]',
    ),
    (
        "{{ range .Tools }}{{ .Function }}{{ end }}",
        '{"name":"f","description":"a\\u003cb","parameters":{"type":"object","required":["z"],'
        '"properties":{"a":{"type":["integer","null"]},"z":{"type":"string","enum":[1,"é"]}}}}',
    ),
    (
        "{{ range .Tools }}{{ range $k, $p := .Function.Parameters.Properties }}{{ $k }}"
        ":{{ $p.Type }}:{{ toTypeScriptType $p }}:{{ $p.Enum }};{{ end }}{{ end }}",
        "a:[integer null]:number | null:[];z:string:string:[1 é];",
    ),
    (
        "{{ range (index .Messages 1).ToolCalls }}{{ .ID }}{{ .Function.Arguments }}{{ end }}",
        'c{"m":{"a":2,"b":true},"n":[12345678,1e+21,1e-7,0.5,null],"z":"\\u003cé\\u003e"}',
    ),
    (
        "{{ range (index .Messages 1).ToolCalls }}{{ range .Function.Arguments }}{{ . }}"
        ";{{ end }}{{ end }}",
        "map[a:2 b:true];[1.2345678e+07 1e+21 1e-07 0.5 <nil>];<é>;",
    ),
    (
        "{{ range .Messages }}{{ .Thinking }}{{ .ToolName }}{{ .ToolCallID }}{{ .Content }}"
        ";{{ end }}",
        "U;T;fc1;2;",
    ),
]


@pytest.mark.parametrize(("source", "expected"), PROMPTS)
def test_a_chat_gets_ollamas_prompt(source, expected):
    assert prompt(source, CHAT) == expected


@pytest.mark.parametrize(("source", "expected"), PROMPTS_WITH_TOOLS)
def test_tools_and_calls_are_written_as_ollama_writes_them(source, expected):
    assert prompt(NEEDS_TOOLS + source, CALLS, tools=[TOOL]) == expected


def test_one_tool_is_written_as_json():
    whole = prompt(NEEDS_TOOLS + "{{ .Tools }}", CALLS, tools=[TOOL])
    assert prompt(NEEDS_TOOLS + "[{{ index .Tools 0 }}]", CALLS, tools=[TOOL]) == whole


def test_the_date_is_todays():
    before = date.today()
    assert before <= date.fromisoformat(prompt("{{ currentDate }}", CHAT[:2])) <= date.today()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "true true medium"),
        ({"enable_thinking": False}, "true false "),
        ({"enable_thinking": True, "reasoning_effort": "high"}, "true true high"),
    ],
)
def test_a_template_that_shows_thoughts_thinks_unless_told_not_to(variables, expected):
    source = "{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
    source += "{{ end }}{{ .IsThinkSet }} {{ .Think }} {{ .ThinkLevel }}"
    assert prompt(source, CHAT, **variables) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ range .Messages }}<{{ .Role }}>{{ .Content }}<end>{{ end }}<assistant>",
        "{{ range $i, $_ := .Messages }}<{{ .Role }}>{{ .Content }}"
        "{{ if gt (len (slice $.Messages $i)) 1 }}<end>"
        '{{ else if ne .Role "assistant" }}<end><assistant>{{ end }}{{ end }}',
        "<user>{{ .Prompt }}<end><assistant>{{ .Response }}<end>",
    ],
)
def test_a_prompt_ends_as_it_is_asked_to(source):
    asked, answered = [say("user", "U")], [say("user", "U"), say("assistant", "A")]
    assert prompt(source, asked) == "<user>U<end><assistant>"
    assert prompt(source, asked, False) == "<user>U<end>"
    assert prompt(source, answered) == "<user>U<end><assistant>A<end><assistant>"
    assert prompt(source, answered, False) == "<user>U<end><assistant>A<end>"
    continued = render(jinja_of(source), answered, continue_final_message=True, variables={})
    assert continued == "<user>U<end><assistant>A"


def test_a_tag_that_opens_the_next_turn_does_not_end_an_answer():
    answered = [say("user", "U"), say("assistant", "A")]
    assert prompt("<user>{{ .Prompt }}<bot>", answered, False) == "<user>U<bot>A"


@pytest.mark.parametrize("marker", FORMATS)
def test_an_answers_format_is_found_in_the_translation(marker):
    assert family_format(jinja_of(marker + "[THINK]"), ()) == family_format(marker + "[THINK]", ())


def test_abilities_are_found_in_the_translation():
    plain = abilities_of(jinja_of("{{ .System }} {{ .Prompt }} {{ .Response }}"))
    assert (plain.system, plain.tools, plain.calls, plain.results) == (True, False, False, False)
    source = "{{ .Tools }}{{ range .Messages }}{{ .Thinking }}{{ .Content }}"
    able = abilities_of(jinja_of(source + "{{ range .ToolCalls }}{{ json . }}{{ end }}{{ end }}"))
    assert (able.tools, able.calls, able.results, able.reasoning) == (True, True, True, True)


def test_only_a_template_with_levels_is_taken_to_know_efforts():
    assert "reasoning_effort" in jinja_of("{{ .ThinkLevel }}")
    assert "reasoning_effort" not in jinja_of("{{ .Think }}")


REFUSED = {
    "'define'": '{{ define "a" }}{{ end }}',
    "'html'": "{{ .Prompt | html }}",
    "'1.5'": "{{ 1.5 }}",
    "'printf'": '{{ printf "%q" .Prompt }}',
    "the escape \\x": r'{{ "\xff" }}',
    "undefined variable '$x'": "{{ if 1 }}{{ $x := 1 }}{{ else }}{{ $x }}{{ end }}",
    "no 'end' to its 'if'": "{{ if 1 }}",
    "stray 'end'": "{{ end }}",
    "stray 'else'": "{{ else }}",
    "stray ')'": "{{ 1) }}",
    "'break' outside": "{{ break }}",
    "no function": "{{ .Prompt 1 }}",
    "after .Response": "{{ .Response | json }}",
    "the action '{{ .Prompt'": "{{ .Prompt",
    "blocks nested": "{{ if 1 }}" * 1000,
    "parentheses nested": "{{" + "(" * 1000 + "}}",
    "cannot be compiled": "{{ range . }}" * 30 + "{{ end }}" * 30,
    "characters": "a" * (1 << 21),
    "actions": "{{/**/}}" * 6000,
    "words": "{{ " + ".A" * 30_000 + " }}",
}


@pytest.mark.parametrize("construct", REFUSED)
def test_a_refusal_names_the_construct(construct):
    with pytest.raises(ValueError, match=re.escape(construct)):
        jinja_of(REFUSED[construct])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (".System.__class__", "has no field __class__"),
        ("index .Messages -1", "out of range"),
        ("slice .Messages 9", "out of range"),
        ('eq 1 "1"', "cannot compare"),
        ('printf "%d" "1"', "does not fit"),
        ('printf "%*s" 999999999 ""', "cannot pad"),
    ],
)
def test_a_mistake_that_shows_only_in_a_chat_is_a_value_error(action, message):
    with pytest.raises(ValueError, match=message):
        prompt(NEEDS_TOOLS + "{{ " + action + " }}", CHAT)


def test_the_helper_calls_nothing_but_a_macro():
    template = "{{ go_chat('{}'.format, false, messages, none, true, none, none) }}"
    with pytest.raises(ValueError, match="needs a macro"):
        render(template, CHAT, variables={})


def test_any_text_stays_text():
    generator = random.Random(0)
    for _ in range(30):
        text = "".join(generator.choices(["{%", "%}", "}}", "{#", *"'\"\\\r\n é\0\u2028x"], k=12))
        assert prompt(text, CHAT[:2]) == text


def test_junk_gives_a_template_that_compiles_or_a_value_error():
    words = "if else end range with break $x $ := = , | ( ) ).A . .Messages .Response and len"
    words += ' printf 1 - " \' ` "%s" /* */ {{ }} é'
    generator, translated = random.Random(0), 0
    for _ in range(3000):
        sizes = generator.choices(range(1, 5), k=generator.randint(1, 3))
        actions = (" ".join(generator.choices(words.split(), k=size)) for size in sizes)
        source = "".join("{{ " + action + " }}x" for action in actions)
        try:
            template = jinja_of(source)
        except ValueError as error:
            assert str(error).startswith("cannot translate"), source
            continue
        translated += 1
        with suppress(ValueError):
            render(template, CHAT, variables={})
    assert translated > 20
