"""Qwen4 and Qwen3.8-Flash-Next against transformers, far past the budget of their attention."""

import functools
import json
import re

import families
import ggufs
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from families import assert_matches, check_everywhere, check_folder, check_ranks, edited, reference
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize

from forerun import LLM
from forerun.backends.step import Span, Step
from forerun.cli.main import main

TABLE = "model.layers.1.ple.ple_embedding"
# These lead from a folder's names to those of llama.cpp's converter, in order.
NAMES = {
    r"model\.layers": "blk",
    r"model\.embed_tokens": "token_embd",
    "lm_head": "output",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    "_hc_norm": "_norm",
    "input_mix_weight_|block_|(?<=inject)_weight": "",
    r"self_attn\.indexer\.(.)_layernorm": r"indexer.\1_norm",
    r"self_attn\.indexer": "indexer",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)(?:_proj|(_norm))": r"attn_\1\2",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.A_log": "ssm_a",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"linear_attn\.([a-z0-9]+)(_proj)?": r"ssm_\1",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps.weight",
    r".*ngram_embedding": "per_layer_token_embd",
    r"ple\.(\w+?)(_proj)?\.": r"ple_\1.",
}


@pytest.fixture(autouse=True)
def with_ties_to_the_lowest_block(monkeypatch):
    """Many scores are zero, and transformers leaves their order open unless it is asked."""
    tiny.needs_new_transformers()
    for name in ("qwen4", "qwen4_exp", "qwen4_moe"):
        module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
        stable = functools.partial(module.select_topk_indices, deterministic=True)
        monkeypatch.setattr(module, "select_topk_indices", stable)
    tokens = list(families.TOKENS)
    tokens[5] = tokens[90] = tokens[91] = tokens[255] = tiny.EOS  # No n-gram crosses these.
    monkeypatch.setattr(families, "TOKENS", tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.needs_new_transformers()
    settings = tiny.FLASH_NEXT | {"linear_num_key_heads": 6}  # Heads keep their order in GGUF.
    return tiny.make_checkpoint(tmp_path_factory.mktemp("flash_next"), **settings)


def converted(folder):
    """The file that llama.cpp's converter makes."""
    tensors = {}
    for name, values in tiny.reference_model(folder).state_dict().items():
        values = -values.exp() if name.endswith("A_log") else values.squeeze()
        values = values + 1 if "norm" in name and "linear_attn" not in name else values
        tensors[functools.reduce(lambda n, pair: re.sub(*pair, n), NAMES.items(), name)] = values
    both = tensors.pop("blk.2.indexer.index_qk_proj.weight")
    tensors |= {"blk.2.indexer.q_proj.weight": both[:96], "blk.2.indexer.k_proj.weight": both[96:]}
    hashes = [tensors.pop(name).tolist() for name in list(tensors) if "ple_embedding" in name]
    keys = {
        "block_count": 3,
        "context_length": 1024,
        "embedding_length": 80,
        "attention.head_count": 6,
        "attention.head_count_kv": 2,
        "attention.key_length": 24,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.compress_ratios": [0, 0, 4],
        "attention.indexer.head_count": 3,
        "attention.indexer.key_length": 32,
        "attention.indexer.top_k": 20,
        "full_attention_interval": 3,
        "rope.freq_base": 500.0,
        "rope.dimension_count": 6,
        "rope.dimension_sections": [1, 1, 1, 0],
        "expert_count": 11,
        "expert_used_count": 4,
        "expert_feed_forward_length": 45,
        "expert_shared_feed_forward_length": 53,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 22,
        "ssm.group_count": 6,
        "ssm.time_step_rank": 6,
        "ssm.inner_size": 6 * 38,
        "hyper_connection.count": 3,
        "hyper_connection.low_rank": 21,
        "embedding_length_per_layer_input": 32,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 3,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": tiny.EOS,
        **dict(
            zip(
                ("ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets"),
                hashes,
                strict=True,
            )
        ),
    }
    keys = {f"qwen4exp.{key}": value for key, value in keys.items()}
    arrays = {name: each.contiguous().numpy() for name, each in tensors.items()}
    return ggufs.write(folder / "theirs.gguf", keys | {"general.architecture": "qwen4exp"}, arrays)


def with_tensors(folder, target, change):
    tiny.copy_checkpoint(folder, target)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, target / "model.safetensors")
    return target


