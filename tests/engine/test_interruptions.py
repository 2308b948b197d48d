import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from tiny import answers, greedy, is_idle

from forerun import LLM, SamplingParams

PROMPTS = [tiny.ids(tiny.random_tokens(20 + seed, seed)) for seed in range(4)]
PARAMS = greedy(40, logprobs=1)


@pytest.fixture
def expected(llm):
    return answers(llm.generate(PROMPTS, PARAMS))


def before_step(llm, number, action):
    backend, steps = tiny.runner_of(llm).backend, []
    run = backend.run

    def spy(step):
        steps.append(step)
        if len(steps) == number:
            action()
        return run(step)

    backend.run = spy


def test_ctrl_c_in_a_step(llama, expected):
    llm = LLM(llama, max_num_seqs=2)
    before_step(llm, 5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, PARAMS)
    assert is_idle(llm)
    assert answers(llm.generate(PROMPTS, PARAMS)) == expected


def test_a_step_that_fails(llama, expected):
    llm = LLM(llama)
    before_step(llm, 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate(PROMPTS, PARAMS)
    assert is_idle(llm)
    assert answers(llm.generate(PROMPTS, PARAMS)) == expected


def test_one_bad_prompt_runs_none(llama):
    llm = LLM(llama)
    with pytest.raises(ValueError, match="prompt 4: the prompt is empty"):
        llm.generate([*PROMPTS, ""], PARAMS)
    assert is_idle(llm)
    assert tiny.metrics_of(llm)["steps"] == 0


def test_a_stream_that_is_dropped_during_a_step(llama, expected):
    llm = LLM(llama)
    streams = [llm.stream(PROMPTS[0], greedy(900))]
    next(streams[0])
    before_step(llm, 3, lambda: (streams.clear(), gc.collect()))
    assert answers(llm.generate(PROMPTS, PARAMS)) == expected
    assert is_idle(llm)


def test_threads_that_share_an_llm(llama, expected):
    llm = LLM(llama)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, PARAMS)[0], PROMPTS * 5))
    assert answers(results) == expected * 5
    assert is_idle(llm)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_does_not_hang(llama, expected):
    llm = LLM(llama, num_threads=3)
    in_step = threading.Event()
    before_step(llm, 3, lambda: (in_step.set(), time.sleep(0.2)))
    threading.Thread(target=llm.generate, args=(PROMPTS, PARAMS)).start()
    in_step.wait()
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(0 if answers(llm.generate(PROMPTS, PARAMS, use_tqdm=False)) == expected else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("seed", [None, 0])
def test_forked_children_draw_their_own_seeds(llama, seed):
    def sample(llm, **fields):
        params = SamplingParams(max_tokens=20, ignore_eos=True, **fields)
        return llm.generate("a", params, use_tqdm=False)[0].outputs[0].token_ids

    llm, context = LLM(llama, seed=seed), multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    for _ in range(2):
        child = context.Process(target=lambda: queue.put((sample(llm), sample(llm, seed=1))))
        child.start()
        child.join()
    (first, seeded), (second, seeded_too), own = queue.get(), queue.get(), sample(llm)
    assert first != second != own != first
    assert seeded == seeded_too == sample(llm, seed=1)
    assert seed is None or own == sample(LLM(llama, seed=seed))


def test_an_idle_engine_uses_no_cpu(llama):
    llm = LLM(llama, num_threads=4)
    llm.generate(PROMPTS, PARAMS)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03
