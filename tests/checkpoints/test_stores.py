"""Models that lie in Ollama's store and in LM Studio's folder, and the names that find them."""

import json
import shutil

import ggufs
import pytest
import stores
import tiny

from forerun import LLM, SamplingParams, machine
from forerun.chat.conversation import Conversation
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.gguf.choices import choose_in_repository
from forerun.checkpoints.locate import locate
from forerun.checkpoints.stores import catalog
from forerun.checkpoints.stores.outline import outline_of
from forerun.cli import choosing
from forerun.cli.main import main
from forerun.errors import ModelError
from forerun.llm import engine_of

GO = "{{ range .Messages }}[{{ .Role }}]{{ .Content }}{{ end }}[assistant]"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def weights(llama, tmp_path_factory):
    return ggufs.convert(llama, tmp_path_factory.mktemp("gguf") / "m.gguf")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr("forerun.checkpoints.stores.ollama.SERVICE_STORES", ())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


@pytest.fixture
def store(home):
    return home / ".ollama/models"


def names():
    return [each.name for each in catalog.on_this_machine(HubAccess())]


def test_every_store_is_listed_and_each_name_runs_where_it_lies(
    home, store, weights, llama, capsys
):
    for name in ("otter/latest", "otter/1b", "hf.co/Heron/Tiny-GGUF/Q8_0"):
        stores.in_ollama(store, name, weights)
    stores.in_ollama(store, "registry.ollama.ai/ann/own/v1", weights)
    stores.in_ollama(store, "big/cloud", None, {"remote_host": "https://example.com"})
    (store / "manifests/registry.ollama.ai/library/otter/.DS_Store").write_bytes(b"\0\1")
    (store / "manifests/registry.ollama.ai/library/otter/notes").write_text("[]")
    studio = home / ".lmstudio/models/pub"
    (studio / "Duo-GGUF").mkdir(parents=True)
    for name in ("Duo-Q8_0.gguf", "Duo-Q4_K_M.gguf", "mmproj-Duo-F16.gguf"):
        shutil.copy(weights, studio / "Duo-GGUF" / name)
    shutil.copytree(llama, studio / "Plain")
    before = stores.snapshot(store) | stores.snapshot(studio)
    assert sorted(names()) == [
        "ann/own:v1", "hf.co/Heron/Tiny-GGUF:Q8_0", "otter:1b", "otter:latest",
        "pub/Duo-GGUF:Q4_K_M", "pub/Duo-GGUF:Q8_0", "pub/Plain",
    ]  # fmt: skip
    for name in [*names(), "otter", "OTTER:1B", "library/otter", "hf.co/pub/duo-gguf:q8_0"]:
        assert locate(name, None, weights=True).is_relative_to(home)
    assert locate("pub/Duo-GGUF", None, weights=True).name == "Duo-Q4_K_M.gguf"
    expected = tiny.answers(LLM(weights).generate("a", tiny.greedy(5)))
    for name in ("otter", "pub/Duo-GGUF:Q8_0"):
        assert tiny.answers(LLM(name).generate("a", tiny.greedy(5))) == expected
    assert main(["list"]) == 0 and "otter:1b  (in Ollama)" in capsys.readouterr().out
    assert main(["rm", "otter"]) == main(["rm", "pub/Plain"]) == 1
    assert "belongs to LM Studio" in capsys.readouterr().err
    assert stores.snapshot(store) | stores.snapshot(studio) == before


def test_the_stores_may_lie_elsewhere(home, weights, monkeypatch):
    stores.in_ollama(home / "a b", "otter/latest", weights)
    monkeypatch.setenv("OLLAMA_MODELS", f'"{home / "a b"}"')
    (home / "studio").mkdir()
    (home / ".lmstudio-home-pointer").write_text(f"{home / 'studio'}\r\n")
    (home / "studio/settings.json").write_text(json.dumps({"downloadsFolder": str(home / "d")}))
    (home / "d/pub/One").mkdir(parents=True)
    shutil.copy(weights, home / "d/pub/One/One-Q4_0.gguf")
    assert names() == ["otter:latest", "pub/One:Q4_0"]


def test_a_modelfile_holds_in_a_chat(store, weights, capsys):
    earlier = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    params = {"temperature": 0, "num_predict": 3, "stop": ["<s>", "zzz"], "repeat_penalty": 1.3}
    params |= {"num_ctx": 2048, "mirostat": 0}
    layers = {"template": GO, "system": "Be brief.", "messages": earlier, "params": params}
    stores.in_ollama(store, "otter/latest", weights, license="MIT", **layers)
    llm = LLM("otter")
    (result,) = llm.chat(HI)
    assert result.prompt == "[system]Be brief.[user]Who?[assistant]Me.[user]Hi[assistant]"
    own = llm.chat([{"role": "system", "content": "Mine."}, *HI])[0].prompt
    assert own.startswith("[system]Mine.[user]Who?") and "brief" not in own
    defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.top_k, defaults.max_tokens) == (0, 40, 3)
    assert (defaults.repetition_penalty, defaults.repeat_last_n) == (1.3, 64)
    assert defaults.stop == ["<s>", "zzz"]
    assert llm.get_tokenizer().convert_tokens_to_ids("<s>") in engine_of(llm).inputs.eos_tokens
    assert main(["generate", "otter", "Hi", "--chat"]) == 0
    assert capsys.readouterr().out.strip() == result.outputs[0].text.strip()
    assert LLM("otter", generation_config="vllm").get_default_sampling_params().top_k == 0


