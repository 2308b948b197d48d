import asyncio
import dataclasses
import gc
import inspect
import os
import sys
import threading

import pytest
import tiny
from tiny import answers, greedy, ids

from forerun import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineArgs,
    RequestOutputKind,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)

SAMPLES = SamplingParams(n=3, seed=1, max_tokens=30, logprobs=1, stop="e")


@pytest.fixture(scope="module")
def engine(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("async") / "model"
    roomy = tiny.copy_checkpoint(llama, folder, max_position_embeddings=65536)
    loaded = AsyncLLM.from_engine_args(AsyncEngineArgs(model=roomy, trust_remote_code=True))
    yield loaded
    loaded.shutdown()


async def outputs(engine, prompt, params, name="a"):
    return [each async for each in engine.generate(prompt, params, request_id=name)]


async def until_idle(engine):
    async with asyncio.timeout(30):
        while engine._client.engine.has_work:
            await asyncio.sleep(0.001)
    assert engine._client.engine.metrics()["kv_cache_usage_perc"] == 0


def test_the_arguments_are_llms():
    parameters = dict(inspect.signature(LLM).parameters)
    del parameters["vllm_arguments"]
    own = inspect.signature(EngineArgs).parameters
    assert {n: p.default for n, p in own.items()} == {n: p.default for n, p in parameters.items()}
    assert AsyncLLMEngine is AsyncLLM and "secret" not in repr(EngineArgs("m", hf_token="secret"))
    with pytest.raises(TypeError, match="max_model_length"):
        AsyncEngineArgs("m", max_model_length=5)


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_every_kind_of_output_gives_the_offline_answer(engine, llm, kind):
    params = dataclasses.replace(SAMPLES, output_kind=kind)
    found = asyncio.run(outputs(engine, TextPrompt(prompt="the heron"), params))
    expected = llm.generate("the heron", params)
    assert [each.finished for each in found] == [False] * (len(found) - 1) + [True]
    assert {each.request_id for each in found} == {"a"}
    if kind is RequestOutputKind.DELTA:
        for whole in expected[0].outputs:
            pieces = [o for each in found for o in each.outputs if o.index == whole.index]
            assert "".join(piece.text for piece in pieces) == whole.text
            assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    else:
        assert answers(found[-1:]) == answers(expected)
        assert len(found) == 1 or kind is RequestOutputKind.CUMULATIVE
        for each in found:
            for part, whole in zip(each.outputs, expected[0].outputs, strict=True):
                assert whole.text.startswith(part.text)


def test_concurrent_calls_get_their_own_answers(engine, llm):
    prompts = [TokensPrompt(prompt_token_ids=tiny.random_tokens(n, n)) for n in range(1, 80)]

    async def main():
        calls = (outputs(engine, each, SAMPLES, str(i)) for i, each in enumerate(prompts))
        return [found[-1] for found in await asyncio.gather(*calls)]

    assert answers(asyncio.run(main())) == answers(llm.generate(prompts, SAMPLES))


def test_a_slow_reader_gets_one_joined_output(engine, llm):
    async def main():
        stream = engine.generate("a", greedy(900, output_kind=RequestOutputKind.DELTA), "a")
        first = await anext(stream)
        await until_idle(engine)
        return [first, *[each async for each in stream]]

    found = asyncio.run(main())
    tokens = [token for each in found for token in each.outputs[0].token_ids]
    assert len(found) <= 2 and tokens == llm.generate("a", greedy(900))[0].outputs[0].token_ids


@pytest.mark.parametrize("way", ["abort", "abort early", "close", "cancel"])
def test_every_way_to_leave_ends_the_request(engine, way):
    async def main():
        stream = engine.generate("a", greedy(60_000), "a")
        waiting = asyncio.create_task(anext(stream))
        await (asyncio.sleep(0) if way == "abort early" else waiting)
        if way == "close":
            await stream.aclose()
        elif way == "cancel":
            task = asyncio.create_task(outputs(engine, "b", greedy(60_000), "b"))
            await anext(stream), await stream.aclose()
            task.cancel()
            await asyncio.wait([task])
        else:
            await engine.abort(["a", "unknown"])
            last = [await waiting, *[each async for each in stream]][-1]
            assert last.finished and last.outputs[0].finish_reason == "abort"
        await until_idle(engine)
        assert (await outputs(engine, "a", greedy(1)))[-1].finished  # The id is free again.

    before = engine._client.engine.metrics()["generation_tokens"]
    asyncio.run(main())
    assert engine._client.engine.metrics()["generation_tokens"] - before < 60_000


def test_bad_requests_name_their_parameter(engine):
    async def main():
        stream = engine.generate("a", greedy(60_000), "taken")
        await anext(stream)
        for prompt, params, name, param in (
            ("a", greedy(1), "taken", "request_id"),
            ("", greedy(1), "b", "prompt"),
            (ids([5]), greedy(1, logit_bias={333: 1}), "b", "logit_bias"),
            (ids([5]), greedy(1, allowed_token_ids=[5] * 334), "b", "allowed_token_ids"),
        ):
            with pytest.raises(ValueError, match=param) as raised:
                await outputs(engine, prompt, params, name)
            assert raised.value.param == param
        await stream.aclose()

    asyncio.run(main())


def test_a_failed_step_raises_and_the_engine_goes_on(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine._client.engine.runner.backend, "run", lambda step: 1 / 0)
        with pytest.raises(RuntimeError, match="division by zero"):
            asyncio.run(outputs(engine, "a", greedy(2)))
    assert asyncio.run(outputs(engine, "a", greedy(2)))[-1].finished


def test_shutting_down_fails_open_requests_and_ends_the_thread(llama, monkeypatch):
    async def main(engine):
        step = engine._client.engine.step
        monkeypatch.setattr(
            engine._client.engine, "step", lambda: step() and []
        )  # It never answers.
        task = asyncio.create_task(outputs(engine, "a", greedy(5)))
        await asyncio.sleep(0.05)
        engine.shutdown()
        for call in (task, outputs(engine, "a", greedy(1), "b")):
            with pytest.raises(RuntimeError, match="shut down"):
                await call

    def count():
        return sum(thread.name == "forerun-engine" for thread in threading.enumerate())

    before = count()
    asyncio.run(main(AsyncLLM(EngineArgs(llama))))
    AsyncLLM(EngineArgs(llama))  # It is forgotten, and never shut down.
    gc.collect()
    assert count() == before


def test_an_aborted_id_is_free_at_once(engine):
    async def regenerate():
        first = engine.generate("otter", greedy(50_000), "a", priority=0, trace_headers=None)
        await anext(first)
        await engine.abort("a")
        again = await outputs(engine, "otter", greedy(3))
        return again[-1], [each async for each in first][-1]

    ends = [each.outputs[0].finish_reason for each in asyncio.run(regenerate())]
    assert ends == ["length", "abort"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_that_it_has_no_engine(engine):
    if not (child := os.fork()):
        try:
            asyncio.run(asyncio.wait_for(outputs(engine, "otter", greedy(1)), 20))
        finally:
            os._exit("fork" not in str(sys.exception()))
    assert os.waitpid(child, 0)[1] == 0
