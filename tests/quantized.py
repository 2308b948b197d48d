"""Quantized safetensors checkpoints. Each maker changes a folder, and returns a float copy of it
whose weights are what the format's definition, or its own library, decodes.
"""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch

MATRIX = re.compile(r"(.*layers.*(_proj|\.w[123]))\.weight")


def rewrite(folder, encode, settings):
    """`encode(matrix, module's name)` gives the tensors by the ends of their names, and values."""
    plain = shutil.copytree(folder, folder.with_name(f"{folder.name}-decoded"))
    stored, decoded = {}, safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for name, tensor in dict(decoded).items():
        if found := MATRIX.fullmatch(name):
            parts, values = encode(tensor.numpy(), found[1])
            decoded[name] = torch.as_tensor(values).float().contiguous()
            own = {f"{found[1]}.{k}": torch.as_tensor(v).contiguous() for k, v in parts.items()}
            stored = own | stored
        else:
            stored[name] = tensor
    for place, tensors in (folder, stored), (plain, decoded):
        safetensors.torch.save_file(tensors, place / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return plain


def rounded(matrix, groups, bits, is_symmetric):
    """Returns the codes, each group's scale and zero, and the values."""
    count, top = groups.max() + 1, (1 << bits) - 1
    peaks = np.stack([abs(matrix[:, groups == g]).max(1) for g in range(count)], 1)
    scales = (2 * peaks / top).astype(np.float16)
    shifts = 0 if is_symmetric else np.arange(scales.size).reshape(scales.shape) % 3 - 1
    zeros = np.full(scales.shape, 1 << bits - 1) + shifts
    if not is_symmetric:
        zeros[1::9, 0] = 0  # This is the value that GPTQ's first version cannot lower.
    steps = scales.astype(np.float32)[:, groups]
    codes = (np.rint(matrix / steps) + zeros[:, groups]).clip(0, top).astype(np.int64)
    return codes, scales, zeros, (codes - zeros[:, groups]).astype(np.float32) * steps


def words(codes, bits):
    """Each row as one long number whose lowest bits come first, cut into int32."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (stream << np.arange(32)).sum(2).astype(np.uint32).view(np.int32)


def awq(folder, size=64):
    def packed(codes):
        return words(codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.T.shape), 4)

    def encode(matrix, _):
        codes, scales, zeros, values = rounded(matrix, np.arange(matrix.shape[1]) // size, 4, False)
        return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, values

    return rewrite(folder, encode, {"quant_method": "awq", "bits": 4, "group_size": size})


def gptq(folder, bits=4, size=64, sym=True, desc_act=False, version="gptq"):
    def encode(matrix, name):
        outputs, inputs = matrix.shape
        groups = np.arange(inputs) // (size if size > 0 else inputs)
        if desc_act:  # Matrices that read one input have one order, as in real checkpoints.
            groups = np.random.default_rng(name.endswith(("o_proj", "w2")) + 0).permutation(groups)
        codes, scales, zeros, values = rounded(matrix, groups, bits, sym)
        parts = {"qweight": words(codes, bits).T, "scales": scales.T, "g_idx": np.int32(groups)}
        parts["qzeros"] = words(zeros.T - (version == "gptq" and bits == 3), bits)
        if version == "gptq" and bits != 3:  # GPTQModel lowers whole words.
            parts["qzeros"] -= words(np.ones_like(zeros.T), bits)
        return parts | ({"bias": np.zeros(outputs, np.float16)} if "down" in name else {}), values

    settings = {"bits": bits, "group_size": size, "sym": sym, "checkpoint_format": version}
    return rewrite(folder, encode, {"quant_method": "gptq", "desc_act": desc_act} | settings)


def fp8(folder, tile=None):
    def encode(matrix, _):
        sizes = tile or matrix.shape
        shape = [-(-length // size) for length, size in zip(matrix.shape, sizes, strict=True)]
        scales = np.random.default_rng(0).uniform(2e-3, 9e-3, shape).astype(np.float32)
        whole = np.kron(scales, np.ones(sizes, np.float32))[: len(matrix), : matrix.shape[1]]
        weight = torch.tensor(matrix / whole).to(torch.float8_e4m3fn)
        parts = {"weight_scale_inv": scales} if tile else {"weight_scale": scales.reshape(())}
        return parts | {
            "weight": weight,
            "input_scale": torch.ones(()),
        }, weight.float().numpy() * whole

    return rewrite(folder, encode, {"quant_method": "fp8", "weight_block_size": tile})


def compressed(folder, preset):
    """Made, and decoded again, by the compressed-tensors package."""
    pytest.importorskip("pydantic", minversion="2.10")  # as compressed-tensors needs
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny.reference_model(folder).requires_grad_(False)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        tiles = module.weight.reshape(rows, len(module.weight) // rows, columns, -1)
        least, most, whole = tiles.amin((1, 3)), tiles.amax((1, 3)), None
        if hasattr(module, "weight_global_scale"):
            whole = module.weight_global_scale.data = generate_gparam(least.min(), most.max())
        scale, zero = calculate_qparams(least, most, module.quantization_scheme.weights, whole)
        module.weight_scale.data = scale.half().float().reshape(module.weight_scale.shape)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero.reshape(module.weight_zero_point.shape)
    plain = shutil.copytree(folder, folder.with_name(f"{folder.name}-decoded"))
    compressor, names = ModelCompressor.from_pretrained_model(model), list(model.state_dict())

    def save(place, kept):
        tensors = {k: v.contiguous() for k, v in model.state_dict().items() if kept(k)}
        safetensors.torch.save_file(tensors, place / "model.safetensors", {"format": "pt"})

    compressor.compress_model(model)
    save(folder, lambda _: True)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    save(plain, lambda name: name in names and name.endswith(("weight", "bias")))
    return plain
