import random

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


def byte_token(tokenizer, byte):
    """Returns the id of a byte. It must be one that byte-level BPE spells as itself."""
    return tokenizer.convert_tokens_to_ids(chr(byte) if tokenizer is BYTES else f"<0x{byte:02X}>")


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@pytest.mark.parametrize("kind", ["special", "unknown", "stray", "unfinished", "replacement"])
def test_a_token_takes_constant_work(tokenizer, kind, monkeypatch):
    run = {
        "special": [0],
        "unknown": [5000],
        "stray": [byte_token(tokenizer, 0xBF)],
        "unfinished": [byte_token(tokenizer, 0xE6)],
        "replacement": [byte_token(tokenizer, byte) for byte in "\ufffd".encode()],
    }[kind]
    word, decode, sizes = tokenizer.convert_tokens_to_ids("a"), tokenizer.decode, []
    tokens = [*run * 500, word]
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, skip: sizes.append(len(ids)) or decode(ids, skip)
    )
    assert "a" + streamed(tokenizer, [word], tokens) == decode([word, *tokens], True)
    assert max(sizes) < 40


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
def test_long_runs_of_stray_bytes_decode_as_a_whole(tokenizer):
    rng, word = random.Random(0), tokenizer.convert_tokens_to_ids("a")
    parts = [b"\xbf", b"\xe6", b"\xe6\xb1", b"\xf0\xa1\xa1", *(c.encode() for c in "\ufffdé𡡡")]
    for _ in range(300):
        tokens = []
        for _ in range(3):  # A fault comes first, as text that is out cannot be taken back.
            run = b"\xbf" + b"".join(rng.choices(parts, [9, 9, 9, 9, 9, 1, 1], k=rng.randrange(50)))
            tokens += [*(byte_token(tokenizer, byte) for byte in run), word]
        tokens = tokens[: rng.randrange(len(tokens))]
        assert "a" + streamed(tokenizer, [word], tokens) == tokenizer.decode([word, *tokens])
