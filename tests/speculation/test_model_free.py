import random

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from forerun import LLM, native
from forerun.config.speculative import SpeculativeConfig
from forerun.llm import engine_of
from forerun.speculation import Context, Verdict, suffix
from forerun.speculation.lookahead import LookaheadProposer
from forerun.speculation.ngram import NgramProposer
from forerun.speculation.suffix import SuffixProposer


def context(tokens, num_prompt=0):
    return Context(list(tokens), num_prompt, 1000, None, 0)


def draft(proposer, tokens, limit=3):
    return list(proposer.propose([context(tokens)], [limit])[0].tokens)


def suffixes(**settings):
    return SuffixProposer(
        SpeculativeConfig(**{f"suffix_decoding_{k}": v for k, v in settings.items()})
    )


@given(st.lists(st.sampled_from([0, 1, 0xD800, 150_000]), min_size=1), st.integers(1, 3))
def test_ngram_takes_the_latest_of_the_longest_matches(tokens, shortest):
    matches = [
        (length, end)
        for length in range(shortest, 5)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = (tokens[max(matches)[1] :] * 3)[:3] if matches else []
    assert draft(NgramProposer(shortest, 4), tokens) == expected


def test_suffix_follows_the_most_frequent_continuation():
    assert draft(suffixes(), [1, 2, 3, 4, 7, 1, 2, 3, 4, 8, 1, 2, 5, 6, 9, 1, 2], 2) == [3, 4]
    assert draft(suffixes(), [9, 8, 1, 2, 5, 0, 1, 2, 3, 7, 1, 2, 3, 9, 8, 1, 2], 1) == [5]
    assert draft(suffixes(), [1, 2] * 5, 5) == [1, 2, 1, 2, 1]
    assert draft(suffixes(), [1, 2, 3]) == []


def test_suffix_bounds():
    tokens = [*range(20), 0, 1, 2, 3]
    assert len(draft(suffixes(max_spec_factor=1.5), tokens, 15)) == 6
    assert len(draft(suffixes(max_spec_factor=1, max_tree_depth=2), tokens, 15)) == 2
    assert len(draft(suffixes(min_token_prob=0.5), tokens, 15)) == 2


def test_suffix_learns_from_past_outputs_and_evicts_the_oldest():
    proposer = suffixes(max_cached_requests=2)
    proposer.release(context([50, 51, 1, 2, 3], num_prompt=2))
    proposer.release(context([4, 5, 6]))
    assert draft(proposer, [1, 2]) == [3]  # and not on into the next output
    assert draft(proposer, [50]) == []
    proposer.release(context([7, 8]))
    assert (draft(proposer, [1, 2]), draft(proposer, [4, 5])) == ([], [6])
    proposer.reset()
    assert draft(proposer, [4, 5]) == []


def test_suffix_memory_is_bounded():
    proposer, rng, sizes = suffixes(), random.Random(0), []
    for _ in range(300):
        output = rng.choices(range(1000), k=8000)
        proposer.release(context(output))
        sizes.append(proposer.pasts[None].tokens.bytes)
        assert draft(proposer, output[100:108]) == output[108:111]
    assert len(proposer.pasts[None].tokens) <= suffix.MOST_PAST_TOKENS
    assert max(sizes) < 50e6


@given(st.lists(st.one_of(st.lists(st.integers(-1, 2)), st.integers(-2, 40))), st.integers(-1, 30))
def test_no_use_of_the_index_crashes_it(actions, depth):
    index, kept = native.core().SuffixIndex(), []
    for action in actions:
        try:
            if isinstance(action, list):
                index.extend(action)
                kept += action
            else:
                index.drop_oldest(action)
                del kept[:action]
            tokens, _ = index.continuation(index, depth, 9, 5.0, 0.0)
        except ValueError:
            continue
        assert len(index) == len(kept) and set(tokens) <= set(kept) - {-1}


def test_lookahead_drafts_from_the_ngrams_that_its_guesses_trace():
    """With a target that always predicts the next higher id."""
    proposer, sequence = LookaheadProposer(3, 2), context([10, 20, 30])
    for token in (100, 200, 30):
        ran = proposer.propose([sequence], [9])[0].tokens
        sequence.tokens.append(token)
        proposer.observe(sequence, Verdict(ran, 0, [token, *(each + 1 for each in ran)]))
    sequence.tokens.append(21)
    assert proposer.propose([sequence], [9])[0].tokens[:2] == [22, 23]


@pytest.mark.parametrize("method", ["ngram", "suffix", "lookahead"])
def test_nothing_is_kept_for_a_sequence_that_has_ended(llama, method):
    llm = LLM(llama, speculative_config={"method": method, "adaptive": False})
    llm.generate(["a", "b"], tiny.greedy(30))
    stream = llm.stream("c", tiny.greedy(30))
    next(stream), next(stream), stream.close()
    speculation = engine_of(llm)._speculation
    (source,) = speculation.coordinator.sources
    for holder in (speculation, source.proposer, source.acceptance):
        kept = [name for name, value in vars(holder).items() if isinstance(value, dict) and value]
        assert kept in ([], ["pasts"])  # Suffix decoding learns from outputs.
