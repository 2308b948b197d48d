import errno
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import tiny

from forerun import LLM
from forerun.checkpoints import packed

TOKENS = tiny.random_tokens(9)
# Runs ACTION once the third matrix is on its way to the file.
LOAD = """
import os, signal, sys, time
from forerun import LLM, SamplingParams
from forerun.checkpoints import packed
pieces, calls = packed.WeightFile._pieces, []
def spy(*arguments):
    calls.append(0)
    if len(calls) == 3:
        ACTION
    return pieces(*arguments)
packed.WeightFile._pieces = spy
llm = LLM(sys.argv[1])
print(bool(calls), llm.generate("otter", SamplingParams(temperature=0))[0].outputs[0].token_ids)
"""


def start_load(folder, action):
    command = [sys.executable, "-c", LOAD.replace("ACTION", action), str(folder)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def files_of(cache):
    return [path for path in cache.iterdir() if path.stat().st_size]


def test_weights_are_packed_once_and_mapped(llama, empty_cache, monkeypatch):
    expected = tiny.logits_of(LLM(llama), TOKENS)
    monkeypatch.delattr(packed.WeightFile, "_write")
    again = LLM(llama)
    assert tiny.same_bits(tiny.logits_of(again, TOKENS), expected)
    (file,) = files_of(empty_cache)
    assert not tiny.runner_of(again).packed.flags.writeable
    if sys.platform == "linux":
        assert str(file) in [mapping.path for mapping in psutil.Process().memory_maps()]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_an_interrupted_first_load(llama, empty_cache, name):
    with start_load(llama, f"os.kill(os.getpid(), signal.{name})") as child:
        assert child.wait() == -getattr(signal, name)
    assert not list(empty_cache.glob("*.weights"))
    LLM(llama)
    assert [path.suffix for path in files_of(empty_cache)] == [".weights"]


def test_concurrent_first_loads_pack_once(llama, llm, empty_cache):
    children = [start_load(llama, "time.sleep(1)") for _ in range(3)]
    lines = sorted(child.communicate()[0].strip() for child in children)
    tokens = llm.generate("otter", tiny.greedy(16, ignore_eos=False))[0].outputs[0].token_ids
    assert lines == [f"False {tokens}", f"False {tokens}", f"True {tokens}"]
    assert len(files_of(empty_cache)) == 1


def test_a_truncated_cache_file_is_written_again(llama, empty_cache):
    expected = tiny.logits_of(LLM(llama), TOKENS)
    (file,) = files_of(empty_cache)
    os.truncate(file, file.stat().st_size - 100)
    assert tiny.same_bits(tiny.logits_of(LLM(llama), TOKENS), expected)


def test_links_to_one_checkpoint_share_a_file(llama, empty_cache, tmp_path):
    (tmp_path / "links").mkdir()
    for file in llama.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    LLM(llama), LLM(tmp_path / "links")
    assert len(files_of(empty_cache)) == 1


def test_a_changed_checkpoint_replaces_its_file(tmp_path, empty_cache):
    before = tiny.logits_of(LLM(tiny.make_checkpoint(tmp_path, seed=1)), TOKENS)
    after = tiny.logits_of(LLM(tiny.make_checkpoint(tmp_path, seed=2)), TOKENS)
    assert (
        abs(after - tiny.reference_logits(tmp_path, TOKENS)).max()
        < 0.03
        < abs(after - before).max()
    )
    assert len(files_of(empty_cache)) == 1


def test_too_little_disk_space_costs_only_time(llama, llm, empty_cache, monkeypatch, caplog):
    usage = shutil.disk_usage(llama)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert tiny.same_bits(tiny.logits_of(LLM(llama), TOKENS), tiny.logits_of(llm, TOKENS))
    assert re.search(r"disk space .* only 1\.00 kB .* FORERUN_CACHE", caplog.text)


def test_a_disk_that_fills_up(llama, llm, empty_cache, monkeypatch, caplog):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    assert tiny.same_bits(tiny.logits_of(LLM(llama), TOKENS), tiny.logits_of(llm, TOKENS))
    assert re.search(r"cannot write the weight cache .* No space left", caplog.text)
    assert not files_of(empty_cache)


def damage(file):
    with file.open("r+b") as stream:
        stream.seek(-50, os.SEEK_END)
        stream.write(b"\x55" * 4)


def test_a_cache_file_that_was_written_to_is_made_again(llama, empty_cache, caplog):
    expected = tiny.logits_of(LLM(llama), TOKENS)
    (file,) = files_of(empty_cache)
    damage(file)
    assert tiny.same_bits(tiny.logits_of(LLM(llama), TOKENS), expected)
    assert "is damaged, and is made again" in caplog.text


def test_a_read_only_cache_serves_what_it_has(llama, empty_cache, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    LLM(llama)
    files_of(empty_cache)[0].touch()  # as a copy would
    monkeypatch.setattr(packed, "lock_for", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert LLM(llama).generate("otter")[0].finished and not caplog.text
    assert LLM(llama, quantization="q4_0").generate("otter")[0].finished
    assert re.search(r"Read-only file system.*FORERUN_CACHE", caplog.text)


def test_pruning(llama, empty_cache, tmp_path, capsys):
    from forerun.cli.main import main

    def cache(*flags):
        assert main(["cache", *flags]) == 0
        return capsys.readouterr().out

    LLM(llama, dtype="half")
    (rotten,) = files_of(empty_cache)
    before = rotten.stat()
    damage(rotten)
    os.utime(rotten, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a disk's fault would
    LLM(llama), LLM(shutil.copytree(llama, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    (empty_cache / f"killed-{16 * 'a'}.weights.1.forerun.partial").write_bytes(bytes(99))
    (empty_cache / "notes.txt").write_text("x")
    assert "gone or changed" in cache() and len(files_of(empty_cache)) == 5
    assert cache("--prune").count("removed") == 2
    assert "removed: damaged" in cache("--prune", "--verify") and not rotten.exists()
    assert cache("--clear").count("removed") == 1
    assert [path.name for path in files_of(empty_cache)] == ["notes.txt"]
