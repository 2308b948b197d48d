import json
import random
import re
import threading

import jsonschema
import pytest
import tiny
from tiny import answers, metrics_of

from forerun import LLM, SamplingParams, StructuredOutputsParams
from forerun.llm import engine_of
from forerun.sampling import grammar, matcher

SCHEMA = {
    "type": "object",
    "properties": {
        "the name of the bird": {"type": "string", "maxLength": 6},
        "how many there were": {"type": "array", "items": {"enum": [1, 2.5, None]}, "maxItems": 3},
    },
    "required": ["the name of the bird", "how many there were"],
    "additionalProperties": False,
}
CASES = {
    "json": ({"json": SCHEMA}, lambda text: not jsonschema.validate(json.loads(text), SCHEMA)),
    "json text": ({"json": '{"type": "boolean"}'}, lambda text: text in ("true", "false")),
    "regex": ({"regex": r"[é☃]{2}-[0-9]{3}"}, re.compile(r"[é☃]{2}-[0-9]{3}").fullmatch),
    "choice": ({"choice": ["yes", 'no "way"', "🙂"]}, lambda t: t in ("yes", 'no "way"', "🙂")),
    "gbnf": ({"grammar": 'root ::= "(" [ab] ")" | "x"'}, re.compile(r"\([ab]\)|x").fullmatch),
    "lark": ({"grammar": 'start: "a" /[0-9]{1,4}/'}, re.compile(r"a\d{1,4}").fullmatch),
}


def params(fields, **options):
    guided = StructuredOutputsParams(**fields)
    return SamplingParams(structured_outputs=guided, **{"max_tokens": 200, "seed": 3} | options)


@pytest.mark.parametrize("name", CASES)
def test_the_output_keeps_to_it(llm, name):
    fields, is_valid = CASES[name]
    results = llm.generate(["a", "b"], [params(fields, n=8), params(fields, temperature=0)])
    for output in [*results[0].outputs, *results[1].outputs]:
        assert output.finish_reason == "stop" and is_valid(output.text), output.text


@pytest.mark.parametrize("method", ["suffix", "lookahead", "draft_model"])
def test_speculation_and_preemption_change_nothing(llama, llm, method):
    asked = [params(fields, n=4, logprobs=1, max_tokens=90) for fields, _ in CASES.values()]
    prompts = ["the heron stood"] * len(asked)
    config = {"method": method, "adaptive": False} | ({"model": llama} if "model" in method else {})
    fast = LLM(llama, speculative_config=config, max_model_len=112, num_gpu_blocks_override=7)
    for _ in range(2):
        assert answers(fast.generate(prompts, asked)) == answers(llm.generate(prompts, asked))
    assert metrics_of(fast)["num_preemptions"] and tiny.is_idle(fast)


def test_forced_tokens_are_drafts(llama):
    class Silent:
        def propose(self, contexts, limits):
            return [[] for _ in contexts]

    llm = LLM(llama, speculative_config={"proposer": Silent(), "adaptive": False})
    output = llm.generate("a", params({"json": SCHEMA}))[0].outputs[0]
    counts = output.spec_decode_metrics
    assert counts.num_draft_tokens == counts.num_accepted_tokens > 20
    assert metrics_of(llm)["steps"] <= len(output.token_ids) - counts.num_accepted_tokens + 1


@pytest.fixture(scope="module")
def tagged(llama, tmp_path_factory):
    """A model with plain added tokens that look like tags, as Gemma and Qwen have."""
    folder = tiny.copy_checkpoint(llama, tmp_path_factory.mktemp("tagged") / "model")
    tokenizer = tiny.byte_tokenizer(300)
    tokenizer.add_tokens(["<b>", "</b>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return LLM(folder)


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"choice": ["<b>yes</b>", "<b>no</b>"]}, {"<b>yes</b>", "<b>no</b>"}),
        ({"regex": "<b>[xy]</b><s>"}, {"<b>x</b><s>", "<b>y</b><s>"}),
        ({"json": {"const": "a <b>"}}, {'"a <b>"'}),
        ({"grammar": 'start: <b> "x" </b>'}, {"<b>x</b>"}),
    ],
)
def test_a_grammar_may_ask_for_a_tag_token(tagged, fields, texts):
    for output in tagged.generate("a", params(fields, n=4))[0].outputs:
        assert output.text in texts and output.finish_reason == "stop"
        assert 300 in output.token_ids


@pytest.mark.parametrize("options", [[f"bird {i}" for i in range(2500)], ["", "a", "ab"], [""]])
def test_any_number_of_choices(llm, options):
    for output in llm.generate("a", params({"choice": options}, n=6))[0].outputs:
        assert output.text in options and output.finish_reason == "stop"


@pytest.mark.parametrize("fuel", [20_000, grammar.LIMITED["step_lexer_fuel"]])
def test_a_limit_is_met_whatever_the_batch_or_the_drafts(smol, fuel, monkeypatch):
    monkeypatch.setitem(grammar.LIMITED, "step_lexer_fuel", fuel)
    asked = [params({"regex": r"(\w{1,14} ?){1,14}"}, n=n, seed=9, max_tokens=8) for n in (3, 1, 2)]

    def first_samples(asked, **options):
        results = LLM(smol, quantization="q8_0", **options).generate(
            ["The sea is"] * len(asked), asked
        )
        return [(each.outputs[0].token_ids, each.outputs[0].finish_reason) for each in results]

    alone = first_samples(asked[1:2])
    assert (alone[0][1] == "error") == (fuel == 20_000)
    drafts = {"method": "lookahead", "adaptive": False}
    assert first_samples(asked, max_num_seqs=4, speculative_config=drafts) == alone * 3


