import pytest
import tiny

from forerun.text.loading import load_tokenizer
from forerun.text.spelling import Speller


@pytest.mark.parametrize("name", ["tiny", "gpt-2", "llama-spm"])
def test_tokens_join_to_the_text(name, llama):
    source = llama if name == "tiny" else tiny.public_data(f"vocab/ggml-vocab-{name}.gguf")
    tokenizer = load_tokenizer(source)
    speller, start = Speller(tokenizer), len(tokenizer.encode("the", False))

    def tokens(text):
        return tokenizer.encode("the" + text, False)[start:]

    assert "".join(map(speller.text, tokens(" big  otter\n"))) == " big  otter\n"
    text = " héron \U0001f9a6 \u9dfa\u00ad\u00a0 \ufffd."
    assert b"".join(map(speller.utf8, tokens(text))) == text.encode()
