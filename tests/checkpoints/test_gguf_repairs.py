"""Checks the values that converters leave out or get wrong, and that a reader must supply."""

import math

import ggufs
import numpy as np
import pytest
import tiny
import transformers
from gguf import TokenType

from forerun import LLM
from forerun.checkpoints.gguf.header import read_header
from forerun.checkpoints.gguf.origin import EXACT_TOKENIZER_KEY
from forerun.cli.main import main
from forerun.llm import engine_of
from forerun.model_config import ModelConfig
from forerun.server.chat.request import ChatRequest
from forerun.server.preparing import chat_request
from forerun.text.loading import load_tokenizer

TOKENS = tiny.random_tokens(100)
MESSAGES = [{"role": "user", "content": "otter"}]
BARE_TEMPLATE = tiny.TEMPLATE.removeprefix("{{ bos_token }}")


def tokenizer_with(path, changes):
    """Loads a file's tokenizer with some keys changed. A value of None removes its key."""
    return load_tokenizer(
        path, metadata=ModelConfig(read_header(path).metadata.values | changes, "m")
    )


@pytest.mark.parametrize("template", [tiny.TEMPLATE, BARE_TEMPLATE])
@pytest.mark.parametrize("adds_bos", [False, True])
def test_chat_begins_with_one_bos_if_the_file_adds_it(llama, tmp_path, template, adds_bos):
    def edit(writer):
        writer.add_chat_template(template)
        writer.add_add_bos_token(adds_bos)

    llm = LLM(ggufs.convert(llama, tmp_path / "m.gguf", edit=edit))
    expected = transformers.AutoTokenizer.from_pretrained(llama).apply_chat_template(
        MESSAGES, chat_template=tiny.TEMPLATE if adds_bos else template, add_generation_prompt=True
    )["input_ids"]
    assert llm.chat(MESSAGES, tiny.greedy(1))[0].prompt_token_ids == expected
    assert llm.get_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True) == expected
    body = ChatRequest(messages=MESSAGES)
    assert chat_request(engine_of(llm), body, body.conversation()).prompt.tokens == expected


def test_quantizing_keeps_the_chat_prompt(llama, tmp_path):
    folder = tiny.copy_checkpoint(llama, tmp_path / "folder")
    (folder / "chat_template.jinja").write_text(BARE_TEMPLATE)
    foreign = ggufs.convert(
        llama, tmp_path / "a", edit=lambda w: w.add_chat_template(BARE_TEMPLATE)
    )
    for source in (foreign, folder):
        (tmp_path / "b").unlink(missing_ok=True)
        assert main(["quantize", str(source), "-q", "q8_0", "-o", str(tmp_path / "b")]) == 0
        expected = load_tokenizer(source).apply_chat_template(MESSAGES)
        assert load_tokenizer(tmp_path / "b").apply_chat_template(MESSAGES) == expected
    unmarked = tokenizer_with(tmp_path / "b", {EXACT_TOKENIZER_KEY: None})  # as first released
    assert unmarked.apply_chat_template(MESSAGES) == expected


@pytest.mark.parametrize("flat", [[-1000.0] * 32000, [0] * 31999 + [-1000], [*range(32000)], None])
def test_made_up_scores_give_the_ids_of_the_true_ones(flat):
    path = tiny.public_data("vocab/ggml-vocab-llama-spm.gguf")
    text = path.with_suffix(".gguf.inp").read_text()
    text += tiny.public_data("wikitext2-sample.txt").read_text()[:20_000]
    repaired = tokenizer_with(path, {"tokenizer.ggml.scores": flat})
    assert repaired.encode(text) == load_tokenizer(path).encode(text)


def test_merges_rank_pieces_that_have_no_scores(llama, tmp_path):
    keys = {"model": "llama", "tokens": ["a", "b", "c", "ab", "bc"], "merges": ["b c", "a b"]}
    keys |= {"token_type": None, "add_space_prefix": False, "bos_token_id": 0, "eos_token_id": 0}
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = tokenizer_with(ggufs.convert(llama, tmp_path / "m.gguf"), changes)
    assert tokenizer.backend.model.tokenize("abc")[-1].value == "bc"


@pytest.mark.parametrize(
    ("text", "kind", "ends"),
    [
        ("<|im_end|>", TokenType.NORMAL, True),
        ("<eos>", TokenType.NORMAL, True),
        ("<|file_sep|>", TokenType.USER_DEFINED, True),
        ("<|fim_prefix|>", TokenType.NORMAL, False),
    ],
)
def test_a_mistyped_marker_is_a_control_token(llama, tmp_path, text, kind, ends):
    edit = lambda writer: ggufs.rename_last_token(writer, text, kind)  # noqa: E731
    llm = LLM(ggufs.convert(llama, tmp_path / "m.gguf", edit=edit))
    assert llm.get_tokenizer().encode(text) == [tiny.BOS, 332]
    assert llm.get_tokenizer().decode([332], skip_special_tokens=True) == ""
    assert (332 in engine_of(llm).inputs.eos_tokens) == ends


@pytest.mark.parametrize(
    ("stored", "amplitude"), [(0.878, 0.878 * (1 + 0.1 * math.log(4))), (1.0, 1.0), (1.3, 1.3)]
)
def test_yarns_attn_factor_is_a_multiplier_only_where_it_cancels_the_gain(
    tmp_path, stored, amplitude
):
    yarn = tiny.rope(
        "yarn", factor=4.0, original_max_position_embeddings=64, attention_factor=amplitude
    )
    folder = tiny.make_checkpoint(tmp_path, "qwen3", **yarn)
    path = ggufs.convert(
        folder, tmp_path / "m.gguf", edit=lambda w: w.add_rope_scaling_yarn_attn_factor(stored)
    )
    found, expected = (tiny.logits_of(LLM(model), TOKENS) for model in (path, folder))
    np.testing.assert_allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("vocabulary", "name", "strips"),
    [("phi-3", "Phi 3 Mini 4k", True), ("phi-3", None, True), ("llama-spm", "phi3-taught", False)],
)
def test_phi3s_tokenizer_is_known_by_its_tokens_and_not_by_name(vocabulary, name, strips):
    path = tiny.public_data(f"vocab/ggml-vocab-{vocabulary}.gguf")
    tokenizer = tokenizer_with(path, {"general.name": name})
    assert (tokenizer.encode("</s>\n\nHi") == tokenizer.encode("</s>Hi")) == strips


@pytest.mark.parametrize(("name", "strips"), [("m (Phi-3 tokenizer)", True), ("Phi 3", False)])
def test_our_earlier_files_say_by_their_name_whether_they_strip(name, strips):
    path = tiny.public_data("vocab/ggml-vocab-phi-3.gguf")
    tokenizer = tokenizer_with(path, {"general.name": name, EXACT_TOKENIZER_KEY: True})
    assert (tokenizer.encode("<|user|>\nHi") == tokenizer.encode("<|user|>Hi")) == strips


@pytest.mark.parametrize(("stated", "composes"), [(None, True), (False, False)])
def test_qwens_files_compose_text_unless_they_deny_it(llama, tmp_path, stated, composes):
    changes = {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.normalizer.nfc": stated}
    tokenizer = tokenizer_with(ggufs.convert(llama, tmp_path / "m.gguf"), changes)
    assert (tokenizer.encode("cafe\u0301") == tokenizer.encode("caf\xe9")) == composes