@pytest.mark.parametrize("speculation", [None, {"method": "lookahead", "adaptive": False}])
def test_masks_in_the_background_change_nothing(llama, llm, monkeypatch, speculation):
    asked = [params(fields, n=3, logprobs=1, max_tokens=30) for fields, _ in CASES.values()]
    asked += [params(CASES["gbnf"][0], n=4, max_tokens=most) for most in (1, 2, 3)]
    prompts = ["the heron stood"] * len(asked)

    def outcome(model):
        results = model.generate(prompts, asked)
        return answers(results), [each.finish_reason for r in results for each in r.outputs]

    wanted, rng = outcome(llm), random.Random(0)
    monkeypatch.setattr(matcher.Pace, "is_slow", property(lambda _: rng.random() < 0.5))
    cramped = LLM(
        llama, speculative_config=speculation, max_model_len=64, num_gpu_blocks_override=9
    )
    assert outcome(cramped) == wanted and tiny.is_idle(cramped)


def test_a_slow_grammar_holds_up_no_other_request_and_can_be_aborted(llama, monkeypatch):
    compute, may_end, masks = matcher.GrammarMatcher._compute_mask, threading.Event(), []

    def slow_after_the_first(self):
        masks.append(self)
        assert len(masks) == 1 or may_end.wait(60)
        return compute(self)

    monkeypatch.setattr(matcher, "SLOW_SECONDS", 0)
    monkeypatch.setattr(matcher.GrammarMatcher, "_compute_mask", slow_after_the_first)
    llm, threads = LLM(llama), set(threading.enumerate())
    engine, results = engine_of(llm), {}
    slow, plain = (
        engine.inputs.request(engine.inputs.prompt("a"), each, object())
        for each in (params({"regex": "[a-z]{99}"}, n=8), tiny.greedy(20))
    )
    engine.add_requests([slow, plain])
    for _ in range(20):
        results.update(engine.step())
    assert list(results) == [plain]
    engine.abort([slow])
    assert engine.step()[0].output.finished and tiny.is_idle(llm)
    may_end.set()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert len(masks) <= 2


@pytest.mark.parametrize(
    ("regex", "pattern"),
    [
        ("<[x,]{5}>", "<x{5}>"),  # held back
        ("x,x", "x,x"),  # the only way on
        ("x{2}[x,]*", "xx"),  # where the grammar may end
    ],
)
def test_a_stop_token_ends_only_what_the_grammar_lets_end(llm, regex, pattern):
    (comma,) = llm.get_tokenizer().encode(",", add_special_tokens=False)
    asked = params({"regex": regex}, stop_token_ids=[comma], logit_bias={comma: 100}, n=3)
    for output in llm.generate("a", asked)[0].outputs:
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"


def test_a_stop_token_may_complete_the_grammar(llm):
    (likeliest,) = llm.generate("a", tiny.greedy(1))[0].outputs[0].token_ids
    letter = llm.get_tokenizer().decode([likeliest])
    asked = params({"choice": [letter, "other"]}, stop_token_ids=[likeliest], temperature=0)
    assert llm.generate("a", asked)[0].outputs[0].text == letter


def test_a_schema_is_compiled_once(llama, monkeypatch):
    compiled, compile = [], grammar.Grammar._compile
    monkeypatch.setattr(
        grammar.Grammar, "_compile", lambda self: compiled.append(1) or compile(self)
    )
    LLM(llama).generate(["a", "b", "c"], params({"json": SCHEMA}, n=2))
    assert len(compiled) == 1


def test_a_real_model_writes_any_object(smol):
    messages = [{"role": "user", "content": "Give the name and age of Ada, 36, as JSON."}]
    result = LLM(smol).chat(messages, params({"json_object": True}, temperature=0))[0]
    assert json.loads(result.outputs[0].text) == {"name": "Ada", "age": 36}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "json_object": True}, "exactly one of"),
        ({"choice": []}, "a choice that cannot be one"),
        ({"schema": {}}, "structured_outputs takes json,"),
        ({"regex": "(a"}, "cannot be used"),
        ({"json": "{"}, "cannot be used"),
        ({"json": {"type": "colour"}}, "cannot be used"),
        ({"grammar": "start: missing"}, "cannot be used"),
    ],
)
def test_a_bad_one_is_refused(llm, given, message):
    with pytest.raises(ValueError, match=message):
        llm.generate("a", SamplingParams(structured_outputs=given))


def test_salts_keep_caches_apart(llama):
    llm = LLM(llama, speculative_config={"method": "suffix", "adaptive": False})

    def counts(salt):
        prompt = tiny.ids(tiny.random_tokens(40)) | {"cache_salt": salt}
        result = llm.generate(prompt, SamplingParams(seed=1, max_tokens=30, ignore_eos=True))[0]
        return result.num_cached_tokens, result.outputs[0].spec_decode_metrics.num_accepted_tokens

    fresh = counts("a")
    assert fresh[0] == 0 and counts("b") == counts(None) == fresh
    assert counts("a")[0] == 32 and counts("a")[1] > fresh[1] + 15
