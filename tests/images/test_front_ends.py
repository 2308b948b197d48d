"""Images through the three protocols and the commands."""

import base64
import io
import json
import sys

import anthropic
import numpy as np
import openai
import pytest
from loopback import serving
from PIL import Image
from seeing import asking, data_url, picture, saved

from forerun import LLM, SamplingParams
from forerun.cli.main import main
from forerun.cli.terminal import escaped

DATA = saved(picture())
GREEDY = {"model": "", "temperature": 0}


@pytest.fixture(scope="module")
def wanted(smolvlm):
    params = SamplingParams(temperature=0, max_tokens=16)
    return LLM(smolvlm).chat(asking(picture(), "what?"), params)[0]


@pytest.fixture(scope="module")
def clients(smolvlm):
    with serving(smolvlm) as server:
        options = {"api_key": "none", "max_retries": 0}
        yield (
            openai.OpenAI(base_url=f"{server.url}/v1", **options),
            anthropic.Anthropic(base_url=server.url, **options),
        )
        assert "Traceback" not in server.log.read_text()


def chat(client, url, text="what?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    messages = [{"role": "user", "content": parts}]
    return client.chat.completions.create(messages=messages, max_tokens=16, **GREEDY)


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def test_all_three_protocols_give_the_answer_of_the_python_api(clients, wanted):
    client, other = clients
    text, count = wanted.outputs[0].text.strip(), len(wanted.prompt_token_ids)
    answer = chat(client, data_url(DATA))
    assert (answer.choices[0].message.content.strip(), answer.usage.prompt_tokens) == (text, count)
    parts = [
        {"type": "input_image", "image_url": data_url(DATA)},
        {"type": "input_text", "text": "what?"},
    ]
    given = [{"role": "user", "content": parts}]
    answer = client.responses.create(input=given, max_output_tokens=16, **GREEDY)
    assert answer.output_text.strip() == text
    messages = [{"role": "user", "content": [block(DATA), {"type": "text", "text": "what?"}]}]
    answer = other.messages.create(
        model="", messages=messages, max_tokens=16, extra_body={"temperature": 0}
    )
    assert answer.content[0].text.strip() == text
    assert other.messages.count_tokens(model="", messages=messages).input_tokens == count


def test_a_tools_screenshot_reaches_the_model(clients):
    def count(*content):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        turns = [("user", "look"), ("assistant", [call]), ("user", [result])]
        messages = [{"role": role, "content": each} for role, each in turns]
        return clients[1].messages.count_tokens(model="", messages=messages).input_tokens

    assert count(block(DATA)) > count() + 160


def test_the_server_opens_no_url_and_no_path(clients, tmp_path):
    (tmp_path / "a.png").write_bytes(DATA)
    own = f"{clients[0].base_url}models"
    for url in (own, str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        with pytest.raises(openai.BadRequestError, match="image 0: Forerun opens no URL or path"):
            chat(clients[0], url)
    linked = {"type": "image", "source": {"type": "url", "url": own}}
    with pytest.raises(anthropic.BadRequestError, match="opens no URL"):
        messages = [{"role": "user", "content": [linked]}]
        clients[1].messages.create(model="", messages=messages, max_tokens=1)


def test_only_images_may_make_a_body_large(clients):
    noise = np.random.default_rng(0).integers(0, 256, (1300, 1300, 3), np.uint8)
    assert chat(clients[0], data_url(saved(Image.fromarray(noise), "BMP"))).choices
    with pytest.raises(openai.APIStatusError, match="without its images is over 4 MiB"):
        chat(clients[0], data_url(DATA), "word " * 1_000_000)


def test_the_commands_take_image_files(smolvlm, wanted, tmp_path, capsys, monkeypatch):
    (tmp_path / "a.png").write_bytes(DATA)
    flags = ["--temperature", "0", "--max-tokens", "16"]
    image, text = ["--image", str(tmp_path / "a.png")], wanted.outputs[0].text
    messages = asking("what?")
    messages[0]["content"].insert(0, {"type": "image_url", "image_url": {"url": data_url(DATA)}})
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages}))
    files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    assert main(["generate", str(smolvlm), *flags, *files]) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["outputs"][0]["text"] == text
    assert main(["generate", str(smolvlm), "what?", *flags, *image]) == 0
    generated = capsys.readouterr().out.strip()
    assert generated == escaped(text, sys.stdout).strip()
    monkeypatch.setattr("sys.stdin", io.StringIO("what?\nand?\n"))
    assert main(["chat", str(smolvlm), *flags, *image]) == 0
    assert capsys.readouterr().out.strip().startswith(generated)
    (tmp_path / "a.png").write_bytes(DATA[:100])
    assert main(["generate", str(smolvlm), "what?", *image]) != 0
    assert "a.png: it is damaged" in capsys.readouterr().err
