"""One server for many models: loading, unloading, memory, crashes and what a request may name."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import encoders
import ggufs
import httpx
import numpy as np
import ollama
import openai
import psutil
import pytest
import stores
import tiny
from loopback import serving
from mock_hub import MockHub

from forerun import LLM, EngineArgs, machine
from forerun.checkpoints.stores.catalog import Listed
from forerun.cli import serve_settings
from forerun.cli.main import build_parser, main
from forerun.engine import Footprint
from forerun.server.errors import ApiError
from forerun.server.gate import Gate
from forerun.server.options import Options
from forerun.server.router.process import Worker, WorkerError
from forerun.server.router.residents import Residents
from forerun.server.router.worker import Fit, Methods

HI = [{"role": "user", "content": "Tide?"}]
GREEDY = {"temperature": 0, "num_predict": 8}
LONG = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(llama, roomy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    ggufs.convert(llama, folder / "one.gguf")
    shutil.copytree(roomy, folder / "two")
    for name in ("embedder", "reranker"):
        (folder / name).mkdir()
        encoders.make_encoder(folder / name, scores=name == "reranker")
    encoders.with_modules(folder / "embedder", "mean_tokens")
    (folder / "broken.gguf").write_bytes((folder / "one.gguf").read_bytes()[:-999])
    (folder / "notes.txt").write_text("no model")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    models = {"one": folder / "one.gguf", "two": folder / "two"}
    greedy = tiny.greedy(8, ignore_eos=False)
    return {name: LLM(path).chat(HI, greedy)[0].outputs[0].text for name, path in models.items()}


@pytest.fixture(scope="module")
def router(folder):
    with serving(f"--models-dir={folder}", "--num-threads=1", "--max-model-len=16K") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def client(router):
    client = ollama.Client(router.url)
    yield client
    for name in loaded(client):
        client.generate(name, keep_alive=0)


def loaded(client):
    return sorted(each.model for each in client.ps().models)


def said(client, name, **options):
    return client.chat(name, HI, options=GREEDY, **options).message.content


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def workers(server):
    """Returns the processes that have a model's weights."""
    found = []
    for each in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [each] * any(".weights" in m.path for m in each.memory_maps())
    return found


def test_every_protocol_loads_its_model_and_three_kinds_stay(router, client, folder, expected):
    listed = {e["id"]: e["capability"] for e in httpx.get(f"{router.url}/v1/models").json()["data"]}
    kinds = dict.fromkeys(("one", "two", "broken"), "generate")
    assert listed == kinds | {"embedder": "embed", "reranker": "score"}
    assert client.show("embedder").capabilities == ["embedding"] and not loaded(client)
    assert said(client, "ONE:latest") == expected["one"]
    fields = {"messages": HI, "max_tokens": 8, "extra_body": {"temperature": 0}}
    answer = openai.OpenAI(base_url=f"{router.url}/v1", api_key="x").chat.completions
    assert answer.create(model="two", **fields).choices[0].message.content == expected["two"]
    claude = anthropic.Anthropic(base_url=router.url, api_key="x").messages
    assert claude.create(model="one", **fields).content[0].text == expected["one"]
    vectors = encoders.vectors(LLM(folder / "embedder"), encoders.TEXTS[:3])
    assert np.array_equal(
        np.float32(client.embed("embedder", encoders.TEXTS[:3]).embeddings), vectors
    )
    older = np.array(client.embeddings("embedder", encoders.TEXTS[0]).embedding)
    assert np.allclose(older / np.linalg.norm(older), vectors[0], atol=1e-6)
    assert len(client.embed("embedder", "otter " * 9000).embeddings) == 1
    body = {"model": "reranker", "query": "a", "documents": ["b"], "input": "b"}
    score = httpx.post(f"{router.url}/v1/rerank", json=body).json()["results"][0]["relevance_score"]
    assert score == LLM(folder / "reranker").score("a", "b")[0].outputs.score
    probs = httpx.post(f"{router.url}/classify", json=body).json()["data"][0]["probs"]
    assert probs == LLM(folder / "reranker").classify("b")[0].outputs.probs
    assert loaded(client) == ["embedder", "one", "reranker", "two"]
    props = httpx.get(f"{router.url}/props?model=two").json()
    assert props["default_generation_settings"]["n_ctx"] == 16384
    metrics = httpx.get(f"{router.url}/metrics").text
    assert metrics.count("# TYPE forerun:steps_total") == 1
    assert metrics.count("forerun:steps_total{") == 4


