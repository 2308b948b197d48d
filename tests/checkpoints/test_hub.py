import shutil
from pathlib import Path

import ggufs
import huggingface_hub
import pytest
import tiny
from mock_hub import MockHub

from forerun.checkpoints.download import DownloadSpec, HubAccess
from forerun.checkpoints.hub import _note_cached_copy, fetch
from forerun.checkpoints.locate import locate
from forerun.checkpoints.stores.downloaded import downloads, remove

GENERATE = ("otter", "--temperature", "0", "--max-tokens", "5")


@pytest.fixture
def hub(tmp_path, llama):
    sharded = tiny.make_checkpoint(tmp_path / "sharded", shard="200KB")
    (sharded / "pytorch_model.bin").write_text("not needed")
    (sharded / "consolidated.safetensors").write_text("not needed")
    (sharded / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (sharded / "chat_template.json").write_text("{}")
    (sharded / "additional_chat_templates").mkdir()
    (sharded / "additional_chat_templates/tool_use.jinja").write_text("tools")
    other = tiny.copy_checkpoint(llama, tmp_path / "other", architectures=["MambaForCausalLM"])
    repositories = {"a/tiny": sharded, "a/other": other, "a/gguf": tmp_path / "gguf"}
    hub = MockHub(tmp_path, repositories | {"a/gated": "GatedRepo"})
    yield hub
    hub.stop()


def test_fetches_only_what_it_needs_and_then_loads_offline(hub, llm, tmp_path):
    expected = llm.generate("otter", tiny.greedy(5))[0].outputs[0].text + "\n"
    assert hub.forerun("generate", "a/tiny", *GENERATE).stdout == expected
    folder = tmp_path / "sharded"
    stored = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    assert stored - set(hub.downloaded) == {"pytorch_model.bin", "consolidated.safetensors"}
    hub.stop()
    assert hub.forerun("generate", "a/tiny", *GENERATE).stdout == expected
    # As if another program had downloaded it.
    elsewhere = str(tmp_path / "another cache")
    assert hub.forerun("generate", "a/tiny", *GENERATE, FORERUN_CACHE=elsewhere).stdout == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a/tiyn"], "neither a folder nor a model"),
        (["no spaces"], "neither a folder nor a model"),
        (["a/gated"], "is gated"),
        (["a/tiny", "--revision", "v9"], "no revision 'v9'"),
        (["a/other"], "MambaForCausalLM is not supported"),
    ],
)
def test_refusals_come_before_the_weights(hub, words, message):
    result = hub.forerun("generate", *words, *GENERATE)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]


@pytest.mark.parametrize("variables", [{}, {"HF_HUB_OFFLINE": "1"}])
def test_no_network(hub, variables):
    hub.stop()
    result = hub.forerun("generate", "a/tiny", *GENERATE, **variables)
    assert result.returncode == 1
    assert "cannot be reached" in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_download_that_breaks_off(hub):
    prelude = (
        "import huggingface_hub as hub; real = hub.hf_hub_download\n"
        "def download(repo, name, **options):\n"
        "    if '00002-of' in name: raise RuntimeError('CAS service error')\n"
        "    return real(repo, name, **options)\n"
        "hub.hf_hub_download = download"
    )
    result = hub.forerun("generate", "a/tiny", *GENERATE, prelude=prelude)
    assert result.returncode == 1 and "broke off" in result.stderr.splitlines()[-1]
    assert hub.forerun("generate", "a/tiny", *GENERATE).returncode == 0
    assert len(hub.downloaded) == len(set(hub.downloaded))


def test_disk_space_is_checked_first(hub):
    prelude = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=99e3)"
    result = hub.forerun("generate", "a/tiny", *GENERATE, prelude=prelude)
    assert "only 99.0 kB is free" in result.stderr
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]