def test_from_a_folder_and_from_llama_cpps_file(folder):
    check_folder(folder)
    assert_matches(converted(folder), reference(folder), tokenizer=folder)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        tiny.QWEN4,
        tiny.QWEN4 | {"indexer_compress_ratio": 2, "indexer_budget": 270, "output_gate_type": None},
        tiny.QWEN4
        | {"indexer_compress_ratio": 8, "indexer_budget": 8, "indexer_n_heads": 1}
        | tiny.rope("default"),
        tiny.FLASH_NEXT
        | {"kind": "qwen4_moe_text", "ple_layer_ids": [1, 2], "norm_topk_prob": False}
        | {
            "ngram_size": 4,
            "ple_conv_kernel_size": 3,
            "heads_per_ngram": 2,
            "eos_token_id": [1, 7],
        },
    ],
    ids=["dense", "two chunks", "one block", "two tables"],
)
def test_each_variant(tmp_path, settings):
    folder = tiny.make_checkpoint(tmp_path, **settings)
    check_folder(folder)
    check_everywhere(folder)


@pytest.mark.sweep
@pytest.mark.parametrize("check", [check_everywhere, check_ranks])
def test_on_other_hardware(folder, check):
    check(folder)


@pytest.mark.sweep
def test_the_choice_among_more_blocks_than_a_kernel_holds(tmp_path):
    own = {"indexer_compress_ratio": 2, "max_position_embeddings": 9000, "num_hidden_layers": 2}
    own["layer_types"] = ["linear_attention", "full_attention"]
    folder = tiny.make_checkpoint(tmp_path, **tiny.QWEN4 | own)
    prompt, params = tiny.ids(tiny.random_tokens(8400)), tiny.greedy(3, logprobs=5)
    (found,), (plain,) = (LLM(folder, backend=b).generate(prompt, params) for b in ("cpu", "eager"))
    for own, other in zip(found.outputs[0].logprobs, plain.outputs[0].logprobs, strict=True):
        assert {t: e.logprob for t, e in own.items()} == pytest.approx(
            {t: e.logprob for t, e in other.items()}, abs=0.01
        )
    # The GPU goes on from the CPU's caches, since the emulator would take long to fill them.
    llms = [LLM(folder, **options) for options in ({}, tiny.ON_GPU)]
    tiny.logits_of(llms[0], prompt["prompt_token_ids"])
    cpu, gpu = (tiny.runner_of(llm).backend for llm in llms)
    for group, index in [(None, 0), *((0, page) for page in range(525))]:
        gpu.write(group, index, cpu.read(group, index).data)
    span = Span((5, 6, 7), 8400, [range(526)], 3, state=tiny.state_use(8400, (5, 6, 7)))
    assert tiny.same_bits(*(each.run(Step((span,), ["logits"])).logits for each in (cpu, gpu)))


@pytest.mark.sweep
def test_an_int8_cache_has_the_same_bits_on_a_gpu(folder):
    tokens, options = families.TOKENS[:64], {"kv_cache_dtype": "int8"}
    found = tiny.logits_of(LLM(folder, **options), tokens)
    assert tiny.same_bits(tiny.logits_of(LLM(folder, **options, **tiny.ON_GPU), tokens, 48), found)
    assert np.median(list(map(tiny.distance, found, reference(folder)))) < 0.02


