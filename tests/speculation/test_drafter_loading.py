"""Drafters are found from their files, and those that do not fit are refused by name."""

import json
import shutil

import drafters
import gguf
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from tiny import answers, greedy, ids, metrics_of

from forerun import LLM
from forerun.errors import ModelError
from forerun.export.gguf_file import write_gguf
from forerun.llm import engine_of
from forerun.runner.model import Model
from forerun.speculation.picking import Picker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = ids(tiny.random_tokens(20))
PINNED = {"adaptive": False, "num_speculative_tokens": 2}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    last = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    folder = tiny.make_checkpoint(tmp_path_factory.mktemp("qwen"), **tiny.QWEN3_5 | last)
    drafters.QwenMtp(folder)
    return folder


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    for kind in (drafters.Eagle3, drafters.DFlash, drafters.DSpark):
        kind(llama, folder / kind.__name__)
    return folder


def first_logits(llm):
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Picker, "extend", lambda *call: found.append(call[2]))
        llm.generate(PROMPT, greedy(5))
    return found[0]


def with_nextn(folder, path, has_trunk=True):
    """Appends the MTP layer to a GGUF file, as llama.cpp's converter does."""
    write_gguf(Model.to_generate(folder), "float32", {}, path.with_suffix(""), 2)
    reader, writer = gguf.GGUFReader(path.with_suffix("")), gguf.GGUFWriter(path, "qwen35")
    for key, field in reader.fields.items():
        if key.startswith("qwen35."):
            value = field.contents()
            value = [*value, False] if key.endswith("recurrent_layers") else value
            writer.add_key_value(key, 4 if key.endswith("block_count") else value, *field.types)
    writer.add_uint32("qwen35.nextn_predict_layers", 1)
    for tensor in reader.tensors:
        if has_trunk or not tensor.name.startswith("blk."):
            writer.add_tensor(tensor.name, np.array(tensor.data))
    theirs = {"fc": "eh_proj", "norm": "shared_head_norm"}
    theirs |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 4)
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        if name.startswith("mtp."):
            own = names.get_name(name.replace("mtp.layers.0", "model.layers.3"), [".weight"])
            own = own or f"blk.3.nextn.{theirs[name.split('.')[1]]}.weight"
            writer.add_tensor(own, tensor.numpy() + ("norm" in name))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def test_mtp_from_gguf_and_from_a_file_of_its_own(qwen, tmp_path, caplog):
    config = PINNED | {"quantization": "none"}
    expected = first_logits(LLM(qwen, speculative_config=config | {"method": "mtp"}))
    whole = with_nextn(qwen, tmp_path / "whole.gguf")
    alone = with_nextn(qwen, tmp_path / "mtp-alone.gguf", has_trunk=False)
    for model, own in [(whole, {"method": "mtp"}), (tmp_path / "whole", {"model": alone})]:
        llm = LLM(model, tokenizer=qwen, speculative_config=config | own)
        assert tiny.distance(first_logits(llm), expected) < 1e-3
    assert not caplog.text
    with pytest.raises(ModelError, match="whole has no MTP layer"):
        LLM(tmp_path / "whole", tokenizer=qwen, speculative_config={"method": "mtp"})
    deeper = tiny.copy_checkpoint(qwen, tmp_path / "deeper", ["layer_types"], num_hidden_layers=4)
    with pytest.raises(ModelError, match=r"a depth of 4, but .* has 3"):
        LLM(qwen, speculative_config={"method": "mtp", "model": deeper})


def test_auto_takes_the_layer_with_suffix_drafts_where_it_can(qwen, llama, tmp_path, caplog):
    def kinds(model, **options):
        drafter = engine_of(LLM(model, speculative_config={}, **options))._speculation.coordinator
        return [type(each.proposer).__name__ for each in drafter.sources]

    assert kinds(qwen, quantization="q4_0") == ["SuffixProposer", "ChainProposer"]
    assert kinds(llama) == ["SuffixProposer"] and not caplog.text
    assert kinds(qwen, backend="eager") == ["SuffixProposer"]
    broken = tiny.copy_checkpoint(qwen, tmp_path / "broken")
    drafters.add_tensors(broken, {"mtp.norm.weight": torch.ones(3)})
    assert kinds(broken) == ["SuffixProposer"] and "mtp.norm.weight has the shape" in caplog.text
    drafters.add_tensors(broken, {"mtp.norm.weight": torch.full([72], torch.nan)})
    assert kinds(broken) == ["SuffixProposer"]
    with pytest.raises(ModelError, match=r"LlamaForCausalLM, for which no MTP layer is supported"):
        LLM(llama, speculative_config={"method": "mtp"})


def test_a_drafter_whose_drafts_never_come_true_is_reported(qwen, caplog):
    llm = LLM(qwen, speculative_config=PINNED | {"method": "mtp"})
    llm.generate(PROMPT, greedy(200))
    assert caplog.text.count("none of the drafter's first 20 drafts was right") == 1


def test_a_dear_drafter_skips_the_start_of_a_long_prompt(qwen):
    llm = LLM(qwen, speculative_config={"method": "mtp"}, max_num_batched_tokens=64)
    backend, steps = tiny.runner_of(llm).backend, []
    run, backend.run = backend.run, lambda step: steps.append(bool(step.layers)) or run(step)
    prompt = ids(tiny.random_tokens(640))
    assert answers(llm.generate(prompt, greedy(2))) == answers(
        LLM(qwen).generate(prompt, greedy(2))
    )
    assert steps == [False] * 11
    llm.reset_prefix_cache(), steps.clear(), llm.generate(prompt, greedy(9))
    assert steps[:11] == [False] * 9 + [True] * 2


