import dataclasses
import inspect
import itertools
import json
import re
import signal

import pytest
import tiny

from forerun import LLM, BeamSearchParams, SamplingParams
from forerun.backends.cpu import CpuBackend
from forerun.cli import flags
from forerun.models import llama as llama_family
from forerun.models.rope import rotary_angles


def test_every_argument_and_field_is_a_flag():
    fields = {field.name for field in dataclasses.fields(SamplingParams)}
    assert fields - flags.SAMPLING_FLAGS.keys() == {"spaces_between_special_tokens", "output_kind"}
    arguments = set(inspect.signature(LLM).parameters)
    assert arguments - {*flags.MODEL_FLAGS, *flags.SPECULATION_FLAGS} == {
        "model",
        "seed",
        "vllm_arguments",
    }


def test_generate(forerun, llama, llm):
    params = SamplingParams(seed=3, top_k=9, max_tokens=12, ignore_eos=True)
    expected = llm.generate("the otter", params)[0].outputs[0].text + "\n"
    options = ["--seed=3", "--top_k", 9, "--max-tokens", 12, "--ignore-eos"]
    run = forerun("generate", llama, *options, "the otter")
    assert (run.status, run.out) == (0, expected)
    figures = r"prompt \d+ tokens \| output 12 tokens \| first token .* ms/token .* tokens/s"
    assert re.search(figures, run.err)
    assert forerun("generate", llama, *options, stdin="\ufeffthe otter\r\n").out == expected


def test_generate_as_chat(forerun, llama, llm):
    messages = [{"role": "system", "content": "calm"}, {"role": "user", "content": "otter"}]
    template = "{{ mood }}" + tiny.TEMPLATE
    result = llm.chat(
        messages, tiny.greedy(9), chat_template=template, chat_template_kwargs={"mood": "wet"}
    )
    run = forerun(
        *("generate", llama, "otter", "--system", "calm", "--chat-template", template),
        *("--chat-template-kwargs", '{"mood": "wet"}', "--temperature", 0, "--max-tokens", 9),
    )
    assert run.out == result[0].outputs[0].text + "\n"


def test_generate_with_beams(forerun, llama, llm):
    best = llm.beam_search("a", BeamSearchParams(3, 7))[0].sequences[0]
    run = forerun("generate", llama, "a", "--num-beams", 3, "--max-tokens", 7)
    assert "<s>a" + run.out == best.text + "\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "--top-p", 2], "top_p must be a number in (0, 1]"),
        (["a", "--top-k", "many"], "--top-k"),
        (["a", "--tempreature", 1], "--tempreature"),
        (["a", "-q", "q3"], "quantization must be one of"),
        (["a", "--logit-bias", "{"], "not valid JSON"),
        (["a", "--num-beams", 2, "--top-k", 3], "does not apply to beam search"),
        ([""], "the prompt is empty"),
        (["a " * 2000], "no room for output"),
    ],
)
def test_one_line_and_a_failing_status(forerun, llama, words, message):
    run = forerun("generate", llama, *words)
    assert run.status and not run.out
    assert run.err.startswith("forerun: error: ") and run.err.count("\n") == 1
    assert message in run.err


# These ids are single ASCII characters, so that a reply is tokenized back to the same ids.
PLAIN_REPLIES = ("--allowed-token-ids", "17,18,19,20", "--max-tokens", 20)


def test_chat_reuses_the_cache_and_drops_old_turns(forerun, llama):
    run = forerun("chat", llama, *PLAIN_REPLIES, "--max-model-len", 160, stdin="otter\n" * 6)
    assert run.status == 0 and len(run.out.splitlines()) == 6
    prompts = [int(count) for count in re.findall(r"prompt (\d+)", run.err)]
    cached = int(re.search(r"\((\d+) cached", run.err)[1])
    assert prompts[0] < cached < prompts[1] <= max(prompts) <= 140
    assert "dropped the oldest" in run.err


def test_ctrl_c_stops_only_the_reply(forerun, llama, monkeypatch):
    run_step, steps = CpuBackend.run, []

    def spy(backend, step):
        steps.append(step)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        return run_step(backend, step)

    monkeypatch.setattr(CpuBackend, "run", spy)
    run = forerun("chat", llama, *PLAIN_REPLIES, stdin="one\ntwo\n/exit\nthree\n")
    assert run.status == 0 and "[stopped]" in run.err
    assert run.err.count("output 20 tokens") == 1


def test_info(forerun, llama):
    run = forerun("info", llama, "--num-threads", 3)
    size = tiny.runner_of(LLM(llama, quantization="q4_0")).packed.size
    assert re.search(r"threads +3\n", run.out) and "scalar" in run.out
    assert f"{size / 1e3:.1f} kB as q4_0" in run.out


def test_bench(forerun, llama, tmp_path):
    run = forerun("bench", llama, "--rounds", 2, "--max-tokens", 8, "--json", tmp_path / "out.json")
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert list(figures) == ["hardware", "decode", "prefill"]
    speed = figures["decode"]["forerun"]["tokens_per_second"]
    assert speed["least"] <= speed["median"] <= speed["most"]
    assert f"{speed['median']:.1f}" in run.out and "read bandwidth" in run.out


