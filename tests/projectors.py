"""Image encoders in GGUF, as llama.cpp's converter writes them, and as Ollama 0.24's does."""

import json
import re

import gguf
import ggufs
import numpy as np
import safetensors.numpy
from encoders import finish

TYPES = {"idefics3": "idefics3", "gemma4": "gemma4v"}
TYPES |= dict.fromkeys(("qwen3_5", "qwen4_exp", "qwen3_vl", "qwen3_vl_moe"), "qwen3vl_merger")
RENAMINGS = {
    r"^model\.visual\.merger\.norm": "v.post_ln",
    r"^model\.visual\.merger\.linear_fc1": "mm.0",
    r"^model\.visual\.merger\.linear_fc2": "mm.2",
    r"^model\.visual\.": "visual.",
    r"^model\.vision_tower\.encoder\.": "vision_model.model.",
    r"\.linear\.weight": ".weight",
    r"_table$": "_table.weight",
}
ENDINGS = [".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"]


def write_projector(folder, path, swaps=False, width=72):
    config = json.loads((folder / "config.json").read_text())
    kind, vision = config["model_type"], config["vision_config"]
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string(f"clip.{'vision.' * (kind == 'gemma4')}projector_type", TYPES[kind])
    depth, deep = vision.get("depth", 2), vision.get("deepstack_visual_indexes", [])
    sizes = {"projection_dim": width, "embedding_length": 40, "patch_size": 4, "block_count": depth}
    sizes |= {"attention.head_count": 2, "image_size": vision.get("image_size", 224)}
    sizes |= {"preproc_image_size": 96, "projector.scale_factor": 2} if kind == "idefics3" else {}
    for key, value in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean(processor["image_mean"])
    writer.add_vision_image_std(processor["image_std"])
    if kind.startswith("qwen"):
        writer.add_vision_spatial_merge_size(2)
        writer.add_vision_is_deepstack_layers([block in deep for block in range(depth)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, depth)
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if not re.search("vis|connector", name):
            continue
        name = "model." + name.removeprefix("model.").removeprefix("language_model.")
        for pattern, replacement in RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        if merger := re.search(r"merger_list\.(\d+)\.(?:linear_)?(.+)", name):
            name = f"v.deepstack.{deep[int(merger[1])]}.{merger[2]}"
        name = names.get_name(name, ENDINGS) or name
        if swaps:
            name = re.sub("ffn_(up|down)", lambda m: "ffn_down" if m[1] == "up" else "ffn_up", name)
        if tensor.ndim == 5:
            writer.add_tensor(f"{name}.1", tensor[:, :, 1].copy())
            tensor = tensor[:, :, 0]
        elif (name, kind) == ("v.patch_embd.weight", "gemma4"):
            tensor = tensor.reshape(-1, 4, 4, 3).transpose(0, 3, 1, 2)
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    finish(writer)
    return path


OLLAMAS_QWEN = {
    "v.position_embd": "v.pos_embed",
    "v.post_ln": "v.merger.norm",
    "mm.0": "v.merger.linear_fc1",
    "mm.2": "v.merger.linear_fc2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    ".ln": ".norm",
    "v.patch_embd": "v.patch_embed",
}


def ollamas_encoder(folder, architecture, scratch):
    """Returns the keys and the tensors that an encoder has inside Ollama's file of its model."""
    config = json.loads((folder / "config.json").read_text())
    stored, seen = ggufs.contents(write_projector(folder, scratch / "eyes.gguf"))
    keys = {
        key.replace("clip.", f"{architecture}."): value
        for key, value in stored.items()
        if key.startswith("clip.vision.") and not re.search("project|deepstack", key)
    }
    if architecture == "gemma4":
        return keys, seen | {"v.clamp_data": np.zeros(60, np.float32)}
    frames = np.stack([seen["v.patch_embd.weight"], seen.pop("v.patch_embd.weight.1")], axis=2)
    seen["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
    for fused in [each for each in seen if "qkv" in each]:
        parts = zip("qkv", np.split(seen.pop(fused), 3), strict=True)
        seen |= {fused.replace("qkv", part): rows for part, rows in parts}
    names = dict(OLLAMAS_QWEN)
    if blocks := config["vision_config"].get("deepstack_visual_indexes"):
        keys[f"{architecture}.vision.deepstack_visual_indexes"] = blocks
        names |= {f"deepstack.{at}.": f"deepstack_merger.{n}." for n, at in enumerate(blocks)}
        names[".fc"] = ".linear_fc"
    for usual, theirs in names.items():
        seen = {key.replace(usual, theirs): value for key, value in seen.items()}
    return keys, seen
