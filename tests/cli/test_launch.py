"""Runs `forerun launch` with real servers, and a stand-in that reads its settings as agents do."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from forerun.cli import launch
from forerun.cli.agents import AGENTS, PROVIDER, Endpoint
from forerun.cli.main import build_parser
from forerun.cli.private_server import PrivateServer

ENDPOINT = Endpoint("http://127.0.0.1:1", "the-key", "org/name:Q4_K_M", 65536)
on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs groups of processes")
AGENT = """
import json, os, signal, sys, time, urllib.request
env, words = os.environ, sys.argv[1:]
if "--interrupt" in words:
    signal.signal(signal.SIGINT, lambda *_: None)
    os.killpg(0, signal.SIGINT)
    time.sleep(0.5)
url, key = env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_AUTH_TOKEN"]
body = json.dumps({"model": env["ANTHROPIC_MODEL"], "prompt": "Hi", "max_tokens": 2}).encode()
headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
request = urllib.request.Request(f"{url}/v1/completions", body, headers)
answer = json.load(urllib.request.urlopen(request))
with open(env["REPORT"] + ".part", "w") as file:
    json.dump({"words": words, "env": dict(env), "answer": answer}, file)
os.rename(file.name, env["REPORT"])
time.sleep(60 * ("--stay" in words))
sys.exit(7)
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Puts the stand-in on PATH as `claude`, and returns the file that it reports in."""
    script = tmp_path / "claude"
    script.write_text(f"#!{sys.executable}{AGENT}")
    script.chmod(0o755)
    (tmp_path / "claude.cmd").write_text(f'@"{sys.executable}" "{script}" %*')
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("REPORT", str(tmp_path / "report"))
    monkeypatch.delenv("FORERUN_API_KEY", raising=False)
    return tmp_path / "report"


@pytest.fixture(scope="module")
def port(llama):
    """Runs a server that has the model `org/tiny` and the key `sesame`."""
    with PrivateServer() as server:
        words = ["--port=0", "--api-key=sesame", "--max-model-len=96"]
        yield server.start([str(llama), *words, "--served-model-name=org/tiny"]).rpartition(":")[2]


@contextmanager
def stranger():
    """Runs a server of another kind, and yields its port and the headers that it receives."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"Hello")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port, seen
        finally:
            server.shutdown()


def launching(model, *words, **options):
    command = [sys.executable, "-m", "forerun", "launch", "claude", f"--model={model}", "--port=0"]
    return subprocess.Popen(
        [*command, *words], stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    )


