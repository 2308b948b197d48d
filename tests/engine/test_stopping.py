import pytest
import tiny
from hypothesis import given
from strategies import requests

from forerun import LLM, SamplingParams
from forerun.llm import engine_of


def say(llm, text, then=(), **fields):
    """Runs the engine's one stop path over tokens of our choosing."""
    intake, tokenizer = engine_of(llm).inputs, llm.get_tokenizer()
    request = intake.request(intake.prompt("a"), SamplingParams(**{"max_tokens": 99} | fields))
    completion = request.completions[0]
    for token in [*tokenizer.encode(text, add_special_tokens=False), *then]:
        if not completion.finish_reason:
            completion.commit(token, None)
    return completion.take()


def test_the_stop_string_that_ends_first_wins(llm):
    output = say(llm, "a heron, an otter", stop=["heron, a", "on"])
    assert (output.text, output.stop_reason, output.finish_reason) == ("a her", "on", "stop")
    assert "," not in llm.get_tokenizer().decode(output.token_ids)
    assert say(llm, "a heron", stop="her", include_stop_str_in_output=True).text == "a her"


def test_a_stop_token_is_in_the_ids_but_not_the_text(llm):
    output = say(llm, "ab", then=[70, 71], stop_token_ids=[70], ignore_eos=True)
    assert (output.text, output.token_ids[-1], output.stop_reason) == ("ab", 70, 70)
    output = say(llm, "ab", then=[tiny.EOS, 71], skip_special_tokens=False)
    assert (output.text, output.token_ids[-1], output.stop_reason) == ("ab", tiny.EOS, None)
    assert say(llm, "ab", then=[tiny.EOS], ignore_eos=True).finish_reason is None


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize(
    ("stop", "text"),
    [("<s>", "a her"), ("r<s>", "a he"), ("r<s>on<s> s", "a he"), ("<s> st", "a her<s>on")],
)
def test_a_stop_string_may_name_a_special_token(llm, stop, text, skips):
    output = say(llm, "a her<s>on<s> stood", stop=[stop, "<s>x"], skip_special_tokens=skips)
    assert (output.text, output.stop_reason) == (text.replace("<s>", "") if skips else text, stop)


def test_a_skipped_token_stops_only_where_it_is_named(llm):
    output = say(llm, "a her<s>on", stop=["<", "s>", "<s>x", "b<s>"])
    assert (output.text, output.finish_reason) == ("a heron", None)
    assert say(llm, "a her<s>on", stop="ero").text == "a h"
    assert say(llm, "a her<s>o", stop="r<s>on").text == "a he"  # The rest is held back.


def test_what_could_become_a_stop_string_is_held_back(llm):
    assert say(llm, "the wat", stop="water").text == "the "


def test_min_tokens(llm):
    params = SamplingParams(temperature=0, logit_bias={tiny.EOS: 100}, min_tokens=4)
    assert llm.generate("a", params)[0].outputs[0].token_ids.index(tiny.EOS) == 4


def test_generation_config(llama, tmp_path, caplog):
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9, "7"], "top_k": 1}')
    llm = LLM(folder)
    assert "eos_token_id '7' is no integer" in caplog.text
    for eos in (8, 9, tiny.EOS):
        output = llm.generate("a", SamplingParams(logit_bias={eos: 100}))[0].outputs[0]
        assert (output.token_ids, output.finish_reason) == ([eos], "stop")
    best = tiny.answers(llm.generate("a", tiny.greedy(16, ignore_eos=False)))
    assert tiny.answers(llm.generate("a")) == best
    assert tiny.answers(llm.generate("a", SamplingParams(seed=1))) != best


@given(requests())
def test_streamed_pieces_join_to_the_whole(llm, request):
    pieces = list(llm.stream(*request))
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    for whole in llm.generate(*request)[0].outputs:
        parts = [piece.outputs[whole.index] for piece in pieces]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert parts[-1].finish_reason == whole.finish_reason


def test_logits_that_are_not_finite_fail_one_request(llama):
    llm = LLM(llama, num_gpu_blocks_override=64)
    tokens = tiny.random_tokens(20)
    llm.generate(tiny.ids(tokens), tiny.greedy(1))
    tiny.runner_of(llm).backend.cache[:] = 0xFFFF
    bad, good = llm.generate([tiny.ids(tokens), tiny.ids([5])], tiny.greedy(3))
    assert (bad.outputs[0].finish_reason, good.outputs[0].finish_reason) == ("error", "length")


@pytest.mark.parametrize("temperature", [0, 1])
def test_parameters_that_rule_out_every_token(llm, temperature):
    params = SamplingParams(temperature=temperature, allowed_token_ids=[tiny.EOS], min_tokens=2)
    assert "rule out every token" in llm.generate("a", params)[0].outputs[0].stop_reason
