"""Files and memory behave alike on every system."""

import mmap
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from forerun import LLM, machine
from forerun.cache.entry_folder import EntryFolder
from forerun.files import claim, open_to_read, replacing
from forerun.system import system

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it is Windows's own")
HOLD = """
import mmap, sys
from forerun.files import claim, open_to_read
from pathlib import Path
with open_to_read(sys.argv[1]) as file:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    print(claim(file, Path(sys.argv[1])), flush=True)
    sys.stdin.readline()
    print(mapping[:].decode())
"""


def holder_of(path):
    """Starts a process that maps and locks the file."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", HOLD, path], text=True, **pipes)
    assert process.stdout.readline() == "True\n"
    return process


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_file_that_another_process_has_mapped_can_go(folder, is_removed):
    (path := folder / "file").write_bytes(b"old")
    with holder_of(path) as holder:
        if is_removed:
            system.remove(path)
            assert not path.exists()
        with replacing(path) as file:
            file.write(b"new\n")
        assert path.read_bytes() == b"new\n"
        assert holder.communicate("\n")[0] == "old\n"


def test_a_lock_lets_others_read_and_dies_with_its_holder(folder):
    (path := folder / "file").write_bytes(b"old")
    with holder_of(path) as holder, open_to_read(path) as file:
        assert not claim(file, path) and file.read() == b"old"
        holder.kill()
        holder.wait()
        deadline = time.monotonic() + 10  # Windows frees a dead process's locks a little later.
        while not claim(file, path):
            assert time.monotonic() < deadline


def test_a_failed_writer_leaves_the_old_file_and_a_second_is_refused(folder):
    (path := folder / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        with pytest.raises(OSError, match="another process is writing"), replacing(path):
            pass
        raise KeyboardInterrupt
    assert os.listdir(folder) == ["file"] and path.read_bytes() == b"old"


def test_a_missing_file_is_named(folder):
    with pytest.raises(FileNotFoundError) as caught:
        open_to_read(folder / "none")
    assert caught.value.filename == str(folder / "none")


def test_a_status_is_the_same_by_path_and_by_descriptor(folder):
    (path := folder / "file").write_bytes(b"old")
    with open_to_read(path) as file:
        system.set_modified(file.fileno(), 1_000_000_000)
        size, modified, changed = system.status(path)
        assert system.status(file.fileno()) == (size, modified, changed)
        assert (size, modified) == (3, 10**18) and abs(changed / 1e9 - time.time()) < 60
        assert system.is_own(file.fileno())


def test_writers_share_a_folder_of_entries(folder):
    first, second = (EntryFolder(folder / "entries", 250) for _ in range(2))
    for number, writer in enumerate([first, second, first]):
        writer.write(f"{number:032}", memoryview(b"\n\x1a" * 50), 10**18 + 10**9 * number)
    found = [second.read(f"{number:032}", 100) for number in range(3)]
    assert found == [None, b"\n\x1a" * 50, b"\n\x1a" * 50]


def test_a_reservation_may_be_larger_than_the_memory():
    memory = machine.reserve_memory(4 * psutil.virtual_memory().total, is_committed=False)
    machine.commit_memory(part := memory[-100_000:])
    part += 7
    assert memory.ctypes.data % mmap.PAGESIZE == 0 and part.sum() == 700_000
    for size in 1 << 62, 1 << 70:
        with pytest.raises(MemoryError, match="could not reserve"):
            machine.reserve_memory(size)


def test_the_machine_is_found(monkeypatch):
    assert 1 <= machine.usable_cores() <= psutil.cpu_count()
    assert 0 < machine.available_memory() <= psutil.virtual_memory().total
    monkeypatch.delenv("FORERUN_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    if sys.platform == "win32":
        assert machine.cache_folder() == Path(os.environ["LOCALAPPDATA"], "forerun", "Cache")
    else:
        assert machine.cache_folder() == Path.home() / ".cache/forerun"


@on_windows
def test_only_allowed_performance_cores_count():
    def core(speed, mask, group=0):
        return struct.pack("<IIBB20xHQH6x", 0, 48, 0, speed, 1, mask, group)

    hybrid = core(1, 0b11) + core(1, 0b1100) + b"".join(core(0, 16 << n) for n in range(4))
    assert [system.count_fastest(hybrid, cpus) for cpus in (range(8), [1, 4], [4, 5, 6])] == [
        2,
        1,
        3,
    ]
    assert system.count_fastest(core(0, 1) + core(0, 2, group=1), [0]) == 2
    assert system.performance_cores() >= 1


@on_windows
def test_long_paths_are_literal_unless_the_system_takes_them(monkeypatch):
    monkeypatch.setattr(system.win32, "are_long_paths_enabled", lambda: False)
    name = "d" * 200
    assert system.any_length(Path("C:/short")) == Path("C:/short")
    assert str(literal := system.any_length(Path(f"C:/a/../{name}"))) == rf"\\?\C:\{name}"
    assert system.any_length(literal) == literal
    assert str(system.any_length(Path(f"//host/share/{name}"))) == rf"\\?\UNC\host\share\{name}"


@on_windows
def test_ranks_are_refused(tiny):
    with pytest.raises(ValueError, match="ranks need Linux or macOS"):
        LLM(tiny, tensor_parallel_size=2)