@pytest.mark.sweep
def test_a_draft_model_and_a_saved_prefix_change_no_bit(folder, tmp_path):
    prompt, params = tiny.ids(families.TOKENS[:100]), tiny.greedy(24, logprobs=1)
    expected = tiny.answers(LLM(folder).generate(prompt, params))
    drafts = {"model": str(folder), "quantization": "none", "adaptive": False}
    llm = LLM(folder, speculative_config=drafts)
    assert tiny.answers(llm.generate(prompt, params)) == expected
    metrics = tiny.metrics_of(llm)
    assert metrics["spec_decode_num_accepted_tokens"] == metrics["spec_decode_num_draft_tokens"] > 0
    for hits in (0, 96):
        with LLM(folder, prefix_cache_dir=tmp_path) as llm:
            results = llm.generate(prompt, params)
        assert (tiny.answers(results), results[0].num_cached_tokens) == (expected, hits)


def test_the_table_is_read_where_it_lies_in_any_type(folder, tmp_path):
    def as_fp8(tensors, keeps=True):
        for name in [each for each in tensors if ".shard_" in each]:
            rounded = (tensors[name] * 8).to(torch.float8_e4m3fn)
            tensors[name] = rounded if keeps else rounded.float() / 8
        if keeps:
            tensors[f"{TABLE}.ngram_embedding.weight_scale"] = torch.tensor([1 / 8])

    def in_gguf(keeps):
        blocks = quantize(ggufs.contents(theirs)[1]["per_layer_token_embd.weight"], Type.Q4_0)
        table = (blocks, Type.Q4_0) if keeps else dequantize(blocks, Type.Q4_0)
        return edited(theirs, tensors=lambda each: each | {"per_layer_token_embd.weight": table})

    theirs = converted(folder)
    in_folders = [
        with_tensors(folder, tmp_path / str(keeps), functools.partial(as_fp8, keeps=keeps))
        for keeps in (True, False)
    ]
    for paths in in_folders, map(in_gguf, (True, False)):
        llms = [LLM(path, tokenizer=folder) for path in paths]
        assert tiny.same_bits(*(tiny.logits_of(llm, families.TOKENS[:20]) for llm in llms))
    assert not [w for w in tiny.runner_of(llms[0]).model.layout.extents if "ngram" in w.name]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda t: t.pop(f"{TABLE}.ngram_embedding.shard_2.weight"), "Is a shard missing"),
        (lambda t: t.pop(f"{TABLE}.layer_multipliers"), "layer_multipliers is missing"),
        (lambda t: t[f"{TABLE}.ngram_heads_vocab_sizes"].zero_(), "6 integers from 1 on"),
        (lambda t: t.update({(n := f"{TABLE}.layer_multipliers"): t[n].float()}), "3 integers"),
    ],
)
def test_a_damaged_table_is_refused(folder, tmp_path, change, fault):
    with pytest.raises(ValueError, match=fault):
        LLM(with_tensors(folder, tmp_path / "damaged", change))


@pytest.mark.parametrize(
    "setting", [{"indexer_kv_heads": 2}, {"indexer_budget": 21}, {"indexer_compress_ratio": 3}]
)
def test_what_is_not_read_is_refused(folder, setting):
    with pytest.raises(ValueError, match="{}={!r}".format(*next(iter(setting.items())))):
        LLM(folder, hf_overrides=setting)


@pytest.mark.sweep
def test_a_convolution_of_one_tap(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.FLASH_NEXT | {"ple_conv_kernel_size": 1})
    plain = LLM(folder, backend="eager")  # transformers cannot run it.
    assert_matches(folder, tiny.logits_of(plain, families.TOKENS[:20]))


def test_a_drafter_that_reads_layers_is_refused(folder, tmp_path):
    sizes = {"hidden_size": 80, "intermediate_size": 64, "num_attention_heads": 2}
    config = tiny.SIZES | sizes | {"architectures": ["Eagle3"], "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="several residual streams"):
        LLM(folder, load_format="dummy", speculative_config={"model": str(tmp_path)})


def test_info_names_the_table_and_the_text_models_type(folder, tmp_path, capsys):
    text = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    config = {"architectures": text.pop("architectures"), "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    main(["info", str(tmp_path)])
    assert re.search("as bfloat16,.*each token reads 6 rows", capsys.readouterr().out, re.DOTALL)