def test_a_gguf_repository(llama, llm, tmp_path):
    (tmp_path / "repo" / "F32").mkdir(parents=True)
    ggufs.convert(llama, tmp_path / "repo" / "F32" / "tiny-F32.gguf", split_max_tensors=12)
    (tmp_path / "repo" / "tiny-Q4_K_M.gguf").write_text("not needed")
    hub = MockHub(tmp_path, {"a/gguf": tmp_path / "repo"})
    listing = hub.forerun("generate", "a/gguf:Q5_0", *GENERATE)
    assert "as in a/gguf:F32, from: F32, Q4_K_M" in listing.stderr
    expected = llm.generate("otter", tiny.greedy(5))[0].outputs[0].text + "\n"
    assert hub.forerun("generate", "a/gguf:f32", *GENERATE).stdout == expected
    assert hub.downloaded == [f"F32/tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.stop()
    for cache in ("cache", "another cache"):
        offline = hub.forerun("generate", "a/gguf:f32", *GENERATE, FORERUN_CACHE=tmp_path / cache)
        assert offline.stdout == expected


@pytest.mark.parametrize("has_ranges", [True, False])
def test_info_reads_only_the_headers_of_a_gguf_model(tmp_path, has_ranges):
    (tmp_path / "repo").mkdir()
    folder = tiny.make_checkpoint(
        tmp_path / "model", **tiny.FAMILIES["llama3"], intermediate_size=4096
    )
    ggufs.convert(folder, tmp_path / "repo" / "tiny-F32.gguf", split_max_tensors=12)
    hub, flags = MockHub(tmp_path, {"a/gguf": tmp_path / "repo"}), ["--json", "--max-model-len=99"]
    hub.has_ranges, prelude = (
        has_ranges,
        "import forerun.checkpoints.preview as p; p.FIRST_BYTES = 999",
    )
    told = hub.forerun("info", "a/gguf:F32", *flags, prelude=prelude)
    assert hub.range_bytes < 200_000 and not list(tmp_path.rglob("models--a--gguf/**/*.gguf"))
    assert (
        told.stdout == hub.forerun("info", min((tmp_path / "repo").iterdir()), *flags).stdout != ""
    )
    hub.stop()


def test_dummy_weights_are_not_downloaded(hub):
    assert hub.forerun("generate", "a/tiny", *GENERATE, "--load-format", "dummy").returncode == 0
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]


@pytest.fixture
def fetched(hub, tmp_path, empty_cache, monkeypatch):
    """Fetches from the mock in this process, which is quicker, and returns the files' names."""
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
    template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()

    def run(repo="a/tiny", weights=True):
        folder = fetch(DownloadSpec(repo, None, weights), HubAccess(tmp_path / "downloads", False))
        return {path.name for path in folder.glob("*.*")}

    yield run
    huggingface_hub.close_session()


@pytest.mark.parametrize(
    ("record_has", "failing"),
    [
        ({"rfilename"}, {"tree": 404}),
        ({"rfilename"}, {"tree": 501}),
        ({"rfilename"}, {"tree": 200}),
        (set(), {}),
        (set(), {"tree": 403}),
        (set(), {"record": 404}),
        (set(), {"record": 404, "tree": 404}),
        (set(), {"record": 200, "tree": 200}),
    ],
)
def test_a_mirror_that_serves_a_part_of_the_api(hub, fetched, tmp_path, record_has, failing):
    hub.record_has, hub.failing = record_has, failing
    stored = {path.name for path in (tmp_path / "sharded").glob("*.*")}
    assert stored - fetched() == {"pytorch_model.bin", "consolidated.safetensors"}


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "log in|HTTP 401"), (403, "HTTP 403"), (404, "HTTP 404"), (200, "a login page")],
)
def test_a_cached_copy_outlasts_a_refusal(hub, fetched, empty_cache, caplog, status, message):
    _note_cached_copy.cache_clear()
    names = fetched()
    shutil.rmtree(empty_cache)  # as if another program had downloaded it
    hub.failing = dict.fromkeys(["record", "tree", "resolve"], status)
    assert fetched() == names and "the cached copy is used" in caplog.text
    with pytest.raises((ValueError, ConnectionError), match=message):
        fetched("a/other")


