"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints, against float copies of what they hold."""

import json
import random
import subprocess
import sys
from functools import partial

import gguf
import ggufs
import numpy as np
import pytest
import quantized
import safetensors.torch
import tiny
import torch
from gguf import GGMLQuantizationType as Type
from tiny import distance, logits_of, runner_of, same_bits

from forerun import LLM
from forerun.cli.main import main
from forerun.quantization.blocks import floats_of
from forerun.runner.model import Model

TOKENS = tiny.random_tokens(70)
# By name: the maker, and the format that its matrices run in.
KINDS = {
    "awq": (quantized.awq, "uint4"),
    "awq in small groups": (partial(quantized.awq, size=16), "q8_0"),
    "gptq": (quantized.gptq, "q4_0"),
    "gptq with zeros": (partial(quantized.gptq, sym=False, size=32), "uint4"),
    "gptq v2": (partial(quantized.gptq, sym=False, version="gptq_v2"), "uint4"),
    "gptq by channel": (partial(quantized.gptq, size=-1), "q4_0"),
    "gptq with a short group": (partial(quantized.gptq, size=96), "q4_0"),
    "gptq in 3 bits": (partial(quantized.gptq, bits=3), "uint4"),
    "gptq in 8 bits": (partial(quantized.gptq, bits=8), "q8_0"),
    "gptq act-order": (partial(quantized.gptq, desc_act=True, sym=False), "uint4"),
    "fp8": (quantized.fp8, "q8_0"),
    "fp8 in ragged tiles": (partial(quantized.fp8, tile=[48, 96]), "q8_0"),
}
PRESETS = {"W4A16": "q4_0", "W4A16_ASYM": "uint4", "W8A16": "q8_0", "W8A8": "q8_0"}
PRESETS |= {"FP8_DYNAMIC": "q8_0", "FP8_BLOCK": "q8_0", "NVFP4A16": "nvfp4", "MXFP4A16": "mxfp4"}
KINDS |= {name: (partial(quantized.compressed, preset=name), f) for name, f in PRESETS.items()}


def made(tmp_path, kind, family="llama3", **settings):
    sizes = tiny.in_round_sizes(family) | {"num_key_value_heads": 4} | settings
    folder = tiny.make_checkpoint(tmp_path / "model", **sizes)
    return folder, KINDS[kind][0](folder)


def values_of(folder):
    model, values = Model.to_generate(folder), {}
    for weight in (part for each in model.graph.weights for part in each.parts()):
        with model.checkpoint.reading(weight) as read:
            cuts = sorted({0, min(5, weight.shape[0]), weight.shape[0]})
            pieces = map(floats_of, map(read, cuts, cuts[1:]))
            values[weight] = np.concatenate(list(pieces))
    return values


@pytest.mark.parametrize("kind", KINDS)
def test_it_decodes_as_its_reference_and_runs_in_its_own_bytes(tmp_path, kind):
    folder, plain = made(tmp_path, kind)
    found = values_of(folder)
    tolerance = 1e-2 if kind == "NVFP4A16" else 0  # The package decodes that to bfloat16.
    for weight, expected in values_of(plain).items():
        np.testing.assert_allclose(found[weight], expected, tolerance, err_msg=weight.name)
    llm = LLM(folder)
    assert runner_of(llm).model.format_name == KINDS[kind][1]
    assert distance(logits_of(llm, TOKENS), tiny.reference_logits(plain, TOKENS)) < 0.05


@pytest.mark.parametrize("kind", ["awq", "gptq act-order", "fp8"])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "phi3"])
def test_experts_and_fused_matrices(tmp_path, kind, family):
    folder, plain = made(tmp_path, kind, family, **tiny.rope("default"))
    expected = tiny.reference_logits(plain, TOKENS)
    tiny.assert_near_though_rounded(logits_of(LLM(folder), TOKENS), expected, plain, TOKENS, 0.05)


