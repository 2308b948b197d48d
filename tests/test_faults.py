"""A write that the system refuses, or a kill in the middle of one, loses nothing."""

import signal
import subprocess
import sys

import pytest

from forerun.cli.main import main

# As on a full disk, the system itself refuses a write, part of the way through.
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))"
KILLED = f"import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); {FULL}"
NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
COMMANDS = {  # with a limit on the size of files, and the file that meets it
    "quantize": ("quantize {model} -q q8_0 -o {out}/result", 100_000, "result"),
    "batch": (
        "generate {model} --input {prompts} --output {out}/result --max-tokens 8",
        1500,
        "result",
    ),
    "training": (
        "train-speculator {model} --prompts {prompts} -o {out} --max-tokens 8 --samples 1 "
        "--epochs 1 --shortlist 64",
        100_000,
        "work/state-",
    ),
}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.sweep("^(?!training)")
def test_the_same_command_finishes_the_work(name, llama, llm, tmp_path):
    template, limit, file = COMMANDS[name]
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"otter {number}\n" for number in range(20)))

    def words(folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        return [
            w.format(model=llama, prompts=prompts, out=tmp_path / folder) for w in template.split()
        ]

    def run(fault):
        script = (
            f"from forerun.cli.main import main; {NO_CORE}; {fault.format(limit)}; exit(main())"
        )
        return subprocess.run(
            [sys.executable, "-B", "-c", script, *words("hit")], capture_output=True, text=True
        )

    def contents(folder):
        return {p.name: p.read_bytes() for p in (tmp_path / folder).iterdir() if p.is_file()}

    assert main(words("spared")) == 0
    full = run(FULL)
    assert full.returncode == 1 and "Traceback" not in full.stderr, full.stderr
    message = full.stderr.splitlines()[-1]
    assert "File too large" in message and f"hit/{file}" in message
    assert run(KILLED).returncode == -signal.SIGXFSZ
    assert main(words("hit")) == 0
    assert contents("hit") == contents("spared")
    assert not list(tmp_path.rglob("*.partial"))