def test_ranks_and_int8_caches(qwen):
    config = PINNED | {"method": "mtp"}
    alone = first_logits(LLM(qwen, speculative_config=config))
    for options in ({"tensor_parallel_size": 2}, {"kv_cache_dtype": "int8"}):
        with LLM(qwen, speculative_config=config, **options) as llm:
            assert tiny.distance(first_logits(llm), alone) < 0.05


def test_the_drafters_cache_counts_against_the_budget(llama, made):
    options = {"kv_cache_memory_bytes": 1 << 20, "max_model_len": 64}
    plain, drafting = (
        tiny.runner_of(LLM(llama, speculative_config=config, **options)).pools[0].num_pages
        for config in (None, {"model": made / "DFlash"})
    )
    assert (plain, drafting) == (128, 64)  # Each has two layers of the same size.


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("Eagle3", {"target_hidden_size": 80}, "a hidden size of 80, but .* has 72"),
        ("Eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1, 9]}, "layer 9, but .* has 2 layers"),
        ("Eagle3", {"eagle_aux_hidden_state_layer_ids": "all"}, "must be a list of layers"),
        ("Eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1]}, r"fc.weight has the shape"),
        ("Eagle3", {"draft_vocab_size": 100}, "lm_head.weight has the shape"),
        (
            "Eagle3",
            {"speculators_config": {"verifier": {"architectures": ["Qwen3ForCausalLM"]}}},
            "is for Qwen3ForCausalLM, but .* is a LlamaForCausalLM",
        ),
        ("DFlash", {"hidden_size": 96}, "a hidden size of 96, but .* has 72"),
        ("DFlash", {"hidden_size": 96, "target_hidden_size": 72}, "a hidden size of 96, but"),
        ("DFlash", {"vocab_size": 400}, "a vocabulary of 400, but .* has 333"),
        ("DFlash", {"num_target_layers": 36}, "a depth of 36, but .* has 2"),
        ("DFlash", {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id is missing"),
        ("DFlash", {"block_size": 1}, "block_size must be"),
        ("DFlash", {"conv_kernel_size": 2}, "conv_kernel_size=2 is not supported"),
        ("DSpark", {"markov_head_type": "rnn"}, "markov_head_type='rnn' is not supported"),
    ],
)
def test_a_drafter_that_does_not_fit(llama, made, tmp_path, kind, changes, message):
    folder = tiny.copy_checkpoint(made / kind, tmp_path / "changed", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(llama, speculative_config={"model": folder})


def test_the_first_published_layout_of_eagle3(tmp_path):
    """It names a plain Llama, perhaps of the target's depth, and its weights are pickled."""
    target, own = tiny.make_checkpoint(tmp_path / "target", num_hidden_layers=6), tmp_path / "own"
    drafters.Eagle3(target, own, (2, 3, 3), own={})
    changes = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 6}
    first = tiny.copy_checkpoint(own, tmp_path / "first", **changes)
    torch.save(safetensors.torch.load_file(own / "model.safetensors"), first / "pytorch_model.bin")
    (first / "model.safetensors").unlink()
    ours, theirs = (
        first_logits(LLM(target, speculative_config=PINNED | {"model": at, "quantization": name}))
        for at, name in ((own, "none"), (first, "fp8"))
    )
    assert tiny.same_bits(ours, theirs)


def test_a_fault_in_reading_states_only_ends_the_drafts(qwen, caplog, monkeypatch):
    monkeypatch.setattr("forerun.speculation.drafters.cache.DrafterCache.read", lambda *_: 1 / 0)
    found = LLM(qwen, speculative_config=PINNED).generate(PROMPT, greedy(9))
    assert answers(found) == answers(LLM(qwen).generate(PROMPT, greedy(9)))
    assert caplog.text.count("ChainProposer failed") == 1


def test_a_wrong_method_or_map_of_ids(llama, made, tmp_path):
    with pytest.raises(ValueError, match="is for the method dflash, and not for eagle3"):
        LLM(llama, speculative_config={"model": made / "DSpark", "method": "eagle3"})
    shutil.copytree(made / "Eagle3", tmp_path / "own")
    drafters.add_tensors(tmp_path / "own", {"d2t": torch.full([200], 134)})
    with pytest.raises(ModelError, match="d2t must lead from 200 rows to ids below 333"):
        LLM(llama, speculative_config={"model": tmp_path / "own"})


@pytest.mark.parametrize("name", ["qwen3-8b-eagle3", "qwen3-8b-dflash", "qwen3-8b-dspark"])
def test_published_configs_run(name, tmp_path):
    """Both models are made narrow, and get random weights."""
    config = json.loads(tiny.public_data(f"configs/specforge--{name}.json").read_text())
    config |= {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "layer_types": None}
    drafters.save(tmp_path / "drafter", {}, config)
    target = config | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36}
    drafters.save(tmp_path / "target", {}, target)
    own = PINNED | {"model": tmp_path / "drafter"}
    llm = LLM(tmp_path / "target", load_format="dummy", speculative_config=own, max_model_len=64)
    llm.generate(PROMPT, greedy(4))
    assert metrics_of(llm)["spec_decode_num_draft_tokens"]