@pytest.mark.parametrize("peer", ["transformers", "llama.cpp"])
def test_bench_beside_a_peer(forerun, tmp_path, peer):
    pytest.importorskip(peer.replace(".", "_"))
    model = tiny.make_checkpoint(tmp_path / "model", **tiny.ROUND_SIZES)
    run = forerun(
        *("bench", model, "-q", "q4_0", "--peer", peer, "--thread-sweep", "1,3", "--rounds", 1),
        *("--max-tokens", 4, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"),
    )
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert list(figures) == ["hardware", "decode", "prefill", "batch4", "batch16", "long", "start"]
    for work in list(figures)[1:-1]:
        assert list(figures[work]) == ["forerun", "1 threads", "3 threads", peer]
        ours, theirs = (figures[work][n]["tokens_per_second"]["median"] for n in ("forerun", peer))
        assert figures[work][peer]["ratio"]["median"] == pytest.approx(ours / theirs)
    assert figures["start"][peer]["peak_bytes"]["median"] > 1e7
    assert "16 sequences at once" in run.out and "<svg" in (tmp_path / "out.svg").read_text()


def test_profile(forerun, llama, tmp_path):
    words = ["generate", llama, "otter", "--seed", 1, "--max-tokens", 5, "--spec-decode", "none"]
    run = forerun(*words, "--profile", tmp_path / "trace.json", "--dump-plan", tmp_path)
    assert run.out == forerun(*words).out
    assert "4 steps of up to 1 rows" in run.err and "LINEAR up_proj, gated" in run.err
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if "thread" in event["name"]}
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    assert {tracks[each["tid"]][:6] for each in slices} == {"steps", "worker"}
    for first, second in itertools.pairwise(slices):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 1e-6
    last_step = [each for each in slices if each["name"] == "step"][-1]
    ran = [each for each in slices if each["ts"] >= last_step["ts"] and "signal" in each["args"]]
    assert len(ran) == len(json.loads((tmp_path / "plan-1-rows.json").read_text())["tasks"])


def test_compare(forerun, llama, tmp_path):
    rows = ["otter", {"messages": [{"role": "user", "content": "heron"}]}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ["--prompts", tmp_path / "own.jsonl", "--num-prompts", 3, "--max-tokens", "4,7"]
    run = forerun("compare", llama, *options)
    assert (run.status, re.findall(r"(\d+) tokens", run.out)) == (0, ["4", "7", "4"])
    assert "All 3 prompts match" in run.out


def test_compare_fails_on_a_real_fault(forerun, llama, monkeypatch):
    def backwards(config, head_dim):
        angles = rotary_angles(config, head_dim)
        return dataclasses.replace(angles, frequencies=angles.frequencies[::-1])

    monkeypatch.setattr(llama_family, "rotary_angles", backwards)
    run = forerun("compare", llama)
    assert run.status == 1
    assert re.search(r"MISMATCH .* token \d+ is .* logit margin \d", run.out)


LOOP = ("--temperature", 0, "--max-tokens", 40, "--allowed-token-ids", "17,18")


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--spec-decode", "PromptLookup", "--ngram-size", 2, "--spec-length", 3],
        ["--spec-decode", "lookahead", "--ngram-size", 4],
        ["--speculative-config", '{"method": "suffix", "adaptive": false}'],
        ["--draft-model", "MODEL"],
    ],
)
def test_generate_with_speculation(forerun, llama, words):
    plain = forerun("generate", llama, "a", *LOOP, "--spec-decode", "none")
    run = forerun("generate", llama, "a", *LOOP, *(llama if w == "MODEL" else w for w in words))
    assert run.out == plain.out and "drafted" not in plain.err
    assert re.search(r"drafted \d+, accepted \d+", run.err)


@pytest.mark.parametrize("stop", [[], ["--stop", "01010101x", "--stop", "1111x", "--stop", "000x"]])
def test_show_drafts(forerun, llama, stop):
    words = ["generate", llama, "a", *LOOP, *stop, "--speculative-config", '{"adaptive": false}']
    run = forerun(*words, "--show-drafts")
    coloured = "".join(re.findall("\x1b\\[32m(.*?)\x1b\\[0m", run.out))
    assert 0 < len(coloured) == int(re.search(r"accepted (\d+)", run.err)[1])
    assert re.sub("\x1b\\[\\d+m", "", run.out) == forerun(*words).out


def test_bench_of_speculation(forerun, llama, tmp_path):
    (tmp_path / "own.txt").write_text("otter\nheron\n")
    config = json.dumps({"model": str(llama), "quantization": "none", "adaptive": False})
    run = forerun(
        *("bench", llama, "--prompts", tmp_path / "own.txt", "--prompts", "built-in"),
        *("--speculative-config", config, "--temperature", 0.5, "--rounds", 2, "--max-tokens", 9),
        *("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"),
    )
    results = json.loads((tmp_path / "out.json").read_text())["categories"]
    counts = {name: result["prompts"] for name, result in results.items()}
    assert counts == {"uncategorized": 2, "code_editing": 4, "multi_turn": 4, "all": 10}
    assert (results["all"]["acceptance"], results["all"]["tokens_per_step"]) == (1, 8)
    assert "code_editing" in run.out and (tmp_path / "out.png").read_bytes()[1:4] == b"PNG"


def test_bench_gives_a_learner_no_second_look(forerun, llama, tmp_path):
    (tmp_path / "own.txt").write_text("otter\notter\n")
    words = ["bench", llama, "--prompts", tmp_path / "own.txt", "--temperature", 9, "--rounds", 2]
    forerun(*words, "--speculative-config", '{"adaptive": false}', "--json", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["categories"]["all"]["acceptance"] < 0.1
