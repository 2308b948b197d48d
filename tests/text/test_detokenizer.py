import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from forerun.text.detokenizer import Detokenizer
from forerun.text.tokenizer import Tokenizer


def sentencepiece_like():
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(["<s>"])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return backend


BYTES = Tokenizer(tiny.byte_tokenizer(), {}, {})
PIECES = Tokenizer(sentencepiece_like(), {}, {})
TEXT = st.text("ab  \né東🛒\ufffd", min_size=1)


def streamed(tokenizer, prompt, tokens, skip_special=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@given(TEXT, TEXT)
def test_output_continues_the_prompt(tokenizer, first, second):
    prompt = tokenizer.encode(first + "\n")
    tokens = tokenizer.encode(first + "\n" + second)[len(prompt) :]
    assert streamed(tokenizer, prompt, tokens) == second


@given(st.lists(st.integers(0, 340)), st.booleans())
def test_any_ids_even_those_past_the_tokenizer(tokens, skip_special):
    assert streamed(BYTES, [70], tokens, skip_special) == BYTES.decode(tokens, skip_special)


def test_the_space_after_a_skipped_special_token():
    assert streamed(PIECES, PIECES.encode("b"), [0, *PIECES.encode("a")]) == " a"


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_that_ends_inside_a_character(tokenizer, cut):
    tokens = tokenizer.encode("a🛒🛒")
    assert streamed(tokenizer, tokens[: -4 - cut], tokens[-4 - cut :]) == "🛒🛒"
