"""MTP, EAGLE-3 and DFlash give their references' logits, whatever has happened to the cache."""

import drafters
import numpy as np
import pytest
import tiny
from drafters import KINDS, Pair
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import engine_options, requests
from tiny import answers, greedy, ids, metrics_of

from forerun import LLM, SamplingParams
from forerun.llm import engine_of
from forerun.speculation.picking import Picker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    made = {}
    return lambda name: (
        made.get(name) or made.setdefault(name, Pair(name, tmp_path_factory.mktemp("pair")))
    )


@pytest.fixture
def drafts(monkeypatch):
    """Each draft with the tokens before it, and the logits that it came from with their ids."""
    seen, extend = {}, Picker.extend

    def is_block(draft):
        """Where the free pages end, a block is cut short, and so is not the reference's."""
        return draft.context._memory.drafter_progress.written < len(draft.context.tokens)

    def noting(self, draft, logits, *rest):
        listed = np.arange(len(logits)) if self._ids is None else self._ids.copy()
        tokens = tuple(draft.context.tokens)
        if draft.context._memory.capacity >= len(tokens) + 5 or not is_block(draft):
            seen.setdefault((tokens, draft), []).append((logits.copy(), listed))
        return extend(self, draft, logits, *rest)

    monkeypatch.setattr(Picker, "extend", noting)
    return seen


@pytest.mark.parametrize("name", KINDS)
def test_logits_match_the_reference(pairs, name, drafts, caplog, monkeypatch):
    """Among few tokens, some drafts are accepted. The shortlist is shorter than the prompt's."""
    monkeypatch.setattr("forerun.speculation.drafters.model.SHORTEST", 96)
    pair, few = pairs(name), [300, 301, *pairs(name).reference.ids[5:7].tolist()]
    llm = pair.load(max_num_batched_tokens=20)
    params = [greedy(5), SamplingParams(seed=1, max_tokens=9, allowed_token_ids=few)]
    prompts = [ids(tiny.random_tokens(length)) for length in (13, 9)]
    assert answers(llm.generate(prompts, params)) == answers(
        LLM(pair.target).generate(prompts, params)
    )
    pair.check(drafts)
    assert not caplog.text


@pytest.mark.parametrize("name", ["mtp", "eagle3", "dflash", "dspark"])
def test_the_cache_is_right_after_hits_preemption_and_rejected_drafts(pairs, name, drafts):
    pair, start = pairs(name), tiny.random_tokens(37)
    llm = pair.load(num_gpu_blocks_override=8, max_model_len=112, max_num_batched_tokens=23)
    few = greedy(22, allowed_token_ids=pair.reference.ids[5:7].tolist())
    firsts = llm.generate([ids([*start, 5]), ids(start[::-1]), ids([*start[:33], 9, 9, 9])], few)
    following = ids([*start, 5, *firsts[0].outputs[0].token_ids[:12], 8])
    llm.generate(following, greedy(1))
    assert llm.generate([following], SamplingParams(n=2, max_tokens=4))[0].num_cached_tokens == 48
    metrics = metrics_of(llm)
    accepted = metrics["spec_decode_num_accepted_tokens"]
    assert metrics["num_preemptions"] and 0 < accepted < metrics["spec_decode_num_draft_tokens"]
    pair.check(drafts)


def test_a_long_block_context_is_split_among_threads(pairs, drafts):
    pair = pairs("dflash")
    pair.load(num_threads=5).generate(ids(tiny.random_tokens(507)), greedy(8))
    pair.check(drafts)


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_step_with_more_rows_than_the_drafters_pass(pairs, name, drafts, monkeypatch):
    monkeypatch.setattr("forerun.speculation.drafters.runner.MOST_ROWS", 8)
    pairs(name).load().generate(ids(tiny.random_tokens(90)), greedy(4))
    pairs(name).check(drafts)


def test_pages_that_the_drafter_has_not_read_end_its_view(pairs, drafts):
    pair, prompt = pairs("eagle3"), tiny.random_tokens(50)
    llm = pair.load()
    llm.generate(ids(prompt[::-1]), greedy(9))
    llm.reset_prefix_cache()
    plain = engine_of(llm).without_speculation()
    plain.add_requests([plain.inputs.request(plain.inputs.prompt(ids(prompt[:33])), greedy(1))])
    while plain.has_work:
        plain.step()
    drafts.clear()
    assert llm.generate(ids(prompt), greedy(4))[0].num_cached_tokens == 32
    whole = drafters.states_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            drafters, "states_of", lambda to, end: [x[32:] for x in whole(to, prompt[:32] + end)]
        )
        pair.check({(tokens[32:], draft): rows for (tokens, draft), rows in drafts.items()})


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.sweep("mtp experts", "dflash causal", "dspark]")
def test_no_bit_changes_in_any_mix(pairs, name, caplog, monkeypatch):
    monkeypatch.setattr("forerun.speculation.source.MOST_MISSES", 10**9)
    pair, plain = pairs(name), LLM(pairs(name).target)

    @settings(max_examples=12)
    @given(st.lists(requests(), min_size=1, max_size=4), engine_options(), st.booleans())
    def check(mix, options, adaptive):
        prompts, params = map(list, zip(*mix, strict=True))
        config = {"adaptive": adaptive, "num_speculative_tokens": 9, "quantization": "q8_0"}
        fast = pair.load(config | {"enable_suffix_decoding": adaptive}, **options)
        expected = answers(plain.generate(prompts, params))
        for _ in range(2):
            assert answers(fast.generate(prompts, params)) == expected
        assert tiny.is_idle(fast)

    check()
    assert not caplog.text
