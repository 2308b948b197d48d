"""Grammars of calls compile for any schema, in time that follows its size."""

import llguidance
import pytest

from forerun.chat.call_grammar import Signature, call_grammar
from forerun.models import gemma4, lfm2, qwen3_5

SYNTAXES = [each.syntaxes[0] for each in (gemma4.ANSWERS, qwen3_5.ANSWERS, lfm2.ANSWERS)]


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "field",
    [
        True,
        {},
        {"$ref": "#/$defs/node"},
        {"type": ["string", "integer", "null"]},
        {"type": "array"},
        {"type": "string", "pattern": "^(?!-)a/b$", "format": "date"},
        {"type": "string", "pattern": r"^\d+/\w$", "minLength": 2},
        {"anyOf": [{"not": {}}, {"const": [1, "a"]}]},
    ],
)
def test_it_compiles(syntax, field):
    node = {
        "type": "object",
        "properties": {f"key{n}": {"$ref": "#/$defs/node"} for n in range(40)},
    }
    schema = {"properties": {"a": field, "b c": field}, "required": ["a"], "$defs": {"node": node}}
    grammar = call_grammar(syntax, [Signature("f", schema, False)], True, {})
    assert len(grammar) < 200_000
    assert not llguidance.LLMatcher.validate_grammar(llguidance.grammar_from("lark", grammar))
