"""Command lines that were written for vLLM, transformers or llama.cpp."""

import pytest
import tiny

from forerun.cli import flags, serve
from forerun.config.vllm_arguments import ENGINE_ARGUMENTS, SERVER_ARGUMENTS

GREEDY = ("--temperature", 0, "--max-tokens", 6)


@pytest.fixture
def served(forerun, monkeypatch):
    """Runs `serve` up to the point where it would load, and returns the parsed flags."""

    def run(*words):
        parsed = []
        monkeypatch.setattr(serve, "run", lambda args: parsed.append(args) or 0)
        result = forerun("serve", *words)
        assert result.status == 0, result.err
        return parsed[0]

    return run


def test_harmless_flags_ask_for_nothing(served, caplog):
    line = """M --trust-remote-code --disable-log-stats --enable-chunked-prefill --async-scheduling
        --swap-space 4 --max-logprobs 20 --distributed-executor-backend mp --kv-cache-dtype auto
        --tokenizer-mode auto --pipeline-parallel-size 1 --no-enable-log-requests -dp 1 -O3
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
        --limit-mm-per-prompt {"image":0} --limit_mm_per_prompt={}"""
    args = served(*line.split())
    expected = {"model": "M", "kv_cache_dtype": "auto", "limit_mm_per_prompt": {}}
    assert flags.model_arguments(args) == expected and not caplog.text
    assert served("M", "--uvicorn-log-level", "info").uvicorn_log_level == "info"
    served("M", "--enable-log-outputs")
    assert "enable_log_outputs=True has no effect" in caplog.text


def test_each_harmless_value_of_the_tables_passes_as_a_flag(served, caplog):
    words = []
    for name, argument in {**ENGINE_ARGUMENTS, **SERVER_ARGUMENTS}.items():
        for value in argument.neutral or ():
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no-{name}")
            elif value != []:
                words.append(f"--{name}={value}")
    assert len(words) > 40 and served("M", *words).model == "M" and not caplog.text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model M", {}),
        ("--port 1 --model=M", {}),
        ("M -t 2", {"num_threads": 2}),
        ("M -tp 2", {"tensor_parallel_size": 2}),
        ("M --max-model-len 8k", {"max_model_len": 8000}),
        ("M --max-model-len 8K", {"max_model_len": 8192}),
        ("M --max-model-len 25.6k", {"max_model_len": 25600}),
        ("M --max-model-len auto", {"max_model_len": -1}),
        ("M --max-model-len -1", {"max_model_len": -1}),
        ("M --kv-cache-memory 2G", {"kv_cache_memory_bytes": 2 << 30}),
        ("M --hf-token", {"hf_token": True}),
        ("M --compilation-config 3", {"compilation_config": {"level": 3}}),
        ('M --attention-config {"backend":"CPU"}', {"attention_config": {"backend": "CPU"}}),
        ("--attention_config.backend CPU M", {"attention_config": {"backend": "CPU"}}),
        (
            "M -cc.mode=0 -cc.cudagraph-mode NONE --custom-ops none",
            {"compilation_config": {"mode": 0, "cudagraph_mode": "NONE", "custom_ops": "none"}},
        ),
    ],
)
def test_other_spellings(served, line, expected):
    assert flags.model_arguments(served(*line.split())) == {"model": "M", **expected}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--logprobs-mode raw_logits", "logprobs_mode='raw_logits' is not supported"),
        ("--enable-sleep-mode", "enable_sleep_mode=True is not supported"),
        ("-pp 2", "pipeline_parallel_size=2 is not supported"),
        ("--max-model-len 8x", "not a number such as"),
        ("-t 0.7", "--num-threads"),
        ("-np 2", "the nearest here is --max-num-seqs"),
        ("-c 512", "the nearest here is --max-model-len"),
        ("-cc.mode", "needs a value"),
        ("-cc {} -cc.mode 0", "not both"),
        ("--stdin --input rows.txt --output out.jsonl", "does not take --stdin"),
    ],
)
def test_a_refusal_names_the_flag(forerun, llama, line, message):
    run = forerun("generate", llama, "a", *line.split())
    assert run.status and message in run.err and run.err.count("\n") == 1


@pytest.mark.parametrize("prompt", ["-t is a flag", "-cc.mode is a key"])
def test_a_prompt_that_begins_like_a_flag(forerun, llama, prompt):
    run = forerun("generate", llama, prompt, *GREEDY)
    assert run.status == 0 and run.out == forerun("generate", llama, *GREEDY, stdin=prompt).out


def test_a_ported_line_gives_the_same_text(forerun, llama):
    run = forerun(
        *("generate", "a", "--model", llama, "--trust-remote-code", "--max-model-len", "auto"),
        *("--attention-backend", "FLASH_ATTN", "--temperature", 0, "-t", 1),
        *("--max-new-tokens", 6, "--min-new-tokens", 6),
    )
    assert run.out == forerun("generate", llama, "a", *GREEDY, "--min-tokens", 6).out
    assert "output 6 tokens" in run.err


def test_one_beam_is_ordinary_decoding(forerun, llama):
    words = ["generate", llama, "a", "--max-tokens", 6]
    sampled = [*words, "--temperature", 0.5, "--seed", 1]
    run = forerun(*sampled, "--num-beams", 1, "--draft-model", llama)
    assert run.status == 0 and run.out == forerun(*sampled).out
    assert forerun(*words, "--num-beams", 1).out == forerun(*words, "--temperature", 0).out


def test_beams_with_a_minimum_and_a_draft_model(forerun, llama, llm, tmp_path, caplog):
    first = llm.generate("a", tiny.greedy(1))[0].outputs[0].token_ids[0]
    folder = tiny.copy_checkpoint(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {first}}}')
    words = ["generate", folder, "a", "--num-beams", 2, "--length-penalty", 0, "--max-tokens", 3]
    assert "output 1 tokens" in forerun(*words).err
    run = forerun(*words, "--min-tokens", 3)
    assert "output 3 tokens" in run.err
    assert forerun(*words, "--min-tokens", 3, "--draft-model", llama).out == run.out
    assert "--draft-model goes unused" in caplog.text
