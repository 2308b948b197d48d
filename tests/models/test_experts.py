"""Mixtures of experts against transformers, from each kind of file, on each backend."""

import json
import re

import gguf
import ggufs
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scripted import Oracle
from tiny import EXPERT_FAMILIES, answers, greedy, ids, logits_of, same_bits, worst_row

from forerun import LLM, SamplingParams, machine
from forerun.backends.backend import BackendConfig
from forerun.backends.cpu import CpuBackend
from forerun.backends.step import Span, Step
from forerun.cli.main import main
from forerun.evaluation.reference import Reference
from forerun.graph.graph import Graph
from forerun.graph.ops.experts import Route
from forerun.graph.ops.rows import Input
from forerun.runner.model import Model

TOKENS = tiny.random_tokens(150)
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folders = {}

    def folder(name):
        if name not in folders:
            place = tmp_path_factory.mktemp(name)
            folders[name] = tiny.make_checkpoint(place, **EXPERT_FAMILIES[name])
        return folders[name]

    return folder


def with_tensors(source, target, change, **settings):
    tiny.copy_checkpoint(source, target, **settings)
    tensors = change(safetensors.torch.load_file(source / WEIGHTS))
    safetensors.torch.save_file({n: t.contiguous() for n, t in tensors.items()}, target / WEIGHTS)
    return target


@pytest.mark.parametrize("name", EXPERT_FAMILIES)
def test_logits_match_transformers(made, name, tmp_path):
    folder = made(name)
    with tiny.HalfCache():  # granitemoeshared's scale of 1 makes that rounding show.
        expected = tiny.reference_logits(folder, TOKENS)
    found, rows = logits_of(LLM(folder), TOKENS), tiny.decided_rows(folder, TOKENS)
    assert rows.mean() > 0.95
    assert worst_row(found, expected, rows) < 5e-3
    on_pytorch = {"backend": "eager", "device": "cpu", "compilation_config": {"custom_ops": "none"}}
    for options in ({"backend": "eager"}, on_pytorch, {"backend": "toychip"}):
        assert worst_row(logits_of(LLM(folder, **options), TOKENS), expected, rows) < 5e-3
    assert same_bits(logits_of(LLM(folder, enforce_eager=True), TOKENS), found)

    in_memory = with_tensors(
        folder, tmp_path / "fused", lambda _: tiny.reference_model(folder).state_dict()
    )
    assert same_bits(logits_of(LLM(in_memory), TOKENS), found)
    converted = ggufs.convert(folder, tmp_path / "m.gguf")
    assert worst_row(logits_of(LLM(converted), TOKENS), expected, rows) < 5e-3
    rebuilt = Reference(tiny.runner_of(LLM(converted)))  # as `forerun compare` gets it
    rebuilt.model.set_experts_implementation("eager")
    assert worst_row(rebuilt.logits(TOKENS), tiny.reference_logits(folder, TOKENS), rows) < 1e-3


@pytest.mark.parametrize(
    "settings", [{"norm_topk_prob": False}, {"decoder_sparse_step": 2, "mlp_only_layers": []}]
)
def test_qwens_other_settings(tmp_path, settings):
    folder = tiny.make_checkpoint(tmp_path, **EXPERT_FAMILIES["qwen3_moe"] | settings)
    assert worst_row(logits_of(LLM(folder), TOKENS), tiny.reference_logits(folder, TOKENS)) < 5e-3


@pytest.mark.parametrize("name", EXPERT_FAMILIES)
def test_quantize_writes_the_weights_that_run(name, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.in_round_sizes(name))
    assert main(["quantize", str(folder), "-q", "q4_0", "-o", str(tmp_path / "m.gguf")]) == 0
    found = logits_of(LLM(tmp_path / "m.gguf"), TOKENS)
    assert worst_row(found, logits_of(LLM(folder, quantization="q4_0"), TOKENS)) < 0.02
    kinds = {
        each.name: each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors
    }
    assert (kinds["blk.0.ffn_gate_inp.weight"], kinds["blk.0.ffn_up_exps.weight"]) == (
        "F32",
        "Q4_0",
    )