def test_a_context_keeps_its_bos_and_the_system_message(store, weights, tmp_path):
    keys, tensors = ggufs.contents(weights)
    keys |= {"tokenizer.ggml.add_bos_token": True, "forerun.exact_tokenizer": True}
    own = ggufs.write(tmp_path / "bos.gguf", keys, tensors)
    stores.in_ollama(store, "otter/latest", own, template=GO, system="Be brief.")
    engine, context = engine_of(LLM("otter", max_model_len=256)), [7, 8]
    for _ in range(12):
        prompt = engine.chat_inputs.prompt(Conversation(HI, context=context, may_shorten=True))
        context, bos = prompt.tokens, engine.tokenizer.bos_token_id
        assert context[0] == bos and context.count(bos) == 1 and len(context) <= 192
        assert engine.tokenizer.decode(context).endswith("Be brief.[user]Hi[assistant]")


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"adapter": "x"}, "a layer 'adapter'"),
        ({"params": {"typical_p": 0.5}}, "typical_p"),
        ({"params": "[1]"}, "params of Ollama's otter:latest are damaged"),
        ({"template": "{{ if }}"}, "the template of otter:latest"),
    ],
)
def test_what_would_change_an_answer_is_refused_by_name(store, weights, layers, cause):
    stores.in_ollama(store, "otter/latest", weights, **layers)
    with pytest.raises(ModelError, match=cause):
        LLM("otter")


def test_a_manifest_leads_only_to_blobs(store, weights):
    path = stores.in_ollama(store, "otter/latest", weights)
    manifest = json.loads(path.read_text())
    (store / "blobs" / manifest["layers"][0]["digest"].replace(":", "-")).unlink()
    with pytest.raises(ModelError, match="pull it again"):
        LLM("otter")
    manifest["layers"][0]["digest"] = "../../m.gguf"
    path.write_text(json.dumps(manifest))
    with pytest.raises(ModelError, match="no hash"):
        LLM("otter")
    assert not names()


def test_a_mistyped_name_gets_the_nearest(store, weights):
    for name in ("gemma4/e4b", "llama3.2/3b", "hf.co/Owner/SmolLM2-135M-GGUF/Q8_0"):
        stores.in_ollama(store, name, weights)
    for typed, meant in {
        "gema4:e4b": "gemma4:e4b",
        "llama3.2": "llama3.2:3b",
        "smollm2": "hf",
    }.items():
        with pytest.raises(ConnectionError, match=f"Did you mean {meant}"):
            LLM(typed)
    with pytest.raises(ConnectionError, match="ollama pull"):
        LLM("zebra:7b")


def test_no_tag_takes_a_sound_quantization_that_fits():
    sizes = {"BF16": 16, "IQ1_S": 1, "Q2_K": 3, "Q3_K_M": 4, "Q4_K_M": 5, "Q6_K": 7, "Q8_0": 8}

    def chosen(room, *absent):
        files = {f"m-{tag}.gguf": size for tag, size in sizes.items() if tag not in absent}
        (name,) = choose_in_repository("r", list(files), "", lambda p: files[p[0]] <= room)
        return name[2:-5]

    assert [chosen(room) for room in (99, 4, 3, 1)] == ["Q4_K_M", "Q3_K_M", "Q2_K", "Q4_K_M"]
    assert (chosen(99, "Q4_K_M"), chosen(99, "Q4_K_M", "Q8_0")) == ("Q8_0", "Q6_K")


def test_plain_weights_are_quantized_only_if_they_overfill_the_machine(llama, monkeypatch):
    def format_with(room):
        monkeypatch.setattr(machine, "room_for_weights", lambda: room)
        return engine_of(LLM(llama, quantization="fit")).model.format_name

    size = engine_of(LLM(llama)).model.layout.size
    assert [format_with(each) for each in (size, size // 2, 1)] == ["float32", "q8_0", "q4_0"]


def test_run_alone_offers_what_suits_the_machine(store, weights, monkeypatch, capsys):
    stores.in_ollama(store, "otter/latest", weights)
    monkeypatch.setattr(choosing, "room_for_weights", lambda: 6e9)
    offered = choosing.offers(HubAccess())
    assert offered[0].name == "otter:latest" and len(offered) == 4
    assert all(each.size <= 6e9 for each in offered)
    assert main(["run"]) == 1 and "otter:latest" in capsys.readouterr().err
    typed = iter(["", "9", "1"])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: next(typed))
    assert choosing.choose_model() == "otter:latest"


def test_an_outline_survives_any_cut_of_a_header(weights, tmp_path):
    data = weights.read_bytes()
    assert outline_of(weights)[:2] == ("gguf", "llama") and not outline_of(weights).fault
    for size in range(0, 200, 7):
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        assert outline_of(tmp_path / "cut.gguf").fault


def test_penalties_count_only_the_last_tokens(llm):
    """Each token is checked against llama.cpp's rule, on transformers' logits."""
    prompt, last, fields = tiny.random_tokens(9), 4, {"temperature": 0, "max_tokens": 24}
    penalties = {"repetition_penalty": 3, "presence_penalty": 1, "frequency_penalty": 0.5}
    params = SamplingParams(repeat_last_n=last, ignore_eos=True, **fields, **penalties)
    tokens = prompt + llm.generate(tiny.ids(prompt), params)[0].outputs[0].token_ids
    rows = tiny.reference_logits(engine_of(llm).model.checkpoint.path, tokens)
    for end in range(len(prompt), len(tokens)):
        logits, seen = rows[end - 1].copy(), tokens[end - last : end]
        for token in set(seen):
            logits[token] *= 1 / 3 if logits[token] > 0 else 3
            logits[token] -= 1 + 0.5 * seen.count(token)
        assert logits.argmax() == tokens[end]
