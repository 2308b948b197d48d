import json

import numpy as np
import pytest
import tiny
import transformers

from forerun import LLM
from forerun.llm import engine_of
from forerun.server.chat.request import ChatRequest
from forerun.server.preparing import chat_request
from forerun.text.loading import load_tokenizer

MESSAGES = [
    {"role": "system", "content": "Be <brief> & clear."},
    {"role": "user", "content": "Où est la loutre?"},
    {"role": "assistant", "content": "Sous le "},
]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<é>", "parameters": {}}}]
TEMPLATES = [
    tiny.TEMPLATE,
    "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
    "  {% generation %}{{ m.content | trim }}{% endgeneration %}|\n{% endfor %}\n",
    "{{ tools | tojson }}{{ tools | tojson(indent=2) }}{{ mood }}{{ messages[-1].content }}.",
    "{{ strftime_now('%Y') }}{{ documents is none }}{{ messages[-1]['content'] }}",
]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"tools": TOOLS, "mood": "calm"},
    ],
)
def test_renders_as_transformers(llama, template, options):
    ours, theirs = load_tokenizer(llama), transformers.AutoTokenizer.from_pretrained(llama)
    options = options | {"chat_template": template, "tokenize": False}
    found = ours.apply_chat_template(MESSAGES, **options)
    assert found == theirs.apply_chat_template(MESSAGES, **options)


def test_no_second_bos(llm):
    assert llm.chat(MESSAGES, tiny.greedy(1))[0].prompt_token_ids.count(tiny.BOS) == 1
    assert llm.generate("a", tiny.greedy(1))[0].prompt_token_ids[0] == tiny.BOS


def test_templates_are_found_where_transformers_finds_them(llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")

    def check():
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        for options in ({"tokenize": False}, {"tokenize": False, "tools": TOOLS}):
            found = load_tokenizer(folder).apply_chat_template(MESSAGES, **options)
            assert found == theirs.apply_chat_template(MESSAGES, **options)

    path = folder / "tokenizer_config.json"
    named = [{"name": name, "template": name + "{{ 1 }}"} for name in ("default", "tool_use")]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": named}))
    check()
    (folder / "chat_template.jinja").write_text("file")
    check()
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("file with tools")
    check()


def test_the_template_of_a_processor(llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "chat_template.json").write_text('{"chat_template": "{{ 1 + 1 }}"}')
    assert load_tokenizer(folder).render_chat(MESSAGES) == "2"


def test_a_template_given_as_a_file(llama, tmp_path):
    (tmp_path / "own.jinja").write_text("<{{ messages[0].role }}>\n", "utf-16", newline="\r\n")
    llm = LLM(llama, chat_template=tmp_path / "own.jinja")
    assert llm.chat(MESSAGES, tiny.greedy(1))[0].prompt == "<system>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "chat template failed"),
        ("absent.jinja", "neither a file nor"),
    ],
)
def test_a_template_that_fails(llm, template, message):
    with pytest.raises(ValueError, match=message):
        llm.chat(MESSAGES, chat_template=template)


def test_messages_as_openai_clients_write_them(llm):
    def render(template, **message):
        options = {"chat_template": template, "tokenize": False, "conversation": "no clash"}
        return llm.get_tokenizer().apply_chat_template([{"role": "user", **message}], **options)

    parts = [{"type": "text", "text": "hi"}]
    assert render("{{ messages[0].content }}", content=parts) == "hi"
    looping = "{% for m in messages %}{% for p in m.content %}[{{p.text}}]{% endfor %}{% endfor %}"
    assert render(looping, content=parts) == "[hi]"
    calls = [{"function": {"name": "tide", "arguments": '{"at": 6}'}}]
    assert render("{{ messages[0].tool_calls[0].function.arguments.at }}", tool_calls=calls) == "6"
    calls[0]["function"]["arguments"] = "{at"
    assert render("{{ messages[0].tool_calls[0].function.arguments }}", tool_calls=calls) == "{at"
    assert render(looping, content=[{"type": "refusal", "refusal": "no"}]) == "[no]"


def test_the_tokenizer_answers_as_that_of_transformers(llama, llm):
    for use in (
        lambda t: (t("otter").input_ids, t(["a", "heron"])["input_ids"], t.vocab_size, len(t)),
        lambda t: (t.batch_decode([[70, 71], [300]]), t.decode(np.int64(300)), t.pad_token_id),
        lambda t: t.apply_chat_template([MESSAGES, MESSAGES[:2]], return_dict=True)["input_ids"],
    ):
        assert use(llm.get_tokenizer()) == use(transformers.AutoTokenizer.from_pretrained(llama))


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"refusal": "No."}, "No."),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": "Well.", "refusal": "No."}, "Well.\nNo."),
        ({"content": "Yes.", "refusal": None}, "Yes."),
    ],
)
def test_a_refusal_is_the_text_of_its_turn(llm, message, text):
    given, plain = ([{"role": "assistant", **each}] for each in (message, {"content": text}))
    expected = llm.get_tokenizer().render_chat(plain, add_generation_prompt=True)
    assert llm.chat(given, tiny.greedy(1))[0].prompt == expected
    body = ChatRequest(messages=given)
    assert chat_request(engine_of(llm), body, body.conversation()).prompt.text == expected