def test_idle_models_leave_but_not_while_they_answer(router, client):
    said(client, "one", keep_alive="50ms")
    until(lambda: not loaded(client))
    with httpx.stream("POST", f"{router.url}/v1/completions", json=LONG | {"model": "two"}) as long:
        events = long.iter_lines()
        next(events)
        assert client.generate("two", keep_alive=0).done_reason == "unload"
        assert all("error" not in next(events) for _ in range(50))
    until(lambda: not workers(router))


def test_a_failure_or_a_crash_harms_no_other_model(router, client, expected):
    said(client, "one")
    others = workers(router)
    with pytest.raises(ollama.ResponseError, match=r"broken does not load: .*truncated"):
        said(client, "broken")
    with httpx.stream("POST", f"{router.url}/v1/completions", json=LONG | {"model": "two"}) as long:
        events = long.iter_lines()
        next(events)
        (victim,) = set(workers(router)) - set(others)
        victim.kill()
        last = [each for each in events if each][-1]
    assert "process has ended" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert {name: said(client, name) for name in expected} == expected
    assert set(others) < set(workers(router))


def test_an_unread_stream_stalls_no_other(router, client, expected):
    body = LONG | {"model": "two", "n": 8, "logprobs": 20}
    with httpx.stream("POST", f"{router.url}/v1/completions", json=body):
        assert said(client, "two") == expected["two"]
    assert router.wait_until_idle()


def test_a_request_names_nothing_outside_the_stores(router, client, folder, llama):
    outside = [
        llama,
        folder / "one.gguf",
        f"../{llama.name}",
        "two/../two",
        "owner/name",
        "notes.txt",
    ]
    for name in map(str, outside):
        for call in (said, lambda c, n: c.show(n)):
            with pytest.raises(ollama.ResponseError) as raised:
                call(client, name)
            assert raised.value.status_code == 404
    for body in ("{}", "[]", "{", '{"model": 1}', '{"model": "one", "keep_alive": []}'):
        assert httpx.post(f"{router.url}/api/chat", content=body).status_code == 400
    headers = {"Origin": "https://example.com"}
    assert httpx.post(f"{router.url}/api/chat", json={}, headers=headers).status_code == 403
    image = {"Sec-Fetch-Site": "cross-site"}
    assert httpx.get(f"{router.url}/props?model=one", headers=image).status_code == 403
    assert httpx.get(router.url, headers=image | {"Accept": "text/html"}).status_code == 200
    assert not loaded(client)


def test_a_new_or_changed_file_is_served_at_once(client, folder, expected):
    shutil.copy(folder / "one.gguf", folder / "new.gguf")
    try:
        assert said(client, "new") == expected["one"]
        ggufs.convert(folder / "two", folder / "new.part")
        os.replace(folder / "new.part", folder / "new.gguf")
        client.list()
        assert said(client, "new") == expected["two"]
        client.generate("new", keep_alive=0)
    finally:
        (folder / "new.gguf").unlink()


def test_swaps_under_load_lose_no_request_and_no_process(folder, expected):
    flags = folder / "one.gguf", folder / "two", "--max-models=1", "--num-threads=1"
    with serving(*flags) as server, ThreadPoolExecutor(4) as threads:
        client, paths = (
            ollama.Client(server.url),
            dict(zip(expected, map(str, flags), strict=False)),
        )

        def ask(name):
            return said(client, paths[name]), len(loaded(client))

        names = list(expected) * 8
        answers, counts = zip(*threads.map(ask, names), strict=True)
        assert list(answers) == [expected[name] for name in names] and max(counts) == 1
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.sweep("2")
def test_ctrl_c_ends_every_process(folder, presses):
    body = LONG | {"model": "two", "max_tokens": 16000 if presses == 2 else 300}
    with serving(f"--models-dir={folder}", "--num-threads=1") as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body) as long:
            events = long.iter_lines()
            next(events)
            family = psutil.Process(server.process.pid).children(recursive=True)
            for _ in range(presses):
                server.process.send_signal(signal.SIGINT)
                time.sleep(0.3)
            assert presses == 2 or "data: [DONE]" in events
            assert server.process.wait(30) == 130
        until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


def test_pulling_and_deleting_where_that_is_allowed(folder, tmp_path, monkeypatch, expected):
    stores.in_ollama(tmp_path / "ollama", "otter/latest", folder / "one.gguf")
    hub = MockHub(tmp_path, {"a/tiny": folder / "two"})
    own = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": tmp_path / "hub", "HOME": tmp_path}
    for name, value in (own | {"OLLAMA_MODELS": tmp_path / "ollama", "NO_PROXY": "*"}).items():
        monkeypatch.setenv(name, str(value))
    with serving("--allow-pull") as server, contextlib.ExitStack() as stack:
        stack.callback(hub.stop)
        client = ollama.Client(server.url)
        with pytest.raises(ollama.ResponseError, match="not found"):
            said(client, "a/tiny")
        assert not hub.downloaded
        assert list(client.pull("hf.co/a/tiny", stream=True))[-1].status == "success"
        assert {name: said(client, name) for name in ("otter", "a/tiny")} == dict(
            zip(("otter", "a/tiny"), expected.values(), strict=True)
        )
        for name in ("a/other", str(folder / "two"), "llama3"):
            with pytest.raises(ollama.ResponseError, match="hub"):
                client.pull(name)
        with pytest.raises(ollama.ResponseError, match="only read"):
            client.delete("otter")
        assert client.delete("a/tiny").status == "success"
        assert [each.model for each in client.list().models] == loaded(client) == ["otter:latest"]


