"""No request, and no crowd of them, can take unbounded memory or hold up the others."""

import asyncio
import errno
import json
import logging
import resource
import socket
import threading
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import uvicorn
from pydantic import ValidationError
from starlette.testclient import TestClient

from forerun import LLM
from forerun.llm import engine_of
from forerun.server import gate, jobs, running
from forerun.server.app import Options, create_app
from forerun.server.chat.request import ChatRequest
from forerun.server.completions.request import CompletionRequest

COMPLETIONS = "/v1/completions"
MANY = 20_000


@pytest.fixture(scope="module")
def http(llama):
    app = create_app(engine_of(LLM(llama)), Options(["tiny"], hosts=["Proxy.example"]))
    with TestClient(app, "http://localhost:8000") as client:
        yield client


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [1.5] * MANY},
        {"prompt": [[1.5] * 150] * 150},
        {"prompt": [{}] * MANY},
        {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(MANY)), "x")},
        {"prompt": "a", "allowed_token_ids": ["x"] * MANY},
        {"prompt": "a", "stop": [1] * MANY, "bad_words": [1] * MANY, "stop_token_ids": [""] * MANY},
        {"messages": [{"role": "user", "content": [1] * MANY}]},
        {"messages": [1] * 4000, "tools": [1] * MANY},
    ],
)
def test_few_of_a_bodys_faults_are_described(fields):
    body = ChatRequest if "messages" in fields else CompletionRequest
    with pytest.raises(ValidationError) as raised:
        body.model_validate(fields)
    assert raised.value.error_count() < 1500


def test_a_late_fault_keeps_its_index(http):
    error = http.post(COMPLETIONS, json={"prompt": "a", "allowed_token_ids": [5] * 99 + [""] * 99})
    assert error.json()["error"]["message"].startswith("allowed_token_ids.99:")


def test_a_prompts_logprobs_are_repeated_only_so_often(http):
    body = {"prompt": [5] * 500, "prompt_logprobs": 20, "max_tokens": 1, "seed": 0}
    first, second = http.post(COMPLETIONS, json=body | {"n": 2}).json()["choices"]
    assert len(first["prompt_logprobs"]) == 500
    assert first["prompt_logprobs"] == second["prompt_logprobs"]
    refused = http.post(COMPLETIONS, json=body | {"n": 64})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "n")


def test_more_ids_than_the_vocabulary_has_are_refused(http):
    error = http.post(COMPLETIONS, json={"prompt": "a", "allowed_token_ids": [5] * 334}).json()
    assert error["error"]["param"] == "allowed_token_ids" and "333" in error["error"]["message"]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((name, 200) for name in ("127.0.0.1:80", "[::1]:80", "LOCALHOST", "proxy.example.:443")),
        *((name, 403) for name in ("other.example", "localhost.example", "127.0.0.1.example:80")),
    ],
)
def test_other_host_names_are_refused(http, host, status):
    assert http.get("/v1/models", headers={"Host": host}).status_code == status