@pytest.mark.parametrize(
    ("name", "weights"), [("chat_template.jinja", False), ("model.safetensors.index.json", True)]
)
def test_a_part_of_a_download_is_no_cached_copy(hub, fetched, name, weights):
    hub.failing = {name: 403}
    with pytest.raises((ValueError, ConnectionError)):
        fetched(weights=weights)


def test_older_forms_of_tokenizer_and_weights(hub, fetched, tmp_path):
    names = {"config.json", "vocab.json", "merges.txt", "added_tokens.json"}
    names |= {"special_tokens_map.json", "pytorch_model-00001-of-00001.bin"}
    shutil.rmtree(folder := tmp_path / "other")
    folder.mkdir()
    for name in names:
        (folder / name).write_text(name)
    index = folder / "pytorch_model.bin.index.json"
    index.write_text('{"weight_map": {"a": "pytorch_model-00001-of-00001.bin"}}')
    assert fetched("a/other") == {*names, index.name}


@pytest.fixture
def located(fetched, tmp_path):
    """Puts GGUF files in a/gguf, and returns a function that finds the path that a name means."""
    (tmp_path / "gguf" / "big").mkdir(parents=True)
    for name in "m-Q4_K_M", "m-Q8_0", "mtp-m-Q8_0", "big/m-F16":
        (tmp_path / "gguf" / f"{name}.gguf").write_text(name)
    access = HubAccess(tmp_path / "downloads", False)
    return lambda name, revision=None: locate(name, revision, weights=True, access=access)


def test_names_tags_and_links(hub, located):
    for name, file in {
        "a/gguf": "m-Q4_K_M",
        "a/gguf:q8_0": "m-Q8_0",
        "a/gguf:big/m-F16": "big/m-F16",
        "hf.co/a/gguf:Q8_0": "m-Q8_0",
        "hf.co/a/gguf:latest": "m-Q4_K_M",
        "https://huggingface.co/a/gguf/": "m-Q4_K_M",
        "https://huggingface.co/a/gguf/resolve/main/big/m-F16.gguf?download=true": "big/m-F16",
        "https://huggingface.co/a/gguf/blob/main/mtp-m-Q8_0.gguf": "mtp-m-Q8_0",
    }.items():
        assert located(name).read_text() == file
    assert located("https://huggingface.co/a/tiny/tree/main") == located("a/tiny")
    for name, message in {
        "https://huggingface.co/a/tiny/tree/v9": "no revision 'v9'",
        "https://huggingface.co/a/gguf/tree/main/big": "as a/gguf:TAG",
        "https://models.example/a/tiny": "Give an id",
    }.items():
        with pytest.raises(ValueError, match=message):
            located(name)


def test_a_download_outlasts_a_new_commit(hub, located, tmp_path, empty_cache, caplog):
    first = located("a/gguf:Q4_K_M")
    assert located("a/gguf") == first
    hub.commit = "d" * 40
    (tmp_path / "gguf" / "m-Q4_K_M.gguf").write_text("made anew")
    second = located("a/gguf:Q8_0")
    assert located("a/gguf:Q4_K_M") == located("a/gguf") == first
    assert hub.downloaded == [first.name, second.name]

    hub.failing = dict.fromkeys(["record", "tree", "resolve"], 403)
    shutil.move(empty_cache, tmp_path / "aside")  # as if another program had downloaded them
    assert (located("a/gguf:Q4_K_M"), located("a/gguf:Q8_0")) == (first, second)
    assert "as it was at commit ccccccc" in caplog.text
    with pytest.raises(ValueError, match="no revision 'v1'"):
        located("a/gguf:Q4_K_M", "v1")

    shutil.move(tmp_path / "aside", empty_cache)
    hub.failing = {}
    huggingface_hub.hf_hub_download("a/gguf", first.name, cache_dir=tmp_path / "downloads")
    assert located("a/gguf:Q4_K_M").read_text() == "made anew"


