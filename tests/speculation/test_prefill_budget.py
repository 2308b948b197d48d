"""A draft model's reading stays within its share of the time, on a simulated clock."""

import numpy as np
import pytest
import tiny
from tiny import answers, greedy, ids, metrics_of

from forerun import LLM
from forerun.checkpoints.dummy import random_weights
from forerun.checkpoints.packed import PackedLayout
from forerun.graph.weights import Weight
from forerun.llm import engine_of
from forerun.quantization.formats import FORMATS, unpack_matrix
from forerun.speculation.drafters.shortlist import Shortlist
from forerun.speculation.prefill_budget import PrefillBudget
from forerun.speculation.source import Source


def timed(folder, prompt, answer, share, draft=None):
    """Returns the speed-up over plain decoding, the longest text read, and the tokens accepted."""
    llm = LLM(folder, speculative_config={"model": draft or folder, "quantization": "none"})
    engine, now, longest = engine_of(llm), [0.0], [0]

    def charge(backend, factor):
        def run(step, real=backend.run):
            (span,) = step.spans
            now[0] += factor * max(1, len(span.tokens) / 10)
            longest[0] = max(longest[0], (span.start + len(span.tokens)) * (factor == share))
            return real(step)

        backend.run = run

    charge(engine.backends[0], 1), charge(engine.backends[1], share)
    drafter = engine._speculation.coordinator
    drafter.clock = lambda: now[0]
    proposer, vocabulary = drafter.sources[0].proposer, engine.runner.model.vocabulary
    budget = PrefillBudget(proposer, drafter.clock)
    drafter.sources = [Source(proposer, drafter.longest, vocabulary, True, budget)]
    now[0], longest[0], asked = 0, 0, (ids(tiny.random_tokens(prompt)), greedy(answer))
    assert answers(llm.generate(*asked)) == answers(LLM(folder).generate(*asked))
    plain = max(1, prompt / 10) + answer - 1
    return plain / now[0], longest[0], metrics_of(llm)["spec_decode_num_accepted_tokens"]


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize(("prompt", "answer"), [(2000, 3), (2000, 5), (300, 6), (900, 40)])
def test_a_short_answer_loses_little(roomy, prompt, answer, share):
    assert timed(roomy, prompt, answer, share)[0] > 0.95


def test_an_answer_too_short_to_repay_it_is_not_read_for(roomy):
    assert timed(roomy, 2000, 4, 0.1)[:2] == (pytest.approx(1), 0)


def test_a_long_prompts_end_is_read_first_and_all_of_it_once_that_is_affordable(roomy):
    assert 128 < timed(roomy, 800, 60, 0.1)[1] < 400
    speed_up, longest, accepted = timed(roomy, 300, 900, 0.1)
    assert speed_up > 1.3 and longest > 1100 and accepted > 300


def test_a_short_prompt_gets_drafts_from_its_first_steps(roomy):
    """Three percent of so short a request cover only a few tokens' reading."""
    assert 0 < timed(roomy, 40, 8, 0.05)[1] < 40


def test_time_that_drafts_have_saved_pays_for_reading(roomy, monkeypatch):
    reinvesting = timed(roomy, 300, 300, 0.05)
    monkeypatch.setattr("forerun.speculation.prefill_budget.REINVESTED_SHARE", 0)
    assert reinvesting[0] > timed(roomy, 300, 300, 0.05)[0]


def test_it_drafts_though_reading_could_never_catch_up(roomy):
    """A token takes the draft model as long to read as 3% of the step that made it."""
    speed_up, longest, _ = timed(roomy, 50, 300, 0.3)
    assert longest and speed_up > 0.95


def test_a_text_that_is_too_long_for_the_draft_model_is_read_from_its_end(roomy, tmp_path):
    short = tiny.copy_checkpoint(roomy, tmp_path / "short", max_position_embeddings=300)
    speed_up, longest, _ = timed(roomy, 2000, 400, 0.1, short)
    assert speed_up > 0.95 and 150 < longest <= 300


@pytest.mark.parametrize("name", FORMATS)
def test_a_shortlist_has_its_tokens_rows_in_every_format(name):
    format, rng = FORMATS[name], np.random.default_rng(0)
    layout = PackedLayout.of([head := Weight("head", (112, 512))], {head: format})
    whole = random_weights(layout)[slice(*layout.extents[head])]
    units = whole.reshape(-1, format.unit_bytes)
    units[:, format.byte_channels < 0] = units[0, format.byte_channels < 0]  # the tensor's scale
    shortlist = Shortlist(32, common=[99, 3])
    short = shortlist.shortened(whole, format, 512)
    shortlist.reset()
    assert {99, 3, 0} <= set(shortlist.ids)
    for count in (1, 9, 80):
        shortlist.add(tokens := rng.integers(0, 112, count).tolist())
        assert set(tokens[-32:]) <= set(shortlist.ids)
        expected = unpack_matrix(format, whole, 112, 512)[shortlist.ids]
        assert tiny.same_bits(unpack_matrix(format, short, 32, 512), expected)