def test_a_loopback_server_checks_host_names_by_default(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /metrics HTTP/1.1\r\nHost: other.example\r\n\r\n")
        assert b" 403 " in connection.recv(100)


def test_large_bodies_are_refused_once_too_many_bytes_are_held(http, monkeypatch):
    large = {"prompt": "a", "max_tokens": 1, "padding": " " * 100_000}
    monkeypatch.setattr(gate, "MOST_HELD_BYTES", 150_000)
    assert [http.post(COMPLETIONS, json=large).status_code for _ in range(3)] == [200] * 3
    monkeypatch.setattr(gate, "MOST_HELD_BYTES", 10)
    assert http.post(COMPLETIONS, json=large).status_code == 429
    assert http.post(COMPLETIONS, json=large | {"padding": ""}).status_code == 200


def test_the_smallest_body_is_prepared_first_and_a_small_one_at_once():
    async def main():
        budget, began, may_end = jobs.PreparationBudget(), [], asyncio.Event()

        async def prepare(kilobytes):
            async with budget.taken(kilobytes << 10):
                began.append(kilobytes)
                await may_end.wait()

        tasks = [asyncio.create_task(prepare(each)) for each in (3000, 4000, 2500, 2000, 1)]
        await asyncio.sleep(0.01)
        assert began == [3000, 1]
        may_end.set()
        await asyncio.gather(*tasks)
        assert began[2:] == [2000, 2500, 4000]

    asyncio.run(main())


@pytest.mark.parametrize("slow", [b'"url": "data:image/png;base64,AA"', b'"grammar": "root ::= a"'])
def test_a_crowd_of_images_or_grammars_holds_up_no_text(slow):
    async def main():
        preparer, may_end = jobs.Preparer(), threading.Event()
        bodies = [slow] * 40 + [slow.ljust(jobs.MOST_BYTES_IN_PREPARATION)]
        crowd = asyncio.gather(*(preparer.run(lambda: may_end.wait(60), each) for each in bodies))
        await asyncio.sleep(0)
        for size in (100, 100_000):
            assert not await preparer.run(may_end.is_set, b'"prompt": "a"'.ljust(size))
        may_end.set()
        assert all(await crowd)

    asyncio.run(main())


@contextmanager
def serving(app):
    """Runs an ASGI application behind the server's protocol, and gives its address."""
    options = {"http": running._Protocol, "lifespan": "off", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(app, timeout_keep_alive=99, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()
        finally:
            server.should_exit = True
            thread.join()


def test_a_client_that_stops_reading_is_cut_off(monkeypatch):
    has_left = threading.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(32 << 20), "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass
        has_left.set()

    monkeypatch.setattr(running, "UNREAD_SECONDS", 0.1)
    with serving(app) as address, socket.create_connection(address) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert has_left.wait(60)


def test_a_client_that_reads_slowly_is_not():
    protocol, unsent = running._Protocol.__new__(running._Protocol), [900]
    protocol.transport = Mock(get_write_buffer_size=lambda: unsent[0])
    protocol.loop, protocol.flow = Mock(), Mock()
    protocol.pause_writing()
    for unsent[0] in (800, 799, 799):
        assert not protocol.transport.abort.called
        _, check, *arguments = protocol.loop.call_later.call_args.args
        check(*arguments)
    assert protocol.transport.abort.called


@pytest.mark.parametrize(
    ("limits", "wanted"),
    [((256, resource.RLIM_INFINITY), 10240), ((1024, 4096), 4096), ((99999, 99999), None)],
)
def test_the_limit_of_open_files_is_raised(monkeypatch, limits, wanted):
    chosen = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: chosen.append(new))
    running._raise_file_limit()
    assert chosen == ([(wanted, limits[1])] if wanted else [])


def test_running_out_of_files_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("asyncio"), "filters", [running._OutOfFiles()])

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            has_tried = asyncio.Event()

            def accept(_):
                has_tried.set()
                raise OSError(errno.EMFILE, "Too many open files")

            monkeypatch.setattr(socket.socket, "accept", accept)
            async with await asyncio.start_server(print, sock=listener):
                with socket.create_connection(listener.getsockname()):
                    await has_tried.wait()

    asyncio.run(main())
    assert [each.name for each in caplog.records] == ["forerun"]


def test_a_connection_without_headers_is_closed_and_a_slow_answer_is_not(monkeypatch):
    async def slow_app(scope, receive, send):
        await asyncio.sleep(0.5)
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]}
        )
        await send({"type": "http.response.body"})

    monkeypatch.setattr(running, "HEADER_SECONDS", 0.2)
    with serving(slow_app) as address:
        whole = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
        for sent in (b"", whole[:20], whole, whole + whole[:20]):
            with socket.create_connection(address, 20) as connection:
                connection.sendall(sent)
                assert (b" 200 " in connection.makefile("rb").read()) == (whole in sent)


def test_usage_counts_the_drafts_of_every_streamed_choice(server, client):
    fields = {"model": "tiny", "prompt": "a b " * 9, "n": 3, "seed": 2, "max_tokens": 40}
    fields["extra_body"] = {"allowed_token_ids": [1, 5, 6], "cache_salt": json.dumps(fields)}
    before = server.metrics()["spec_decode_num_accepted_tokens_total"]
    stream = client.completions.create(
        stream=True, stream_options={"include_usage": True}, **fields
    )
    counted = list(stream)[-1].usage.completion_tokens_details.accepted_prediction_tokens
    assert counted == server.metrics()["spec_decode_num_accepted_tokens_total"] - before
