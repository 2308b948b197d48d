import ggufs
import pytest
import tiny
from mock_hub import MockHub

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
    hub = MockHub(tmp_path, {"a/tiny": sharded, "a/other": other, "a/gated": "GatedRepo"})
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
    listing = hub.forerun("generate", "a/gguf", *GENERATE)
    assert "as in a/gguf:F32, from: F32, Q4_K_M" in listing.stderr
    expected = llm.generate("otter", tiny.greedy(5))[0].outputs[0].text + "\n"
    assert hub.forerun("generate", "a/gguf:f32", *GENERATE).stdout == expected
    assert hub.downloaded == [f"F32/tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.stop()
    for cache in ("cache", "another cache"):
        offline = hub.forerun("generate", "a/gguf:f32", *GENERATE, FORERUN_CACHE=tmp_path / cache)
        assert offline.stdout == expected


def test_dummy_weights_are_not_downloaded(hub):
    assert hub.forerun("generate", "a/tiny", *GENERATE, "--load-format", "dummy").returncode == 0
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]
