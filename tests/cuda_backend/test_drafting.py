"""Drafters run on the GPU, and make the CPU's drafts with no return to the host between tokens."""

import json

import openai
import pytest
import tiny
from drafters import Pair
from loopback import serving
from random_shapes import MTP, random_deployment
from tiny import ON_GPU, answers, greedy, ids, runner_of

from forerun import LLM, SamplingParams
from forerun.backends.cuda.emulated import EmulatedDevice
from forerun.backends.cuda.memory import Budget
from forerun.engine.loading import place
from forerun.llm import engine_of
from forerun.speculation.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPTS = [ids(tiny.random_tokens(length)) for length in (13, 19, 4)]
KINDS = ["mtp", "mtp experts", "eagle3", "eagle3 deep", "dflash", "dflash sliding", "dspark"]


@pytest.fixture
def drafts(monkeypatch, traffic):
    """Each round's drafts, and how often it waited for the device."""
    rounds, propose = [], Source.propose

    def noting(self, contexts, limits):
        before = traffic["downloads"]
        found = propose(self, contexts, limits)
        rounds.append((found, traffic["downloads"] - before))
        return found

    monkeypatch.setattr(Source, "propose", noting)
    monkeypatch.setattr("forerun.speculation.drafters.model.SHORTEST", 96)
    return rounds


def assert_drafts_alike(load, drafts, few, most_waits=1, has_own_confidence=False):
    """Among `few` tokens some drafts are accepted. The drafts' lengths differ near the ends."""
    params = [greedy(6), SamplingParams(seed=1, max_tokens=9, allowed_token_ids=few, top_k=3)]
    params.append(SamplingParams(seed=2, max_tokens=4, top_p=0.8, logit_bias={few[0]: 2}))
    ours = load(**ON_GPU)
    assert answers(ours.generate(PROMPTS, params)) == answers(load().generate(PROMPTS, params))
    assert {type(each).__name__ for each in engine_of(ours).backends} == {"CudaBackend"}
    found, expected = drafts[: len(drafts) // 2], drafts[len(drafts) // 2 :]
    assert [[d.tokens for d in r] for r, _ in found] == [[d.tokens for d in r] for r, _ in expected]
    assert max(len(draft.tokens) for draft in found[0][0]) > 1
    assert 0 < max(waits for _, waits in found) <= most_waits
    if not has_own_confidence:
        assert found[0][0][0].confidences == pytest.approx(expected[0][0][0].confidences, rel=1e-4)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.sweep(r"mtp\]", r"eagle3\]", r"dflash\]", "dspark")
def test_a_drafter_that_reads_states(name, drafts, tmp_path, caplog):
    pair = Pair(name, tmp_path)
    few = [*pair.reference.ids[5:7].tolist(), 300, 301]
    is_block = name.startswith("d")  # Its cache is filled first.
    assert_drafts_alike(pair.load, drafts, few, 1 + is_block, name == "dspark")
    assert "ERROR" not in caplog.text


@pytest.mark.parametrize("name", ["llama3", "qwen3_5"])
@pytest.mark.sweep("qwen3_5")
def test_a_draft_model(name, llama, drafts, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[name])
    config = {"model": folder, "num_speculative_tokens": 3, "adaptive": False}
    assert_drafts_alike(lambda **on: LLM(llama, speculative_config=config, **on), drafts, [5, 6])


def test_a_speculator(llama, drafts, tmp_path):
    config = {"model": tiny.make_speculator(tmp_path), "adaptive": False, "skip_model_check": True}
    assert_drafts_alike(lambda **on: LLM(llama, speculative_config=config, **on), drafts, [5, 6])


@pytest.mark.sweep("none")
def test_more_drafts_than_one_launch_takes(drafts, tmp_path):
    pair, params = Pair("eagle3", tmp_path), SamplingParams(n=18, seed=1, max_tokens=5)
    for options in (ON_GPU, {}):
        pair.load(**options).generate(PROMPTS[2], params)
    found, expected = ([d.tokens for d in drafts[i][0]] for i in (0, len(drafts) // 2))
    assert found == expected and len(found) == 18


def test_the_drafter_shares_its_targets_head_and_makes_way_for_the_context(tmp_path, monkeypatch):
    pair = Pair("mtp", tmp_path)

    def loaded(free):
        monkeypatch.setattr(EmulatedDevice, "memory", lambda _: (free, 2 * free))
        return LLM(pair.target, speculative_config={"method": "auto"}, device="emulated")

    target, *drafting = engine_of(loaded(1 << 30)).backends
    for each in drafting:
        own, whole = (b.memory.address_of(b.config.graph.head) for b in (each, target))
        assert own == whole and each.memory.cache == drafting[0].memory.cache
    tight = loaded(2 * Budget().partial_bytes)
    assert len(drafting) == 2 and len(engine_of(tight).backends) == 1
    assert runner_of(tight).max_model_len == tiny.SIZES["max_position_embeddings"]


def test_the_server_answers_a_chat_with_tools_and_drafts(tmp_path):
    pair, found = Pair("mtp", tmp_path), []
    kind = {"type": "object", "properties": {"port": {"enum": ["Oban", "Wick"]}}}
    function = {
        "name": "tide",
        "parameters": kind | {"required": ["port"], "additionalProperties": False},
        "strict": True,
    }
    tool = {"type": "function", "function": function}
    for flags in (["--device", ON_GPU["device"]], []):
        config = '--speculative-config={"method": "mtp", "adaptive": false}'
        with serving(pair.target, config, "--served-model-name", "tiny", *flags) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            messages = [{"role": "user", "content": "Tide?"}]
            answer = client.chat.completions.create(
                model="tiny", messages=messages, tools=[tool], tool_choice=tool, seed=1
            )
            assert server.metrics()["spec_decode_num_accepted_tokens_total"]
        (call,) = answer.choices[0].message.tool_calls
        found.append(call.function.arguments)
    assert found[0] == found[1] and json.loads(found[0])["port"] in ("Oban", "Wick")


def test_a_27b_with_mtp_and_64000_tokens_fits_24_gb():
    settings = {"max_model_len": 64000, "kv_cache_dtype": "int8", "device": "emulated"}
    deployment = random_deployment("qwen3.5-27b", "q4_k_m", speculative_config=MTP, **settings)
    placement = place(deployment, int(0.9 * (24 << 30)))
    assert placement.size.max_model_len == 64000 and placement.drafter_platform.name == "cuda"
