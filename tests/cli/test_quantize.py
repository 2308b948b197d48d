"""`quantize`, and what `compare` says of its cost."""

import json
import re

import numpy as np
import pytest
import tiny
import torch
from tiny import logits_of, same_bits

from forerun import LLM
from forerun.export import gguf_file
from forerun.files import replacing
from forerun.llm import engine_of

TOKENS = tiny.random_tokens(40)
TOOLS = [{"type": "function", "function": {"name": "fish", "description": "<é> & more"}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("round"), **tiny.ROUND_SIZES)


@pytest.mark.parametrize("quantization", ["q4_0", "q8_0"])
def test_the_file_runs_as_the_flag_does(forerun, model, tmp_path, quantization):
    assert forerun("quantize", model, "-q", quantization.upper(), "-o", tmp_path / "m").status == 0
    file, flag = LLM(tmp_path / "m"), LLM(model, quantization=quantization)
    assert same_bits(logits_of(file, TOKENS), logits_of(flag, TOKENS))
    messages = [{"role": "user", "content": "the otter's 12 weirs"}]
    assert file.chat(messages)[0].prompt_token_ids == flag.chat(messages)[0].prompt_token_ids
    assert file.get_tokenizer().encode("otter") == flag.get_tokenizer().encode("otter")


def test_templates_and_ending_tokens_travel(forerun, model, tmp_path):
    folder = tiny.copy_checkpoint(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9], "top_k": 5}))
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}")
    forerun("quantize", folder, "-q", "q8_0", "-o", tmp_path / "first")
    again = forerun("quantize", tmp_path / "first", "-q", "q4_0", "-o", tmp_path / "second")
    assert again.status == 0
    for name in ("first", "second"):
        llm = LLM(tmp_path / name)
        assert engine_of(llm).inputs.eos_tokens == {tiny.EOS, 7, 9}
        assert llm.get_default_sampling_params().top_k == 5
        result = llm.chat([{"role": "user", "content": "x"}], tiny.greedy(1), tools=TOOLS)[0]
        assert result.prompt == json.dumps(TOOLS, ensure_ascii=False)


def test_more_ending_tokens_than_keys(forerun, model, tmp_path, caplog):
    folder = tiny.copy_checkpoint(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6, 7]}))
    forerun("quantize", folder, "-q", "q8_0", "-o", tmp_path / "m.gguf")
    assert "llama.cpp will not stop at the ids [7]" in caplog.text
    assert 7 in engine_of(LLM(tmp_path / "m.gguf")).inputs.eos_tokens


def test_a_gguf_tokenizer_is_padded_and_keeps_its_stripping(forerun, tmp_path):
    source = tiny.public_data("vocab/ggml-vocab-phi-3.gguf")
    model = tiny.make_checkpoint(tmp_path / "merged", vocab_size=32100, num_hidden_layers=1)
    forerun("quantize", model, "--tokenizer", source, "-q", "q8_0", "-o", tmp_path / "m.gguf")
    written, text = LLM(tmp_path / "m.gguf").get_tokenizer(), "<|user|>\nHi<|end|>\n<|assistant|>\n"
    assert (len(written), written.encode(text)) == (32100, [1, 32010, 6324, 32007, 32001])


def test_a_failure_leaves_the_older_file(forerun, model, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "m.gguf").write_text("GGUF, older")
    monkeypatch.setattr(gguf_file, "write_rows", interrupt)
    assert (
        forerun("quantize", model, "-q", "q4_0", "--overwrite", "-o", tmp_path / "m.gguf").status
        == 130
    )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.gguf": "GGUF, older"}


def test_outputs_that_are_refused(forerun, model, tmp_path):
    def error(output):
        return forerun("quantize", model, "-q", "q4_0", "-o", output).err

    assert "not a GGUF file" in error(model / "model.safetensors")
    assert "not a GGUF file" in error(model / "config.json")
    assert "cannot write" in error(tmp_path)
    with replacing(tmp_path / "busy") as file:
        file.write(b"first")
        assert "another process is writing" in error(tmp_path / "busy")
    assert (tmp_path / "busy").read_bytes() == b"first"


def test_a_file_is_replaced_only_on_request(forerun, model, tmp_path):
    output, words = tmp_path / "m.gguf", ("-q", "q4_0", "-o", tmp_path / "m.gguf")
    output.write_text("GGUF of another")
    (tmp_path / "m.gguf.partial").write_text("a download")
    assert "--overwrite" in forerun("quantize", model, *words).err
    assert output.read_text() == "GGUF of another"
    assert forerun("quantize", model, *words, "--overwrite").status == 0 and LLM(output)
    assert "the model itself" in forerun("quantize", output, *words, "--overwrite").err
    assert (tmp_path / "m.gguf.partial").read_text() == "a download"


def test_the_cost_agrees_with_torch(forerun, model, tmp_path):
    text = " ".join(tiny.CORPUS) * 12
    (tmp_path / "text").write_text(text)
    forerun("quantize", model, "-q", "q4_0", "-o", tmp_path / "m.gguf")
    words = "--text", tmp_path / "text", "--text-tokens", 600
    report = forerun("compare", model, "-q", "q4_0", *words).out
    assert forerun("compare", tmp_path / "m.gguf", "--reference", model, *words).out == report
    assert "--reference" in forerun("compare", tmp_path / "m.gguf", *words).err

    llm = LLM(model, quantization="q4_0")
    tokens = llm.get_tokenizer().encode(text)[:512]
    ours, theirs = (
        torch.tensor(logits[256:511]).log_softmax(1)
        for logits in (logits_of(llm, tokens), tiny.reference_logits(model, tokens))
    )
    expected = [
        *(
            torch.nn.functional.nll_loss(m, torch.tensor(tokens[257:])).exp()
            for m in (ours, theirs)
        ),
        torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True),
        100 * (ours.argmax(1) == theirs.argmax(1)).float().mean(),
    ]
    found = re.search(
        r"ity +(\S+) against (\S+).*\n.*nce +(\S+).*\n.*ment +(\S+)%", report
    ).groups()
    np.testing.assert_allclose(list(map(float, found)), expected, rtol=0.01)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_compare_takes_a_gguf_file(forerun, tmp_path, family):
    folder = tiny.make_checkpoint(tmp_path, **tiny.FAMILIES[family])
    forerun("quantize", folder, "-q", "q8_0", "-o", tmp_path / "m.gguf")
    for words in ([tmp_path / "m.gguf", "--reference", folder], [folder, "-q", "q8_0"]):
        result = forerun("compare", *words, "--num-prompts", 2, "--max-tokens", 70)
        assert result.status == 0, result