def test_rm_takes_only_what_forerun_downloads(located, tmp_path):
    cache, snapshot = tmp_path / "downloads", located("a/tiny")
    huggingface_hub.hf_hub_download("a/tiny", "consolidated.safetensors", cache_dir=cache)
    (snapshot / "notes.txt").write_text("mine")
    (tmp_path / "own.json").write_text("{}")
    (snapshot / "tokenizer_config.json").unlink()
    (snapshot / "tokenizer_config.json").symlink_to(tmp_path / "own.json")
    assert remove(cache, "a/tiny").others == 2 and not downloads(cache)
    assert {path.name: path.read_text() for path in snapshot.glob("*.*")} == {
        "consolidated.safetensors": "not needed",
        "notes.txt": "mine",
    }
    assert (tmp_path / "own.json").exists()
    assert sum(path.stat().st_size for path in cache.glob("*/blobs/*")) < 1000


def test_an_unfinished_download_is_listed_and_removed(located, tmp_path):
    cache, file = tmp_path / "downloads", located("a/gguf:Q8_0")
    (file.parents[2] / "blobs" / "abc.1234.incomplete").write_bytes(bytes(5000))
    found = [(each.name, each.size, each.is_unfinished) for each in downloads(cache)]
    assert found == [("a/gguf", 5000, True), ("a/gguf:Q8_0", 6, False)]
    assert remove(cache, "a/gguf").freed == 5000 and file.exists()
    assert remove(cache, "a/gguf:Q8_0").freed == 6 and not list(cache.glob("models--*"))


def test_a_socks_proxy(hub):
    with hub.socks_proxy() as (url, connections):
        assert hub.forerun("info", "a/tiny", ALL_PROXY=url).returncode == 0
    assert len(connections) > len(hub.downloaded) > 0


@pytest.mark.parametrize(
    "flags", [["--draft-model", "a/draft"], ["--draft-model", "a/head", "--tp", "2"]]
)
def test_every_part_takes_the_token_and_the_folder(llama, llm, tmp_path, flags):
    head = tiny.make_speculator(tmp_path / "head")
    hub = MockHub(tmp_path, {"a/model": llama, "a/words": llama, "a/draft": llama, "a/head": head})
    hub.token = "hf_made_up"
    words = ["generate", "a/model", *GENERATE, "--tokenizer", "a/words", *flags]
    result = hub.forerun(*words, "--hf-token", hub.token, "--download-dir", tmp_path / "own")
    hub.stop()
    assert result.stdout == llm.generate("otter", tiny.greedy(5))[0].outputs[0].text + "\n"
    assert len(list(tmp_path.glob("own/models--*"))) == 3
    assert not list(tmp_path.glob("hub/**/models--*")) and hub.token not in result.stderr


def test_pull_list_and_rm(llama, tmp_path):
    (tmp_path / "files").mkdir()
    for tag in "F32", "Q8_0":
        ggufs.convert(llama, tmp_path / f"files/m-{tag}.gguf")
    other = tiny.copy_checkpoint(llama, tmp_path / "other", architectures=["MambaForCausalLM"])
    hub = MockHub(tmp_path, {"a/tiny": llama, "a/other": other, "a/files": tmp_path / "files"})
    for name in "a/tiny", "a/files:F32", "a/files:Q8_0":
        assert Path(hub.forerun("pull", name).stdout.strip()).exists()
    assert "MambaForCausalLM" in hub.forerun("pull", "a/other").stderr
    hub.stop()

    def listed():
        return [line.split()[-1] for line in hub.forerun("list").stdout.splitlines()]

    assert listed() == ["a/files:F32", "a/files:Q8_0", "a/tiny"]
    assert hub.forerun("generate", "a/tiny", *GENERATE).returncode == 0
    assert "tiny" in hub.forerun("cache").stdout
    assert "no downloaded model" in hub.forerun("rm", str(llama)).stderr and llama.exists()
    assert all(hub.forerun("rm", name).returncode for name in ("a/files", "a/files:0"))
    assert hub.forerun("rm", "a/tiny", "a/files:F32").returncode == 0
    assert listed() == ["a/files:Q8_0"] and "tiny" not in hub.forerun("cache").stdout