def test_act_order_keeps_the_promise_and_works_everywhere(tmp_path):
    folder, plain = made(tmp_path, "gptq act-order")
    found, expected = logits_of(LLM(folder), TOKENS), logits_of(LLM(plain), TOKENS)
    assert same_bits(logits_of(LLM(folder, num_threads=3), TOKENS, chunk=1), found)
    assert main(["quantize", str(folder), "-q", "q8_0", "-o", str(tmp_path / "m.gguf")]) == 0
    with LLM(folder, tensor_parallel_size=2) as ranks:
        for llm in ranks, LLM(folder, backend="eager"), LLM(tmp_path / "m.gguf"):
            assert distance(logits_of(llm, TOKENS), expected) < 0.05
    assert main(["compare", str(folder), "--num-prompts=2", "--max-tokens=4"]) == 0


def test_fp8_is_exact_in_float32(tmp_path):
    folder, plain = made(tmp_path, "fp8 in ragged tiles")
    assert same_bits(logits_of(LLM(folder, dtype="float32"), TOKENS), logits_of(LLM(plain), TOKENS))


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(edit(tensors) or tensors, folder / "model.safetensors")


def test_modelopt_multiplies_where_compressed_tensors_divides(tmp_path):
    folder, _ = made(tmp_path, "NVFP4A16")
    expected = logits_of(LLM(folder), TOKENS)

    def renamed(tensors):
        return {
            name.replace("_packed", "").replace("global_scale", "scale_2"): (
                1 / each.reshape(()) if "global" in name else each
            )
            for name, each in tensors.items()
        }

    other = tiny.copy_checkpoint(folder, tmp_path / "other", drop=["quantization_config"])
    edit_tensors(other, renamed)
    assert same_bits(logits_of(LLM(other), TOKENS), expected)


def test_a_gguf_file_has_nvfp4s_scale_in_a_tensor_of_its_own(tmp_path):
    folder, stored = tiny.make_checkpoint(tmp_path, **tiny.in_round_sizes("mixtral")), {}
    scales = np.float32(2.0 ** np.arange(-3, 4))

    def encode(name, matrix):
        stored[name] = ggufs.random_blocks("nvfp4", matrix.shape, len(stored))
        return stored[name], Type.NVFP4

    def add_scales(writer):
        for name in stored:
            own = scales if "exps" in name else scales[2:3]
            writer.add_tensor(name.replace(".weight", ".scale"), own)
            writer.add_tensor(name.replace(".weight", ".input_scale"), own)

    def decoded(name, _):
        values = gguf.dequantize(stored[name], Type.NVFP4)
        own = scales if "exps" in name else scales[2:3]
        return values * np.repeat(own, len(values) // len(own))[:, None], None

    found = values_of(ggufs.convert(folder, tmp_path / "a.gguf", encode, add_scales))
    expected = values_of(ggufs.convert(folder, tmp_path / "b.gguf", decoded))
    assert all(np.array_equal(found[weight], expected[weight]) for weight in expected)


@pytest.mark.parametrize("kind", ["gptq act-order", "fp8"])
def test_it_loads_without_pytorch_under_vllms_name(tmp_path, kind):
    script = "import sys, forerun; forerun.LLM(sys.argv[1], quantization=sys.argv[2]).generate('a')"
    command = [sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"]
    subprocess.run([*command, made(tmp_path, kind)[0], kind.split()[0]], check=True)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda t: {k: v for k, v in t.items() if k != f"{UP}.qzeros"},
            "up_proj.qzeros is missing",
        ),
        (lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"][:3]}), r"qzeros is int32 \[4, 64\]"),
        (lambda t: t.update({f"{UP}.g_idx": t[f"{UP}.g_idx"] + 1}), "a group that has no scale"),
        (
            lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"] / 0}),
            "up_proj.weight has values too",
        ),
        (lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(256)}), "scales the inputs"),
        (lambda t: t.update({f"{UP}.qweight": t[f"{UP}.qweight"].short()}), "qweight is int16"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, edit, message):
    folder, _ = made(tmp_path, "gptq")
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'GEMV'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_other_kinds_are_refused_by_name(llama, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny.copy_checkpoint(llama, tmp_path / "m", quantization_config=settings))


