"""Ranks under a launcher, and what happens when one fails."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
import tiny
from ranks import FORERUN, mpiexec
from tiny import greedy, runner_of

from forerun import LLM, machine

FLAGS = ["the heron", "--temperature", 0, "--max-tokens", 12, "--ignore-eos"]


@pytest.fixture(scope="module")
def expected(llama):
    with LLM(llama, tensor_parallel_size=2) as llm:
        return llm.generate("the heron", greedy(12))[0].outputs[0].text + "\n"


def ranks_of(llm):
    launcher = psutil.Process(runner_of(llm).backend.process.pid)
    return [launcher, *launcher.children(recursive=True)]


def assert_gone(processes):
    deadline = time.monotonic() + 20
    while living := [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, living
        time.sleep(0.05)


def test_a_command_takes_the_ranks_that_it_is_given(llama, expected):
    run = mpiexec("-n", 2, *FORERUN, "generate", llama, *FLAGS[1:], input="the heron")
    assert (run.returncode, run.stdout) == (0, expected), run.stderr
    assert run.stderr.count("tokens/s") == 1


@pytest.mark.parametrize("is_launched", [False, True])
def test_a_profile_has_every_rank(llama, expected, tmp_path, is_launched):
    words = [*FORERUN, "generate", llama, *FLAGS, "--profile", tmp_path / "trace.json"]
    if is_launched:
        run = mpiexec("-n", 2, *words)
    else:
        run = subprocess.run(list(map(str, [*words, "--tp", 2])), capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, expected), run.stderr
    assert "rank 1:" in run.stderr and "ALL_REDUCE" in run.stderr
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    counts = Counter(names[each["pid"]] for each in events if each["name"] == "ALL_REDUCE")
    assert counts["rank 0"] == counts["rank 1"] > 0


def test_a_script_under_a_launcher(llama, expected):
    script = (
        "from forerun import LLM, SamplingParams\n"
        f"llm = LLM({str(llama)!r}, tensor_parallel_size=2)\n"
        "params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)\n"
        "print(llm.generate('the heron', params)[0].outputs[0].text)"
    )
    run = mpiexec("-n", 2, sys.executable, "-c", script)
    assert (run.returncode, run.stdout) == (0, expected), run.stderr


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([], ["other"], "it differs from rank 0 in its model's weights"),
        ([], ["llama", "-q", "q4_0"], "it differs from rank 0 in its dtype or quantization"),
        ([], ["/nowhere"], "the file or folder /nowhere does not exist"),
        (["--tp", 3], ["llama", "--tp", 3], "but the launcher started 2 ranks"),
        (["--top-p", 7], ["llama"], "top_p must be"),
    ],
)
def test_ranks_that_cannot_work_together(llama, tmp_path, first, second, message):
    folders = {"llama": llama, "other": tiny.make_checkpoint(tmp_path, seed=1)}
    second = [folders.get(second[0], second[0]), *second[1:]]
    run = mpiexec(
        *("-n", 1, *FORERUN, "generate", llama, *FLAGS, *first, ":"),
        *("-n", 1, *FORERUN, "generate", *second, *FLAGS),
    )
    assert run.returncode and message in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize("victim", [-1, -2, 0])
def test_a_rank_that_dies(llama, victim):
    llm = LLM(llama, tensor_parallel_size=2)
    processes, stream = ranks_of(llm), llm.stream("the heron", greedy(900))
    next(stream)
    processes[victim].kill()
    with pytest.raises(OSError, match="a rank has died"):
        while True:
            list(stream)
            llm.generate("again")
    assert_gone(processes)
    with pytest.raises(OSError, match="a rank has died"):
        llm.generate("again")


def test_ranks_rest_and_end_with_their_llm(llama):
    llm = LLM(llama, tensor_parallel_size=2)
    processes = ranks_of(llm)
    llm.generate("the heron")
    if machine.usable_cores() > 1:
        first, second = (set(each.cpu_affinity()) for each in processes[-2:])
        assert not first & second
    llm.close()
    assert_gone(processes)


def test_ranks_end_with_a_caller_that_is_killed(llama):
    script = f"from forerun import LLM; llm = LLM({str(llama)!r}, tensor_parallel_size=2); "
    with subprocess.Popen(
        [sys.executable, "-c", script + "print(flush=True); input()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as caller:
        caller.stdout.readline()
        processes = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(signal.SIGKILL)
    assert len(processes) >= 3
    assert_gone(processes)


def test_too_many_ranks(llama):
    with pytest.raises(ValueError, match="6 attention heads is too small for 7 ranks"):
        LLM(llama, tensor_parallel_size=7)


def test_cores_are_divided_by_node(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {"node/node0/cpulist": "0-1,4-5", "node/node1/cpulist": "2-3,6-7"}
    files |= {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    for name, text in files.items():
        path = tmp_path / "sys/devices/system" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert machine.divide_cores(2, tmp_path) == [{0, 1, 4, 5}, {2, 3, 6, 7}]
    assert machine.divide_cores(3, tmp_path) == [{0, 4}, {1, 5}, {2, 3, 6, 7}]
    assert machine.divide_cores(6, tmp_path) == [set()] * 6


@pytest.fixture
def hosts():
    """Two network namespaces, joined only to each other."""
    names = [f"forerun{os.getpid()}{letter}" for letter in "ab"]
    commands = [f"netns add {name}" for name in names]
    commands += [f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        commands += [f"-n {name} address add 10.77.0.{number}/24 dev wire"]
        commands += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
    made = []
    try:
        for command in commands:
            try:
                subprocess.run(["ip", *command.split()], check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError) as error:
                pytest.skip(f"network namespaces cannot be made here: {error}")
            made += command.split()[2:] if command.startswith("netns") else []
        for name in names:  # A link comes up a little later, and MPI looks only once.
            state = ["ip", "netns", "exec", name, "cat", "/sys/class/net/wire/operstate"]
            assert any(
                subprocess.check_output(state) == b"up\n" or time.sleep(0.05) for _ in range(200)
            )
        yield names
    finally:
        for name in made:
            subprocess.run(["ip", "netns", "delete", name], check=True)


def test_ranks_on_separate_hosts(llama, expected, hosts, tmp_path):
    from ranks import MPIEXEC

    # In place of ssh: it enters the host's namespace, under a name of its own.
    remote = tmp_path / "remote"
    remote.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        f'[ "$1" = 10.77.0.1 ] && host={hosts[0]} || host={hosts[1]}\nshift\n'
        'exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"\n'
    )
    remote.chmod(0o755)

    def bytes_sent():
        counter = ["cat", "/sys/class/net/wire/statistics/tx_bytes"]
        return int(subprocess.check_output(["ip", "netns", "exec", hosts[1], *counter]))

    run = subprocess.run(
        [
            *(
                "ip",
                "netns",
                "exec",
                hosts[0],
                MPIEXEC,
                "-launcher",
                "ssh",
                "-launcher-exec",
                remote,
            ),
            *("-iface", "wire", "-hosts", "10.77.0.1,10.77.0.2", "-n", "2"),
            *(*FORERUN, "generate", llama, *map(str, FLAGS)),
        ],
        env=os.environ | {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (run.returncode, run.stdout) == (0, expected), run.stderr
    assert bytes_sent() > 12 * 4 * 4 * tiny.SIZES["hidden_size"]  # tokens, all-reduces, bytes


def test_spawned_ranks_stay_here_inside_a_schedulers_allocation(llama, monkeypatch):
    seen, real = {}, subprocess.Popen
    monkeypatch.setenv("SLURM_NODELIST", "localhost")
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: seen.update(k.get("env") or {}) or real(*a, **k)
    )
    LLM(llama, tensor_parallel_size=2).close()
    assert "PATH" in seen and "SLURM_NODELIST" not in seen
