"""Prefixes that outlive the process give the same bits, and a bad folder costs only time."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import threading
import urllib.request

import pytest
import tiny
from loopback import serving
from tiny import answers, greedy, ids, is_idle, random_tokens

from forerun import LLM
from forerun.cache import entry_folder, prefix_store
from forerun.cache.entry_folder import EntryFolder

PROMPT, PARAMS = random_tokens(300), greedy(40, logprobs=1)


def run(model, folder, prompt=PROMPT, salt=None, **options):
    with LLM(model, prefix_cache_dir=folder, **options) as llm:
        results = llm.generate(ids(prompt) | {"cache_salt": salt}, PARAMS)
        assert is_idle(llm)
    return answers(results), results[0].num_cached_tokens, results[0].outputs[0].token_ids


def entries(folder):
    return sorted(folder.glob(f"{'?' * 32}.prefix"))


def size_of(folder):
    return sum(file.stat().st_size for file in entries(folder))


@pytest.mark.parametrize("dtype", ["auto", "int8"])
@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3_5", "nemotron_h"])
def test_a_restart_reads_only_what_is_new(tmp_path, name, dtype):
    model, folder = tiny.make_checkpoint(tmp_path / "m", **tiny.ALL_FAMILIES[name]), tmp_path / "p"
    *_, answer = run(model, folder, kv_cache_dtype=dtype)
    for prompt, least in (PROMPT, 288), ([*PROMPT, *answer, 5], 336), ([*PROMPT[:270], 5, 6], 256):
        found, cached, _ = run(model, folder, prompt, kv_cache_dtype=dtype, num_threads=1)
        assert found == run(model, None, prompt, kv_cache_dtype=dtype)[0] and cached >= least
    assert not any(each.stat().st_mode & 0o077 for each in [folder, *folder.iterdir()])


def test_all_that_changes_bits_is_in_the_key(llama, tmp_path):
    run(llama, folder := tmp_path / "p")
    twin = tiny.copy_checkpoint(llama, tmp_path / "twin")
    assert run(twin, folder)[1] == 288
    data = bytearray((twin / "model.safetensors").read_bytes())
    data[-4] ^= 1
    (twin / "model.safetensors").unlink()
    (twin / "model.safetensors").write_bytes(data)
    for model in twin, tiny.copy_checkpoint(llama, tmp_path / "other", rms_norm_eps=1e-3):
        assert run(model, folder)[1] == 0
    changes = {"quantization": "q8_0", "kv_cache_dtype": "int8", "block_size": 32, "salt": "a"}
    changes["hf_overrides"] = {"rms_norm_eps": 1e-2}
    for name, value in (changes | {"load_format": "dummy"}).items():
        assert run(llama, folder, **{name: value})[1] == 0


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_damage_costs_only_time_and_is_mended(tmp_path, name):
    model, folder = tiny.make_checkpoint(tmp_path / "m", **tiny.ALL_FAMILIES[name]), tmp_path / "p"
    expected, rng = run(model, folder)[0], random.Random(0)
    damages = [
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"",
        lambda data: bytes(byte ^ 1 for byte in data[:1]) + data[1:],
        lambda data: entries(folder)[0].read_bytes(),
    ]
    for damage in damages:
        for file in rng.sample(entries(folder), len(entries(folder)) // 3):
            file.write_bytes(damage(file.read_bytes()))
        assert run(model, folder)[0] == expected
        assert run(model, folder)[1] == 288


def test_the_limit_keeps_the_beginnings_of_the_latest_prompts(llama, tmp_path):
    run(llama, folder := tmp_path / "p")
    (folder / "notes.prefix").write_text("mine")
    os.utime(folder / "notes.prefix", (0, 0))
    limit, other = {"prefix_cache_dir_bytes": size_of(folder) // 2}, random_tokens(100, 1)
    assert 100 < run(llama, folder, **limit)[1] <= 176
    run(llama, folder, other, **limit)
    assert size_of(folder) <= limit["prefix_cache_dir_bytes"] and (folder / "notes.prefix").exists()
    assert run(llama, folder, other, **limit)[1] == 96 and 0 < run(llama, folder, **limit)[1] < 96


@pytest.mark.parametrize("spare_lines", [0, 4096])
def test_writers_that_share_a_folder_keep_its_limit(tmp_path, monkeypatch, spare_lines):
    monkeypatch.setattr(entry_folder, "SPARE_LINES", spare_lines)
    writers, rng = [EntryFolder(tmp_path, 1000) for _ in range(3)], random.Random(0)
    for stamp in range(1, 200):
        name, data = f"{rng.randrange(40):032}", rng.randbytes(rng.randrange(200))
        rng.choice(writers).write(name, memoryview(data), stamp * 10**9)
        assert rng.choice(writers).read(name, len(data)) == data and size_of(tmp_path) <= 1000
    assert (tmp_path / entry_folder.JOURNAL).stat().st_size < 50 * (spare_lines + 90)


def test_writers_that_take_turns_do_not_list_the_folder(tmp_path, monkeypatch):
    writers, listed, listdir = [EntryFolder(tmp_path, 1000) for _ in range(2)], [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    for stamp in range(1, 100):
        writers[stamp % 2].write(f"{stamp:032}", memoryview(bytes(84)), stamp * 10**9)
    assert not listed
    assert [int(each.stem) for each in entries(tmp_path)] == list(range(90, 100))


@pytest.mark.parametrize("text", [None, b"", b"\xff" * 999, b"../notes 1\n" * 99])
def test_a_damaged_journal_does_not_lift_the_limit(tmp_path, text):
    writers, journal = [EntryFolder(tmp_path, 1000) for _ in range(2)], entry_folder.JOURNAL
    for stamp in range(1, 40):
        writers[stamp % 2].write(f"{stamp:032}", memoryview(bytes(84)), stamp * 10**9)
        if stamp % 7 == 0:
            (tmp_path / journal).unlink() if text is None else (tmp_path / journal).write_bytes(
                text
            )
    assert [int(each.stem) for each in entries(tmp_path)] == list(range(30, 40))


def test_a_writer_that_hangs_holds_up_no_step_and_no_other(llama, tmp_path, monkeypatch):
    expected, check = run(llama, None)[0], entry_folder._check
    has_begun, may_go_on = threading.Event(), threading.Event()

    def hanging(*values):  # The first entry stays half written.
        if not has_begun.is_set():
            has_begun.set()
            may_go_on.wait()
        return check(*values)

    monkeypatch.setattr(entry_folder, "_check", hanging)
    with LLM(llama, prefix_cache_dir=tmp_path) as stuck:
        try:
            with monkeypatch.context() as patch:
                patch.setattr(prefix_store, "MOST_PENDING_BYTES", 1)
                assert answers(stuck.generate(ids(PROMPT), PARAMS)) == expected
            assert has_begun.wait(60) and len(entries(tmp_path)) == 1
            assert run(llama, tmp_path)[0] == expected
        finally:
            may_go_on.set()
    assert run(llama, tmp_path)[:2] == (expected, 288)


def test_a_thread_that_outlives_the_main_one_saves_its_prefixes(llama, tmp_path):
    script = f"""if True:
        import threading
        from forerun import LLM, SamplingParams
        llm = LLM({str(llama)!r}, prefix_cache_dir={str(tmp_path)!r})
        def work():
            threading.main_thread().join()
            llm.generate({ids(PROMPT)}, SamplingParams(max_tokens=1))
        threading.Thread(target=work).start()"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert run(llama, tmp_path)[1] == 288


