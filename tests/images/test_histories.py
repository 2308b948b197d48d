"""Only an image makes an image's tokens, whoever has spelt them."""

import pytest
from seeing import asking, picture

from forerun import LLM
from forerun.chat.conversation import Conversation
from forerun.llm import engine_of


@pytest.mark.parametrize("role", ["assistant", "user", "system"])
def test_a_spelt_placeholder_is_text(smolvlm, role):
    engine = engine_of(LLM(smolvlm))
    placeholder = engine.tokenizer.convert_tokens_to_ids("<image>")

    def placeholders(text):
        messages = [*asking(picture(), "SVG?"), {"role": role, "content": text}]
        tokens = engine.chat_inputs.prompt(Conversation(messages)).tokens
        assert text in engine.tokenizer.decode(tokens)
        return tokens.count(placeholder)

    assert placeholders("Use <image>.") == placeholders("Use image.") > 0