def test_a_gguf_file_may_fuse_gate_and_up(made, tmp_path):
    def fuse(writer):
        for layer in (0, 2):
            parts = [
                writer.tensors[0].pop(f"blk.{layer}.ffn_{n}_exps.weight") for n in ("gate", "up")
            ]
            both = np.concatenate([part.tensor for part in parts], axis=1)
            writer.add_tensor(f"blk.{layer}.ffn_gate_up_exps.weight", both)

    paths = (
        ggufs.convert(made("qwen3_moe"), tmp_path / str(n), edit=e)
        for n, e in enumerate([None, fuse])
    )
    assert same_bits(*(logits_of(LLM(path), TOKENS) for path in paths))


def test_mxfp4_runs_in_its_own_bytes(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = tiny.make_checkpoint(tmp_path / "made", **tiny.in_round_sizes("gpt_oss"))
    packed, unpacked, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, tensor in safetensors.torch.load_file(source / WEIGHTS).items():
        packed[name] = unpacked[name] = tensor
        if tensor.ndim == 3:
            shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(115, 119, shape, generator=generator, dtype=torch.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            del packed[name]
    expected = logits_of(
        LLM(with_tensors(source, tmp_path / "floats", lambda _: unpacked), backend="eager"), TOKENS
    )
    folder = with_tensors(
        source, tmp_path / "mxfp4", lambda _: packed, quantization_config={"quant_method": "mxfp4"}
    )
    assert worst_row(logits_of(LLM(folder, backend="eager"), TOKENS), expected) < 1e-5
    llm = LLM(folder)
    tiny.assert_near_though_rounded(
        logits_of(llm, TOKENS), expected, tmp_path / "floats", TOKENS, 0.06
    )
    stored = sum(each.numel() for each in packed.values() if each.dtype == torch.uint8)
    assert tiny.runner_of(llm).model.expert_bytes == stored

    assert main(["quantize", str(folder), "-q", "q8_0", "-o", str(tmp_path / "m.gguf")]) == 0
    down = next(
        t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors if "0.ffn_down_exps.w" in t.name
    )
    theirs = unpacked["model.layers.0.mlp.experts.down_proj"].transpose(1, 2)
    assert np.array_equal(gguf.dequantize(down.data, gguf.GGMLQuantizationType.MXFP4), theirs)


def test_gpt_oss_does_not_stop_between_its_messages(made, tmp_path):
    def harmony(writer):
        tokens = writer.kv_data[0]["tokenizer.ggml.tokens"].value
        tokens[-3:] = "<|end|>", "<|return|>", "<|call|>"

    path = ggufs.convert(made("gpt_oss"), tmp_path / "m.gguf", edit=harmony)
    assert Model.to_generate(path).eos_tokens(None) == [tiny.EOS, 331, 332]


@given(
    st.lists(st.sampled_from([0, 0.5, -3, 70, np.nan, np.inf, -np.inf]), min_size=1, max_size=40),
    st.data(),
)
def test_routes_are_valid_and_ties_go_to_the_lowest_id(scores, data):
    count, scores = data.draw(st.integers(1, len(scores))), np.float32([scores])
    graph = Graph({"routes": Route(Input("x", scores.size), count, data.draw(st.booleans()))})
    backend = CpuBackend(BackendConfig(graph, {}, {}, (), 16, 1, 1))
    step = Step((Span((0,), 0, (), 0),), ["routes"], inputs={"x": scores})
    chosen, weights = np.split(backend.run(step).outputs["routes"][0], 2)
    assert list(chosen) == sorted(set(chosen) & set(range(scores.size)))
    if np.isnan(scores).any():
        assert np.isnan(weights).all()
    else:
        assert list(chosen) == sorted(np.argsort(-scores[0], kind="stable")[:count])


def test_no_batch_or_draft_changes_an_answer(made):
    folder, prompts = made("qwen2_moe"), [ids(TOKENS[:length]) for length in (5, 90, 33, 150)]
    params = [greedy(30, logprobs=1), SamplingParams(seed=3, n=2, max_tokens=30, logprobs=1)] * 2
    plain = LLM(folder, quantization="q4_0", max_num_seqs=1, num_threads=1).generate(
        prompts, params
    )
    config = {"proposer": Oracle(plain, lambda at: at % 4), "adaptive": False}
    llm = LLM(folder, quantization="q4_0", speculative_config=config, max_num_batched_tokens=70)
    assert answers(llm.generate(prompts, params)) == answers(plain)
    assert tiny.metrics_of(llm)["spec_decode_num_accepted_tokens"]


@pytest.mark.parametrize("ranks", [2, 3])  # Two cut each expert of Qwen's, and three deal them out.
@pytest.mark.parametrize("name", EXPERT_FAMILIES)
@pytest.mark.sweep("qwen2_moe", "gpt_oss-2")
def test_ranks_split_the_experts(made, name, ranks, tmp_path):
    whole = LLM(made(name))
    with LLM(made(name), tensor_parallel_size=ranks, dump_plan=tmp_path) as llm:
        found, model = logits_of(llm, TOKENS), tiny.runner_of(whole).model
        assert worst_row(found, logits_of(whole, TOKENS)) < 2e-3
        assert same_bits(logits_of(llm, TOKENS[:40], chunk=7), found[:40])
    assert model.sharded(ranks - 1, ranks).expert_bytes < 0.6 * model.expert_bytes
    plan = json.loads((tmp_path / "rank-1/plan-256-rows.json").read_text())
    opcodes = [each["opcode"] for each in plan["instructions"]]
    assert opcodes.count("ALL_REDUCE") == 2 * opcodes.count("ATTEND")


def test_narrow_experts_with_biases_are_dealt_out(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **EXPERT_FAMILIES["gpt_oss"], intermediate_size=20)
    with LLM(folder, tensor_parallel_size=2, backend="eager") as llm:
        assert worst_row(logits_of(llm, TOKENS), logits_of(LLM(folder), TOKENS)) < 2e-3


def test_experts_that_do_not_fit_are_paged(tmp_path, monkeypatch, caplog, capsys):
    settings = EXPERT_FAMILIES["mixtral"] | {"num_local_experts": 64, "intermediate_size": 256}
    folder = tiny.make_checkpoint(tmp_path, **settings)
    whole = LLM(folder)
    size = tiny.runner_of(whole).model.layout.size
    monkeypatch.setattr(machine, "available_memory", lambda: size // 2)
    paged = LLM(folder)
    assert tiny.runner_of(paged).backend.config.pages_experts and "read from disk" in caplog.text
    assert same_bits(logits_of(paged, TOKENS), logits_of(whole, TOKENS))
    assert main(["info", str(folder)]) == 0
    shown = capsys.readouterr().out
    resident, on_disk = (
        float(re.search(rf"{n} +([\d.]+) MB", shown)[1]) for n in ("resident", "disk")
    )
    assert resident + on_disk == pytest.approx(size / 1e6, abs=0.1) and resident < size / 2e6
    assert "no, but it runs with experts on disk" in shown
    monkeypatch.setattr(machine, "available_memory", lambda: size // 1000)
    with pytest.raises(ValueError, match="memory is available"):
        LLM(folder)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "gpt_oss"])
def test_a_wrong_count_is_named(made, name, tmp_path):
    for count in (6, 9):
        with pytest.raises(ValueError, match=f"it has 7 experts, and not {count}"):
            LLM(tiny.copy_checkpoint(made(name), tmp_path / str(count), num_local_experts=count))
    with pytest.raises(ValueError, match=r"num_experts_per_tok must be .* 7, got 8"):
        LLM(tiny.copy_checkpoint(made(name), tmp_path / "choices", num_experts_per_tok=8))
    path = ggufs.convert(made(name), tmp_path / "m.gguf", edit=lambda w: w.add_expert_count(8))
    with pytest.raises(ValueError, match="it has 7 experts, and not 8"):
        LLM(path)


def test_a_missing_expert_is_named(made, tmp_path):
    def without(tensors):
        return {n: t for n, t in tensors.items() if "1.block_sparse_moe.experts.4.w3" not in n}

    with pytest.raises(ValueError, match="layer 1 lacks expert 4"):
        LLM(with_tensors(made("mixtral"), tmp_path / "model", without))


@pytest.mark.parametrize(
    "name", ["Qwen--Qwen3-30B-A3B", "mistralai--Mixtral-8x7B-v0.1", "openai--gpt-oss-20b"]
)
def test_published_configs_have_their_published_sizes(name, tmp_path):
    (tmp_path / "config.json").write_text(tiny.public_data(f"configs/{name}.json").read_text())
    weights = Model.to_generate(tmp_path, load_format="dummy").graph.weights
    billions = sum(weight.num_values for weight in weights) / 1e9
    assert round(billions, 1) == {"Q": 30.5, "m": 46.7, "o": 20.9}[name[0]]
