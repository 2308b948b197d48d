"""The real engine, on a simulated clock that charges measured step costs."""

import random

import numpy as np
import pytest
import tiny
from scripted import Oracle

from forerun import LLM
from forerun.llm import engine_of

# Milliseconds by rows, from benchmarks/step_costs.py on two cores of an AMD EPYC (Zen 5).
ROWS = [1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256]
COSTS = {
    "1.7B bfloat16": [83, 91, 97, 93, 101, 92, 96, 131, 180, 249, 323, 498, 672, 1316, 2665],
    "1.7B q4_0": [32.7, 32.3, 38.7, 35.2, 33.2, 37.2, 44.5, 52.7, 60.6, 80, 104, 158, 218, 413, 855],  # noqa: E501
    "360M q4_0 avx2": [7.8, 8.8, 10.3, 12.1, 15.2, 17, 21.4, 30.5, 39.1, 57, 76, 109, 136, 279, 545],  # noqa: E501
}  # fmt: skip
# Granite 3.1 1B-A400M at Q4_0, likewise. Its first further rows cost most, as they bring experts.
EXPERT_COSTS = [8.7, 10.7, 11.9, 12.4, 13.2, 14, 17.7, 23.3, 27, 36, 47, 63, 81, 145, 292]
LENGTH = 600
# A drafted token's cost, as a share of a step: a lookup, a small draft model, and one too large.
DRAFTING = [0.0002, 0.05, 0.3]


@pytest.fixture(scope="module", params=[1, 16])
def plain(request, llm):
    prompts = [tiny.ids([2 + index, 9]) for index in range(request.param)]
    return llm.generate(prompts, tiny.greedy(LENGTH))


def speed_up(folder, plain, costs, drafting, is_right, span=(1, LENGTH)):
    """Over plain decoding, for the output positions in `span`. The controller sees noisy times
    that grow with the context; the score is kept in the true ones.
    """
    rng, seen, spent = random.Random(0), [0.0], np.zeros(LENGTH + 1)
    position = [0]

    def charge(milliseconds):
        noise = rng.lognormvariate(0, 0.08) * (3 if rng.random() < 0.01 else 1)
        seen[0] += milliseconds / 1e3 * noise * (1 + position[0] / LENGTH / 2)
        spent[position[0]] += milliseconds

    class Timed(Oracle):
        def propose(self, contexts, limits):
            charge(drafting * max(limits) * np.interp(len(contexts), ROWS, costs))
            return super().propose(contexts, limits)

    llm = LLM(folder, num_threads=1, speculative_config={"proposer": Timed(plain, is_right)})
    engine_of(llm)._speculation.coordinator.clock = lambda: seen[0]
    backend = tiny.runner_of(llm).backend
    run = backend.run

    def timed_run(step):
        position[0] = step.spans[0].start
        charge(np.interp(sum(len(each.tokens) for each in step.spans), ROWS, costs))
        return run(step)

    backend.run = timed_run
    results = llm.generate([tiny.ids(each.prompt_token_ids) for each in plain], tiny.greedy(LENGTH))
    assert tiny.answers(results) == tiny.answers(plain)
    plain_step = np.interp(len(plain), ROWS, costs)
    return (span[1] - span[0]) * plain_step / spent[span[0] + 1 : span[1] + 1].sum()


@pytest.mark.parametrize("costs", COSTS.values(), ids=COSTS)
@pytest.mark.parametrize("drafting", DRAFTING)
@pytest.mark.sweep("^1-.*0\\.05-1\\.7B q4_0", "^16-.*0\\.0002-360M")
class TestNeverSlower:
    def test_always_wrong(self, llama, plain, costs, drafting):
        assert speed_up(llama, plain, costs, drafting, lambda _: False) >= 0.97

    @pytest.mark.parametrize("period", [25, 150])
    def test_right_and_wrong_in_turn(self, llama, plain, costs, drafting, period):
        assert speed_up(llama, plain, costs, drafting, lambda at: at // period % 2) >= 0.97

    def test_turns_wrong(self, llama, plain, costs, drafting):
        assert speed_up(llama, plain, costs, drafting, lambda at: at < 60) >= 0.97

    @pytest.mark.parametrize("rate", [0.2, 0.5])
    def test_right_by_chance(self, llama, plain, costs, drafting, rate):
        rng = random.Random(1)
        assert speed_up(llama, plain, costs, drafting, lambda _: rng.random() < rate) >= 0.97


@pytest.mark.parametrize(("drafting", "least"), [(0.0002, 5), (0.05, 3)])
def test_it_resumes_when_drafts_turn_right(llama, llm, drafting, least):
    plain = llm.generate(tiny.ids([2, 9]), tiny.greedy(LENGTH))
    late = (360, LENGTH)
    assert (
        speed_up(llama, plain, COSTS["1.7B bfloat16"], drafting, lambda at: at > 300, late) > least
    )


@pytest.mark.parametrize(("rate", "least"), [(0, 0.97), (0.3, 0.97), (0.9, 1.4)])
def test_it_learns_what_rows_cost_among_experts(tmp_path, rate, least):
    """A draft that is right three times in ten pays on a dense model, and not on this one."""
    settings = tiny.EXPERT_FAMILIES["granitemoe"] | {"num_local_experts": 12}
    folder, rng = tiny.make_checkpoint(tmp_path, **settings), random.Random(1)
    plain = LLM(folder).generate(tiny.ids([2, 9]), tiny.greedy(LENGTH))
    assert speed_up(folder, plain, EXPERT_COSTS, 0.0002, lambda _: rng.random() < rate) >= least
