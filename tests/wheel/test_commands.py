"""The installed command chats, serves and runs batch jobs, in folders with awkward names."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import Request, urlopen

import psutil
import pytest
from bits import QUESTION

from forerun import LLM, SamplingParams

FORERUN = [sys.executable, "-m", "forerun"]
IS_WINDOWS = sys.platform == "win32"
# Windows sends only Ctrl-Break to a single group of processes.
INTERRUPT = signal.CTRL_BREAK_EVENT if IS_WINDOWS else signal.SIGINT
OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP} if IS_WINDOWS else {}
PATIENCE = 300  # seconds, for an emulated CPU


def forerun(*words, stdin="", status=0):
    command = [*FORERUN, *map(str, words)]
    done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr.decode()
    return (done.stderr if status else done.stdout).decode()


@contextmanager
def started(*words, **options):
    with subprocess.Popen([*FORERUN, *map(str, words)], **OWN_GROUP, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(is_done, process):
    deadline = time.monotonic() + PATIENCE
    while not (result := is_done()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def serving(folder, *words):
    import openai  # It takes long to import, which the other tests are spared.

    log = folder / "server.log"
    with log.open("wb") as file, started("serve", *words, "--port=0", stderr=file) as process:
        found = wait_until(lambda: re.search(rb"http://[\d.]+:(\d+)", log.read_bytes()), process)
        with openai.OpenAI(base_url=f"{found[0].decode()}/v1", api_key="none") as client:
            yield client, process


def test_a_real_model_chats(models):
    flags = "--temperature=0", "--max-tokens=8"
    assert "Paris" in forerun("chat", models / "smol.gguf", *flags, stdin=f"{QUESTION}\r\n")


def test_pipes_carry_utf_8_and_plain_line_ends(tiny):
    prompt, params = "Zoë 模型", SamplingParams(temperature=0, max_tokens=60)
    text = LLM(tiny).generate(prompt, params)[0].outputs[0].text
    found = forerun("generate", tiny, "--temperature=0", "--max-tokens=60", stdin=prompt)
    assert not text.isascii() and found == f"{text}\n"
    reply = LLM(tiny).chat([{"role": "user", "content": prompt}], params)[0].outputs[0].text
    found = forerun("chat", tiny, "--temperature=0", "--max-tokens=60", stdin=f"{prompt}\n")
    assert reply.strip() in found


def test_a_missing_path_is_named_as_one(folder):
    assert f"{folder / 'none'} does not exist" in forerun("chat", folder / "none", status=1)


def test_a_reader_that_leaves_is_no_error(tiny):
    words = "generate", tiny, "the", "--max-tokens=900", "--ignore-eos"
    with started(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"error" not in process.stderr.read().lower() and process.wait() == 141


def test_the_server_answers_the_official_client(models, expected, folder):
    with serving(folder, models / "smol.gguf", "--served-model-name=smol") as (client, process):
        request = {"model": "smol", "messages": [{"role": "user", "content": QUESTION}]}
        request |= {"seed": 3, "temperature": 0.3, "max_tokens": 8}
        whole = client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole
        assert whole == expected["real"][0]
        choice = {"structured_outputs": {"choice": ["Paris", "Rome"]}}
        chosen = client.chat.completions.create(**request, extra_body=choice)
        assert chosen.choices[0].message.content == "Paris"
        port = f"--port={client.base_url.port}"
        assert "cannot listen" in forerun("serve", models / "tiny", port, status=1)
        process.send_signal(INTERRUPT)
        assert process.wait(PATIENCE) in (0, 130)


def add_to_ollama(store, name, file):
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    manifest = store / "manifests/registry.ollama.ai/library" / name / "latest"
    for each in manifest.parent, store / "blobs":
        each.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, store / f"blobs/sha256-{digest}")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))


def test_one_server_has_the_models_of_ollamas_usual_store(models, folder, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if IS_WINDOWS else "HOME", str(folder))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    params, texts = {"temperature": 0, "max_tokens": 12}, {}
    for name in "q4_k", "q6_k":
        add_to_ollama(folder / ".ollama/models", name, file := models / f"llama3 {name}/model.gguf")
        texts[name] = LLM(file).generate("the", SamplingParams(**params))[0].outputs[0].text
    with serving(folder) as (client, process):
        found = {n: client.completions.create(model=n, prompt="the", **params) for n in texts}
        assert {name: each.choices[0].text for name, each in found.items()} == texts
        assert len(set(texts.values())) == 2
        home = str(client.base_url.join("/"))
        with urlopen(Request(home, headers={"Accept": "text/html"})) as page:
            assert page.headers.get_content_type() == "text/html"
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(INTERRUPT)
        assert process.wait(PATIENCE) in (0, 130)
        assert children and not psutil.wait_procs(children, 30)[1]


@pytest.mark.parametrize("how", ["killed", "interrupted"])
def test_a_stopped_batch_job_resumes_to_the_same_file(tiny, folder, how):
    rows = [{"prompt": f"thé {n}", "max_tokens": 20, "seed": n} for n in range(400)]
    source, whole, output = (folder / f"{name}.jsonl" for name in ("in", "whole", "out"))
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = "generate", tiny, "--input", source, "--output"
    forerun(*job, whole)
    with started(*job, output, "--max-num-seqs=1", stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > 2, process)
        if how == "killed":
            process.kill()
        else:
            process.send_signal(INTERRUPT)
        assert process.wait(PATIENCE) == 130 or how == "killed"
    assert 2 < output.read_bytes().count(b"\n") < len(rows)
    forerun(*job, output)
    assert output.read_bytes() == whole.read_bytes()


def test_paths_of_more_than_260_characters(tiny, folder, monkeypatch):
    deep = folder.joinpath(*["d" * 100] * 3)
    literal = f"\\\\?\\{deep}" if IS_WINDOWS else str(deep)
    shutil.copytree(tiny, os.path.join(literal, "model"))
    monkeypatch.setenv("FORERUN_CACHE", str(deep / "cache"))
    flags = "the heron " * 20, "--temperature=0", "--max-tokens=4"
    found = forerun("generate", deep / "model", *flags, "--prefix-cache-dir", deep / "prefixes")
    for name, ending in ("cache", ".weights"), ("prefixes", ".prefix"):
        assert any(each.endswith(ending) for each in os.listdir(os.path.join(literal, name)))
    assert found == forerun("generate", tiny, *flags)


def test_a_model_in_use_outlives_its_cache_file(tiny, models, cache):
    params = SamplingParams(temperature=0, max_tokens=8)
    with LLM(tiny, enable_prefix_caching=False) as llm:
        before = llm.generate("the", params)[0].outputs[0].text
        shutil.copy(models / "other/model.safetensors", tiny)
        assert (
            forerun("generate", tiny, "the", "--temperature=0", "--max-tokens=8") != before + "\n"
        )
        assert "removed" in forerun("cache", "--clear") and not list(cache.glob("*.weights"))
        assert llm.generate("the", params)[0].outputs[0].text == before
    forerun("cache", "--prune")
    assert not [path for path in cache.iterdir() if path.is_file() and path.stat().st_size]