class FakeWorker:
    """Takes as many bytes as its name says, and fits tightly in less than twice that."""

    has_ended = False

    async def call(self, method, *arguments):
        if method == "describe":
            self.kind, self.size = arguments[0].split("-")[0], int(arguments[0].split("-")[1])
            return self.kind
        if method == "load":
            return 1, ""
        left, is_alone = arguments
        if is_alone and self.size > left:
            raise WorkerError("too large")
        return Fit(min(2, left // self.size)), Footprint(0, self.size, 0, 0)

    async def stop(self):
        pass


def test_who_makes_way(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 100)
    monkeypatch.setattr(Worker, "start", lambda: asyncio.sleep(0, FakeWorker()))
    residents = Residents(lambda listed: (listed.name,), Options([]), 300, None)

    def using(name):
        return residents.using(Listed(name, "", None, 0, 0), None)

    async def after(*names):
        for name in names:
            async with using(name):
                pass
        return set(residents.by_name)

    async def story():
        assert len(await after("embed-10", "score-10", "chat-70")) == 3  # tightly, but together
        assert await after("chat-20") == {"embed-10", "score-10", "chat-20"}
        assert await after("chat-25", "chat-20", "chat-26") >= {"embed-10", "chat-20", "chat-26"}
        async with using("chat-20"):
            large = asyncio.create_task(after("chat-95"))
            await asyncio.sleep(0.05)
            assert not large.done()
        assert await large == {"chat-95"}
        async with using("chat-50"):
            async with using("chat-20"):
                waiting = asyncio.create_task(after("chat-40"))
                gone = asyncio.create_task(after("chat-90"))
                await asyncio.sleep(0.05)
                gone.cancel()
                assert "embed-5" in await after("embed-5")  # It fits, and need not wait.
                assert residents.holding("chat-50") and not waiting.done()
            await asyncio.sleep(0.05)
            assert not residents.holding("chat-20")
        assert "chat-40" in await waiting and not residents.holding("chat-90")
        with pytest.raises(ApiError, match="too large"):
            await after("chat-999")
        await residents.close()

    asyncio.run(story())


def test_the_memory_that_is_left_bounds_a_cache(roomy):
    methods = Methods()
    methods.describe(EngineArgs(roomy), True)
    fit, ample = methods.fit(1 << 34, False)
    weights = ample.cpu_bytes - ample.cache_bytes
    tight, footprint = methods.fit(2 * weights, False)
    assert (fit, tight, methods.fit(weights // 2, False)[0]) == (Fit.WELL, Fit.TIGHT, Fit.NO)
    assert footprint.cpu_bytes <= 2 * weights
    assert methods.fit(2 * weights, True)[1] == footprint


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("", (None, 11434)),
        ("0.0.0.0", ("0.0.0.0", 11434)),
        (":9", (None, 9)),
        ("::", ("::", 11434)),
        ('"http://[::1]:9/"', ("::1", 9)),
    ],
)
def test_ollamas_settings(monkeypatch, given, address):
    monkeypatch.setenv("OLLAMA_HOST", given)
    monkeypatch.setenv("OLLAMA_KEEP_ALIVE", "1h")
    args = build_parser()[1]["serve"].parse_args(["--ollama"])
    args.models = []
    serve_settings.take_ollamas(args)
    assert (args.host, args.port, args.keep_alive) == (*address, "1h")
    gate = Gate(None, (), args.allowed_origins)
    for origin in ("app://obsidian.md", "http://localhost:3000"):
        assert gate._allows(origin, "localhost:11434")
    for origin in ("http://localhost.example.com", "https://example.com", "null"):
        assert not gate._allows(origin, "localhost:11434")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--keep-alive=soon"], "keep_alive must be"),
        (["--served-model-name=a"], "served alone"),
        (["--models-dir=/no/such/folder"], "is no folder"),
        (["a", "b", "--allow-pull"], "name none"),
    ],
)
def test_bad_flags(flags, cause, capsys):
    assert main(["serve", "--port=0", *flags]) == 1 and cause in capsys.readouterr().err