@pytest.mark.parametrize("kind", ["awq", "gptq act-order", "fp8", "W4A16_ASYM", "W8A8", "NVFP4A16"])
def test_damaged_tensors_run_or_are_refused(tmp_path, kind, empty_cache):
    folder, _ = made(tmp_path, kind, num_hidden_layers=1)
    sound, rng, refused = (
        safetensors.torch.load((folder / "model.safetensors").read_bytes()),
        random.Random(0),
        0,
    )
    damages = [
        lambda t: t.reshape(-1),
        lambda t: t.reshape(-1)[:1].reshape(()),
        lambda t: t[None],
        lambda t: torch.atleast_1d(t)[1:],
        lambda t: torch.atleast_1d(t)[..., :0],
        lambda t: torch.atleast_2d(t).T,
        lambda t: t.float().to(rng.choice([torch.uint8, torch.int8, torch.int32, torch.half])),
        lambda t: (
            torch.randint_like(t.reshape(-1).view(torch.uint8), 256).view(t.dtype).view(t.shape)
        ),
    ]
    for _ in range(rounds := tiny.FUZZ_EXAMPLES // 4):
        name = rng.choice([each for each in sorted(sound) if "o_proj" in each])
        damaged = sound | {name: rng.choice(damages)(sound[name]).contiguous()}
        safetensors.torch.save_file(damaged, folder / "model.safetensors")
        try:
            LLM(folder, max_model_len=16).generate(tiny.ids([5]), tiny.greedy(2))
        except ValueError as error:
            assert "o_proj" in str(error)
            refused += 1
    assert 0 < refused < rounds


def test_info_estimates_from_the_config(tmp_path):
    folder, _ = made(tmp_path, "awq")
    real = Model.to_generate(folder).layout.size
    assert Model.to_generate(folder, load_format="dummy").layout.size == real
    assert main(["info", str(folder), "-q", "awq"]) == 0


@pytest.mark.parametrize(
    ("kind", "lost"),
    [("gptq act-order", "g_idx"), ("W4A16_ASYM", "weight_zero_point"), ("fp8", "weight_scale")],
)
def test_a_lost_companion_is_not_guessed(tmp_path, kind, lost):
    folder, _ = made(tmp_path, kind)
    if kind == "fp8":
        folder = tiny.copy_checkpoint(folder, tmp_path / "bare", drop=["quantization_config"])
    edit_tensors(folder, lambda t: {k: v for k, v in t.items() if k != f"{UP}.{lost}"})
    with pytest.raises(ValueError, match=f"{lost} is missing"):
        LLM(folder)


def test_settings_in_a_side_file_count_and_renew_the_weight_cache(tmp_path):
    folder, _ = made(tmp_path, "gptq v2")
    expected = logits_of(LLM(folder), TOKENS)
    config = json.loads((folder / "config.json").read_text())
    side = {"bits": 4, "checkpoint_format": config["quantization_config"].pop("checkpoint_format")}
    (folder / "config.json").write_text(json.dumps(config))
    assert not same_bits(logits_of(LLM(folder), TOKENS), expected)
    (folder / "quantize_config.json").write_text(json.dumps(side))
    assert same_bits(logits_of(LLM(folder), TOKENS), expected)


def test_granites_stacked_experts_in_fp8(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.in_round_sizes("granitemoe"))
    expected = tiny.reference_logits(folder, TOKENS)

    def scaled(tensors):
        for name in [name for name in tensors if name.endswith("put_linear.weight")]:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.full((*tensors[name].shape[:2], 1), 1 / 64)

    plain = tiny.copy_checkpoint(folder, tmp_path / "plain")
    edit_tensors(folder, scaled)
    llm = LLM(folder)
    assert runner_of(llm).model.is_quantized
    tiny.assert_near_though_rounded(logits_of(llm, TOKENS), expected, plain, TOKENS, 0.05)