def listens(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def parsed(*words):
    return build_parser()[1]["launch"].parse_intermixed_args(list(words))


def test_a_running_server_is_used_past_any_proxy(forerun, report, port, monkeypatch, caplog):
    own = ["-p", "two words", "--model", "-m", "--help", "--", "--max_model_len"]
    monkeypatch.setenv("FORERUN_API_KEY", "sesame")
    with stranger() as (proxy, seen):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        monkeypatch.setenv("no_proxy", "intranet")
        words = ["--model", "org/tiny", "--port", port, "-q", "q8_0"]
        assert forerun("launch", "claude", *words, "--", *own).status == 7
    told = json.loads(report.read_text())
    assert not seen
    assert told["words"][2:] == own
    assert told["answer"]["usage"]["completion_tokens"] > 0
    assert told["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "96"
    assert {"intranet", "127.0.0.1"} <= set(told["env"]["NO_PROXY"].split(","))
    assert listens(told["env"]["ANTHROPIC_BASE_URL"])
    assert "96 tokens is too small for Claude Code" in caplog.text
    assert "add --port 0 to apply --quantization" in caplog.text


@pytest.mark.parametrize(
    ("model", "key", "cause"), [("org/tiny", "no", "wants its key"), ("x", "sesame", "not have x")]
)
def test_a_server_that_cannot_help_is_passed_over(port, caplog, model, key, cause):
    caplog.set_level("INFO", "forerun")
    assert not launch._serves(f"http://127.0.0.1:{port}", key, parsed("claude", "-m", model))
    assert cause in caplog.text


def test_another_program_on_the_port_is_not_given_the_key():
    with stranger() as (port, seen):
        assert not launch._serves(f"http://127.0.0.1:{port}", "sesame", parsed("claude", "-m", "x"))
    assert len(seen) == 1
    assert "sesame" not in seen[0]


@on_posix
def test_a_private_server_lasts_through_ctrl_c_and_ends_with_the_agent(report, llama, empty_cache):
    with launching(llama, "--max-model-len", "80", "--", "--interrupt") as process:
        log = process.communicate(timeout=100)[1]
    assert process.returncode == 7, log
    told = json.loads(report.read_text())
    assert told["answer"]["usage"]["completion_tokens"] > 0
    assert told["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "80"
    assert not listens(told["env"]["ANTHROPIC_BASE_URL"])
    assert "too small" in log.splitlines()[-1]  # The server's line for the request is not there.
    assert (empty_cache / "prefixes").is_dir()
    assert not list((empty_cache / "logs").iterdir())


@on_posix
def test_a_private_server_hides_its_key_and_ends_when_launch_is_killed(report, llama, empty_cache):
    with launching(llama, "--", "--stay") as process:
        try:
            assert soon(report.exists)
            env = json.loads(report.read_text())["env"]
            url, key = env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_AUTH_TOKEN"]
            assert launch._request(f"{url}/v1/models", "guess")[0] == 401
            assert key not in subprocess.check_output(["ps", "-Aww", "-o", "args"], text=True)
            assert soon(next((empty_cache / "logs").iterdir()).read_text)
            process.kill()
            assert soon(lambda: not listens(url))
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@on_posix
def test_sigterm_reaches_the_agent(report, port):
    with launching("org/tiny", f"--port={port}", "--api-key=sesame", "--", "--stay") as process:
        assert soon(report.exists)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM


def test_a_model_that_does_not_load_starts_no_agent(report, tmp_path):
    (tmp_path / "empty").mkdir()
    with launching(tmp_path / "empty") as process:
        log = process.communicate(timeout=100)[1]
    assert process.returncode == 1
    assert "config.json" in log
    assert "Traceback" not in log
    assert not report.exists()


@pytest.mark.parametrize("name", AGENTS)
def test_a_missing_agent_is_named_before_any_model(forerun, name, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    run = forerun("launch", name, "--port=0")
    assert run.status == 1
    assert f"npm install -g {AGENTS[name].package}" in run.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["vim"], "invalid choice"),
        (["claude", "--model="], "--model is empty"),
        (["claude", "-m", "x", "--port=70000"], "--port"),
        (["claude", "-m", "x", "--api-key=a\nb"], "printable"),
        (["claude", "-m", "x", "--continue"], "unrecognized"),
    ],
)
def test_bad_input_gets_one_line(forerun, report, words, cause):
    run = forerun("launch", "--port=0", *words)
    assert run.status
    assert cause in run.err
    assert run.err.count("\n") == 1


def test_the_server_reads_the_flags_as_they_were_given(empty_cache):
    words = ["--hf-overrides", '{"a": [true]}', "--no-enforce-eager", "-ngl=-1", "--hf-token"]
    args = parsed("codex", "-m", "x", *words, "--spec-decode", "ngram", "--max-model-len", "8K")
    served = build_parser()[1]["serve"].parse_intermixed_args(launch._server_words(args))
    expected = {name: getattr(args, name) for name in launch.SERVER_FLAGS}
    expected["prefix_cache_dir"] = str(empty_cache / "prefixes")
    assert {name: getattr(served, name) for name in expected} == expected


@pytest.mark.parametrize("flag", ["--no-enable-prefix-caching", "--tensor-parallel-size=2"])
def test_no_prefix_folder_is_added_where_it_would_be_refused(flag):
    assert launch._server_words(parsed("codex", "-m", "x", flag)) == ["x", flag]


def test_claude_code_keeps_no_account_and_no_other_model(monkeypatch):
    own = ["ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN"]
    for name in [*own, "CLAUDE_CODE_USE_BEDROCK", "ANTHROPIC_DEFAULT_HAIKU_MODEL"]:
        monkeypatch.setenv(name, "the person's")
    words, env = AGENTS["claude"].invocation(ENDPOINT, [])
    assert "the person's" not in env.values()
    assert env["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == ENDPOINT.model
    assert env["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == "1"
    assert json.loads(words[1])["env"]["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "8192"
    assert ENDPOINT.key not in str(words)


def test_codex_gets_toml_for_any_name():
    endpoint = ENDPOINT._replace(model='C:\\my "models"\\\U0001f600')
    words, env = AGENTS["codex"].invocation(endpoint, [])
    settings = tomllib.loads("\n".join(words[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == (endpoint.model, 65536)
    assert (provider["base_url"], env[provider["env_key"]]) == (f"{endpoint.url}/v1", endpoint.key)
    assert endpoint.key not in str(words)


def test_no_profile_of_codex_chooses_another_provider(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    (tmp_path / "config.toml").write_text('[profiles."a.b"]\nmodel_provider = "openai"\n')
    settings = tomllib.loads("\n".join(AGENTS["codex"].invocation(ENDPOINT, [])[0][1::2]))
    assert settings["profiles"] == {"a.b": {"model": ENDPOINT.model, "model_provider": PROVIDER}}


def test_codex_gets_its_overrides_beside_the_persons():
    ours = AGENTS["codex"].invocation(ENDPOINT, [])[0]
    rest = ["-c", "a=1", "--", "-c"]
    assert AGENTS["codex"].invocation(ENDPOINT, ["exec", *rest])[0] == ["exec", *ours, *rest]


def test_opencode_keeps_the_persons_inline_settings_but_not_their_providers(monkeypatch):
    own = {"enabled_providers": ["openai"], "agent": {"plan": {"model": "openai/x", "steps": 3}}}
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(own))
    settings = json.loads(AGENTS["opencode"].invocation(ENDPOINT, [])[1]["OPENCODE_CONFIG_CONTENT"])
    assert settings["enabled_providers"] == [PROVIDER]
    assert settings["agent"]["plan"] == {"model": f"{PROVIDER}/{ENDPOINT.model}", "steps": 3}
    limit = settings["provider"][PROVIDER]["models"][ENDPOINT.model]["limit"]
    assert limit == {"context": 65536, "output": 8192}


@pytest.mark.parametrize("name", AGENTS)
def test_a_windows_shim_gets_nothing_that_its_shell_would_run(name):
    words = AGENTS[name].invocation(ENDPOINT, ["this & that"])[0]
    assert launch._command("agent.CMD", words) == ["agent.CMD", *words]
    for prompt in ("a&b", 'say "a & b"', "one\ntwo", "%PATH%"):
        with pytest.raises(ValueError, match=r"cmd\.exe"):
            launch._command("agent.CMD", [*words, prompt])


def test_without_a_terminal_a_model_must_be_named(forerun, report):
    run = forerun("launch", "claude", "--port=0")
    assert run.status == 1
    assert "name a model" in run.err
    assert not report.exists()