def test_a_full_disk_gets_one_warning(llama, tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(entry_folder, "_check", full)
    assert run(llama, tmp_path) == run(llama, None)
    assert caplog.text.count("No space left") == 1 and len(list(tmp_path.iterdir())) == 1


def test_a_small_cache_restores_under_preemption(llama, tmp_path):
    prompts = [ids(random_tokens(100, seed)) for seed in range(5)]
    expected = answers(LLM(llama).generate(prompts, PARAMS))
    for _ in range(2):
        with LLM(llama, prefix_cache_dir=tmp_path, num_gpu_blocks_override=16) as llm:
            results = llm.generate(prompts, PARAMS)
            assert answers(results) == expected and is_idle(llm)
    assert {each.num_cached_tokens for each in results} == {96}


def test_sigterm_writes_what_is_pending(llama, tmp_path):
    with serving(llama, "--prefix-cache-dir", tmp_path) as server:
        body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode()
        headers = {"Content-Type": "application/json"}
        urllib.request.urlopen(
            urllib.request.Request(f"{server.url}/v1/completions", body, headers)
        ).close()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
    assert run(llama, tmp_path)[1] == 288


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size of 1"),
        ({"prefix_cache_dir": __file__}, "is no folder"),
        ({"prefix_cache_dir_bytes": 0}, "prefix_cache_dir_bytes"),
    ],
)
def test_refusals(llama, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(llama, **{"prefix_cache_dir": tmp_path} | options)
