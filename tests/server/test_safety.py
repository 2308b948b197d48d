import asyncio
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import tiny
from loopback import serving
from ranks import CROWDED, MPIEXEC
from soak import soak

from forerun.llm import engine_of

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SECRET = "my secret words"
ASKED = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}


def send(server, path, body=None, **headers):
    """It returns once the response has begun."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"} | headers
    connection.request(
        headers.pop("method", "GET" if body is None else "POST"), path, data, headers
    )
    return connection.getresponse()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def roomy(llama, tmp_path_factory):
    """Its answers can outlast any test."""
    folder = tmp_path_factory.mktemp("roomy") / "model"
    return tiny.copy_checkpoint(llama, folder, max_position_embeddings=65536)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"temperature": -1}, "temperature", "temperature must be"),
        ({"temperature": "hot"}, "temperature", "valid number"),
        ({"max_tokens": 0}, "max_tokens", "max_tokens must be"),
        ({"n": 129}, "n", "less than or equal to 128"),
        ({"stop": ["a"] * 33}, "stop", "at most 32"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "allowed_token_ids"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
            "response_format",
            "has a schema",
        ),
        ({"messages": [{"role": "user", "content": "x" * 3_000_000}]}, None, "has over 8"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs", "20"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, None, "no room for output"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None, "not valid Unicode"),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "image_url", "image_url": {"url": "file:///x"}}],
                    }
                ]
            },
            None,
            "cannot read images",
        ),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "a request cannot set it"),
        (
            {"chat_template_kwargs": {"chat_template": __file__}},
            "chat_template_kwargs",
            "cannot set",
        ),
        ({"guided_json": {"type": "object"}}, "guided_json", "use structured_outputs"),
        (
            {"structured_outputs": {"json": {"$ref": f"file://{__file__}"}}},
            "structured_outputs",
            "cannot be used",
        ),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "cannot be used"),
        ({"structured_outputs": {"regex": "a" * 70_000}}, None, "over 64 KiB"),
        ({"tool_choice": "required"}, "tool_choice", "not among the tools"),
        (
            {"allowed_token_ids": [5], "structured_outputs": {"choice": ["z"]}},
            None,
            "rule out every",
        ),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, None, "nested more than 64"),
    ],
)
def test_a_bad_request(server, fields, param, message):
    response = send(server, CHAT, ASKED | fields)
    error = json.load(response)["error"]
    assert response.status == error["code"] == 400 and error["type"] == "invalid_request_error"
    assert message in error["message"] and error["param"] == param
    assert SECRET not in server.log.read_text()


def test_bad_bodies_and_paths(server):
    for body in (
        b"{",
        b"[]",
        b"\xff\xfe",
        b"[" * 100_000,
        '{"a": 1}'.encode("utf-16"),
        b"9" * 9999,
    ):
        response = send(server, COMPLETIONS, body)
        assert response.status == json.load(response)["error"]["code"] == 400
    assert send(server, COMPLETIONS, b"", **{"Content-Length": "9" * 12}).status == 413
    assert send(server, COMPLETIONS, iter([b" " * (1 << 20)] * 4 + [b" "])).status == 413
    assert json.load(send(server, "/nowhere"))["error"]["code"] == 404
    assert send(server, "/tokenize", {"prompt": "[" * 99 + '\\"'}).status == 200
    assert send(server, CHAT, ASKED, Origin="http://localhost:3000").status == 403


def test_keys_and_origins(llama):
    page = "http://localhost:3000"
    with serving(llama, "--api-key", "sesame", "--allowed-origins", page) as server:
        assert send(server, "/health").status == 200
        for path in ("/metrics", "/v1/models", "/openapi.json"):
            assert send(server, path).status == 401
        for key in ("Bearer sesam", "sesame", "Basic sesame", "Bearer é"):
            assert send(server, CHAT, ASKED, Authorization=key).status == 401
        allowed = send(server, CHAT, ASKED, Authorization="Bearer sesame", Origin=page)
        assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (200, page)
        asking = {"Access-Control-Request-Method": "POST", "method": "OPTIONS"}
        assert send(server, CHAT, Origin=page, **asking).status == 200
        assert (
            send(server, CHAT, ASKED, Authorization="Bearer sesame", Origin=page + "1").status
            == 403
        )
        assert "http://127.0.0.1:" in server.log.read_text()


def test_a_client_that_leaves_frees_its_work_and_a_full_queue_refuses(roomy):
    with serving(roomy, "--max-num-seqs", 2, "--max-queue", 4, "--spec-decode", "none") as server:
        connections = []
        for is_streamed in (True, False, True, False):  # Two run, and two wait.
            connection = http.client.HTTPConnection("127.0.0.1", server.port)
            body = json.dumps(ENDLESS | {"stream": is_streamed})
            connection.request("POST", COMPLETIONS, body, {"Content-Type": "application/json"})
            connections.append(connection)

        def load():
            return sum(map(server.metrics().get, ("num_requests_running", "num_requests_waiting")))

        wait_for(lambda: load() == 4)
        refused = send(server, CHAT, ASKED)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        while connections:
            connections.pop().close()
            wait_for(lambda: load() == len(connections))
        assert server.wait_until_idle() and send(server, CHAT, ASKED).status == 200
        assert server.metrics()["generation_tokens_total"] < 60_000


def test_a_long_prompt_freezes_nothing(roomy):
    """Others are answered many times between its arrival and its tokens."""
    with serving(roomy) as server:
        stream = send(server, COMPLETIONS, ENDLESS | {"stream": True})
        thread = threading.Thread(
            target=send, args=(server, "/tokenize", {"prompt": "the a " * 600_000})
        )
        thread.start()
        answered, before = 0, server.metrics()["generation_tokens_total"]
        while thread.is_alive():
            answered += send(server, "/health").status == 200
        assert answered > 20 and server.metrics()["generation_tokens_total"] > before + 20
        stream.close()


@pytest.mark.parametrize("launcher", [[], [MPIEXEC, "-n", "2"]], ids=["alone", "under mpiexec"])
def test_sigterm_drains(roomy, launcher, monkeypatch):
    monkeypatch.setenv(*next(iter(CROWDED.items())))
    with serving(roomy, launcher=launcher) as server:
        body = ENDLESS | {
            "stream": True,
            "max_tokens": 500,
            "stream_options": {"include_usage": True},
        }
        stream = send(server, COMPLETIONS, body)
        server.process.send_signal(signal.SIGTERM)
        text = stream.read()
        assert b'"completion_tokens": 500' in text and text.endswith(b"[DONE]\n\n")
        assert server.process.wait(30) == 0


def test_it_ends_with_its_ranks(llama):
    with serving(llama, "--tp", 2) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        next(each for each in children if not each.children()).kill()
        assert server.process.wait(30) == 1
        assert "a rank has died" in server.log.read_text().splitlines()[-1]


def test_a_body_that_never_comes(monkeypatch):
    from forerun.server import gate

    async def note(message):
        statuses.append(message.get("status"))

    statuses, scope = [], {"type": "http", "path": CHAT, "headers": []}
    monkeypatch.setattr(gate, "BODY_SECONDS", 0.01)
    asyncio.run(gate.Gate(None, [], [])(scope, asyncio.Event().wait, note))
    assert statuses[0] == 408


def test_a_failed_step_is_an_error_and_the_server_goes_on(llama, monkeypatch):
    from starlette.testclient import TestClient

    from forerun import LLM
    from forerun.server.app import Options, create_app

    llm = LLM(llama)
    with TestClient(create_app(engine_of(llm), Options(["tiny"]))) as client:
        with monkeypatch.context() as patch:
            patch.setattr(tiny.runner_of(llm).backend, "run", lambda step: 1 / 0)
            assert client.post(CHAT, json=ASKED).status_code == 500
            assert '"error"' in client.post(CHAT, json=ASKED | {"stream": True}).text
            assert client.get("/health").status_code == 503
        assert client.post(CHAT, json=ASKED).status_code == client.get("/health").status_code == 200
    assert tiny.is_idle(llm)


def test_a_taken_port_is_refused_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["forerun", "serve", "/nowhere", f"--port={taken.getsockname()[1]}"]
        run = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert run.returncode == 1 and "cannot listen on 127.0.0.1" in run.stderr


@pytest.mark.parametrize("examples", ["8", "40"])
@pytest.mark.sweep("8")
def test_schemathesis_finds_no_server_error(llama, tmp_path, examples):
    with serving(llama, "--max-model-len", 64) as server:
        command = ["run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
        command += ["--max-examples", examples, "--seed", "1", "--phases", "examples,fuzzing"]
        command += ["--suppress-health-check", "all"]
        run = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", *command],
            capture_output=True,
            cwd=tmp_path,
            text=True,
        )
        assert run.returncode == 0 and "passed" in run.stdout, run.stdout[-4000:]
        assert "Traceback" not in server.log.read_text()


def test_a_short_soak(llama):
    with serving(llama, "--max-queue", 24, "--num-gpu-blocks-override", 64) as server:
        counts, _ = asyncio.run(soak(server, 4))
    assert all(counts[each] for each in ("answered", "bad", "left", "refused"))
