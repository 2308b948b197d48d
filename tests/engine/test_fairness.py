"""A newcomer waits for steps and not for other requests, and nobody starves. Steps are counted."""

import pytest
import tiny
from tiny import answers, greedy, ids, random_tokens

from forerun import LLM, SamplingParams
from forerun.engine import Prompt
from forerun.llm import engine_of


class Clock:
    def __init__(self, folder, **options):
        self.engine, self.results = engine_of(LLM(folder, **options)), {}

    def add(self, length, params, caller=None):
        prompt = Prompt(None, random_tokens(length, seed=length))
        request = self.engine.inputs.request(prompt, params, caller or object())
        self.engine.add_requests([request])
        return request

    def tick(self, steps=1):
        for _ in range(steps):
            self.results.update(self.engine.step())

    def steps_until(self, request):
        steps = 0
        while request not in self.results:
            self.tick()
            steps += 1
            assert steps < 2000
        return steps


def samples(n, max_tokens):
    return SamplingParams(n=n, seed=0, max_tokens=max_tokens, ignore_eos=True)


CROWDS = {
    "a long prompt": lambda clock: [clock.add(1000, greedy(1))],
    "many samples": lambda clock: [clock.add(3, samples(40, 60))],
    "many prompts of one call": lambda clock: [clock.add(n, greedy(60), "a") for n in range(1, 40)],
    "many callers": lambda clock: [clock.add(n, greedy(60)) for n in range(1, 40)],
}


@pytest.mark.parametrize("pages", [None, 64])
@pytest.mark.parametrize("crowd", CROWDS)
def test_a_short_request_passes_a_crowd_and_changes_no_answer(llama, crowd, pages):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": pages}
    clock, undisturbed = Clock(llama, **options), Clock(llama)
    requests, twins = CROWDS[crowd](clock), CROWDS[crowd](undisturbed)
    clock.tick(3)
    assert clock.steps_until(clock.add(2, greedy(2))) == 2
    for request, twin in zip(requests, twins, strict=True):
        clock.steps_until(request), undisturbed.steps_until(twin)
        assert answers([clock.results[request]]) == answers([undisturbed.results[twin]])


def test_two_callers_share_the_batch_evenly(llama):
    clock = Clock(llama, max_num_seqs=8)
    first = clock.add(3, samples(64, 200))
    clock.tick(5)
    second = clock.add(4, samples(64, 200))
    clock.tick(50)
    assert second.metrics.num_generation_tokens == 4 * 50
    assert first.metrics.num_generation_tokens == 8 * 5 + 4 * 50


def test_a_flood_of_short_requests_starves_nobody(llama):
    clock = Clock(llama, max_num_seqs=2, max_num_batched_tokens=32)
    long = [clock.add(500, greedy(40)), clock.add(3, greedy(100)), clock.add(4, greedy(100))]
    for _ in range(300):
        clock.add(20, greedy(2))
        clock.tick()
    assert all(request in clock.results for request in long)


def test_the_samples_of_a_long_prompt_read_it_once(llama):
    llm = LLM(llama, max_num_batched_tokens=32)
    llm.generate(ids(random_tokens(321)), samples(8, 1))
    assert tiny.metrics_of(llm)["steps"] == 11


@pytest.mark.parametrize("caches", [True, False])
def test_a_sequence_that_made_way_is_left_to_get_on(llama, caches):
    options = {"max_num_batched_tokens": 32, "enable_prefix_caching": caches}
    clock, shorts = Clock(llama, max_num_seqs=2, **options), []
    clock.add(3, greedy(1000))
    newest = clock.add(300, greedy(100))
    clock.tick(3)
    for _ in range(300):
        shorts = [each for each in shorts if each not in clock.results]
        shorts += [clock.add(2, greedy(1)) for _ in range(3 - len(shorts))]
        clock.tick()
    assert newest in clock.results and len(clock.results) > 3


def test_a_short_request_passes_one_that_does_not_fit(llama):
    clock = Clock(llama, max_model_len=1024, num_gpu_blocks_override=64)
    clock.add(300, greedy(600))
    clock.tick(3)
    large = clock.add(900, greedy(40))
    assert clock.steps_until(clock.add(3, greedy(1))) == 1
    assert clock.steps_until(large) < 700


def test_no_sample_speaks_before_the_prompt_is_scored(llama):
    llm, prompt = LLM(llama, max_num_batched_tokens=16), ids(random_tokens(60))
    for _ in range(2):  # The second time, the other samples find the prompt in the prefix cache.
        pieces = llm.stream(prompt, SamplingParams(n=3, seed=0, max_tokens=2, prompt_logprobs=0))
        assert {len(piece.prompt_logprobs) for piece in pieces} == {60}
