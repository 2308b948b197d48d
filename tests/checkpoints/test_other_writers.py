"""Folders as mlx-lm and AutoRound save them."""

import json
import re

import pytest
import quantized
import safetensors.torch
import tiny
from tiny import distance, logits_of, same_bits

from forerun import LLM

TOKENS = tiny.random_tokens(40)


def as_mlx(source, folder):
    """Rewrites Qwen3.5 as the `sanitize` of mlx-lm's qwen3_5 and qwen3_5_moe does."""
    tiny.copy_checkpoint(source, folder)
    tensors = {}
    for name, tensor in tiny.reference_model(source).state_dict().items():
        name = f"language_model.{name}"
        if name.endswith("conv1d.weight"):
            tensor = tensor.movedim(2, 1)
        elif re.search(r"(layernorm|model\.norm|[qk]_norm)\.weight$", name):
            tensor = tensor + 1
        if found := re.fullmatch(r"(.*)\.experts\.(gate_up|down)_proj", name):
            parts = found[2].split("_")
            for part, own in zip(parts, tensor.chunk(len(parts), 1), strict=True):
                tensors[f"{found[1]}.switch_mlp.{part}_proj.weight"] = own.contiguous().clone()
        else:
            tensors[name] = tensor.contiguous()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    return folder


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_an_mlx_folder_gives_the_originals_bits(tmp_path, name):
    original = tiny.make_checkpoint(tmp_path / "a", **tiny.ALL_FAMILIES[name])
    found = logits_of(LLM(as_mlx(original, tmp_path / "b")), TOKENS)
    assert same_bits(found, logits_of(LLM(original), TOKENS))


def test_a_quantized_mlx_folder_is_refused_by_name(llama, tmp_path):
    settings = {"group_size": 64, "bits": 4}
    both = {"quantization": settings, "quantization_config": settings}
    with pytest.raises(ValueError, match="quantized with MLX"):
        LLM(tiny.copy_checkpoint(llama, tmp_path / "m", **both))


@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_auto_round(tmp_path, layout):
    folder = tiny.make_checkpoint(tmp_path / "model", **tiny.in_round_sizes("llama3"))
    plain = getattr(quantized, layout)(folder)
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"}

    def load(packing):
        config["quantization_config"] = settings | {"packing_format": packing}
        (folder / "config.json").write_text(json.dumps(config))
        return LLM(folder)

    found = logits_of(load(f"auto_round:auto_{layout}"), TOKENS)
    assert distance(found, tiny.reference_logits(plain, TOKENS)) < 0.05
    with pytest.raises(ValueError, match="packing_format='auto_round:gptqmodel'"):
        load("auto_round:gptqmodel")
