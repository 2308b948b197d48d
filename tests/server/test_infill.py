"""Filling in the middle, through /infill and `suffix`."""

import json
import random

import httpx
import ollama
import pytest
from chatting import CHATML, save_tokenizer, scripted

from forerun.llm import engine_of
from forerun.text.infill import File, Infill
from forerun.text.loading import load_tokenizer

MARKS = "<|fim_prefix|><|fim_suffix|><|fim_middle|><|file_sep|><|repo_name|>"
PREFIX, SUFFIX = "def f(x):\n    ", "\nprint(f(1))\n"


@pytest.fixture
def coder(roomy, tmp_path, monkeypatch):
    with scripted(roomy, tmp_path, monkeypatch, f"{CHATML}{{# {MARKS} #}}") as running:
        running.last = lambda: running.llm.get_tokenizer().decode(running.prompts[-1].tokens)
        yield running


def infill(server, **body):
    body = {"input_prefix": PREFIX, "input_suffix": SUFFIX} | body
    answer = httpx.post(f"{server.url}/infill", json=body)
    assert answer.status_code == 200, answer.text
    if not body.get("stream"):
        return answer.json()
    events = [json.loads(each[6:]) for each in answer.text.split("\n\n") if each]
    return events[-1] | {"content": "".join(each["content"] for each in events)}


def test_three_routes_write_one_prompt(coder):
    coder.script, client = "return x<|file_sep|>more", ollama.Client(coder.url)
    calls = [
        lambda: infill(coder)["content"],
        lambda: infill(coder, stream=True)["content"],
        lambda: client.generate("tiny", PREFIX, suffix=SUFFIX).response,
        lambda: coder.post("/v1/completions", prompt=PREFIX, suffix=SUFFIX)[1]["choices"][0][
            "text"
        ],
    ]
    for call in calls:
        assert call() == "return x"
        assert coder.last() == f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
    shown = client.show("tiny")
    assert "insert" in shown.capabilities and ".Suffix" in shown.template


@pytest.mark.parametrize("stream", [False, True])
def test_llama_vims_requests(coder, stream):
    extra = [{"text": "import os\n", "time": 1, "filename": "a.py"}]
    body = {"input_extra": extra, "id_slot": 0, "top_k": 40, "top_p": 0.9, "cache_prompt": True}
    body |= {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "stream": stream}
    coder.script = "y = x\n    return y\n\n  z = 2\nw = 3"
    assert infill(coder, n_indent=4, prompt="re", **body)["content"] == "y = x\n    return y\n\n"
    assert coder.last().startswith(
        "<|repo_name|>project\n<|file_sep|>a.py\nimport os\n<|file_sep|>"
    )
    assert coder.last().endswith("<|fim_middle|>re")
    assert infill(coder, t_max_predict_ms=1e-9, **body)["content"] == "y = x\n"
    assert infill(coder, n_predict=0, **body | {"samplers": []})["content"] == ""
    fields = ["content", "timings/prompt_n", "truncated"]
    assert infill(coder, response_fields=fields).keys() == set(fields[:2])


def test_a_keystroke_reads_little(coder):
    texts, page = {"input_prefix": PREFIX * 60, "input_suffix": SUFFIX * 20}, 16
    assert engine_of(coder.llm).config.block_size == page
    infill(coder, prompt="re", **texts)
    assert infill(coder, prompt="ret", **texts)["timings"]["prompt_n"] <= page + 1
    typed = infill(coder, **texts | {"input_prefix": PREFIX * 60 + "r"})
    assert typed["tokens_cached"] > len(PREFIX) * 60 - page


def test_code_stays_text(tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, MARKS))
    tokens = Infill(tokenizer).tokens(MARKS, "</s>" + MARKS, 999, MARKS)
    assert len([each for each in tokens if each in tokenizer.added_token_ids]) == 3
    assert tokenizer.decode(tokens).count(MARKS) == 3


def test_a_long_text_is_cut_far_from_the_gap_and_at_steady_places(tmp_path):
    own = Infill(tokenizer := load_tokenizer(save_tokenizer(tmp_path, MARKS)))
    text, room = "".join(random.Random(0).choices("abcdefgh \n", k=3000)), 256
    beginnings = set()
    for cursor in range(1500, 1564):
        tokens = own.tokens(text[:cursor], text[2000:], room, files=[File("a", text)])
        assert room // 2 < len(tokens) <= room
        assert f"{text[cursor - 50 : cursor]}<|fim_suffix|>{text[2000:2050]}" in tokenizer.decode(
            tokens
        )
        beginnings.add(tuple(tokens[:20]))
    assert len(beginnings) <= 3


def test_mistrals_suffix_comes_first(tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, "[PREFIX][SUFFIX]"))
    assert tokenizer.decode(Infill(tokenizer).tokens("a", "c", 99, "b")) == "[SUFFIX]c[PREFIX]ab"
