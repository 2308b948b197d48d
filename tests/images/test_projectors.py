"""GGUF models with their projector files, which are written as llama.cpp's converter does."""

import json
import re

import gguf
import ggufs
import numpy as np
import pytest
import safetensors.numpy
import seeing
import tiny
from encoders import finish
from mock_hub import MockHub
from seeing import asking, picture

from forerun import LLM
from forerun.cli.main import main
from forerun.llm import engine_of

TYPES = {"idefics3": "idefics3", "qwen3_5": "qwen3vl_merger", "gemma4": "gemma4v"}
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
    sizes = {"projection_dim": width, "embedding_length": 40, "patch_size": 4, "block_count": 2}
    sizes |= {"attention.head_count": 2, "image_size": vision.get("image_size", 224)}
    sizes |= {"preproc_image_size": 96, "projector.scale_factor": 2} if kind == "idefics3" else {}
    for key, value in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean(processor["image_mean"])
    writer.add_vision_image_std(processor["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if not re.search("vis|connector", name):
            continue
        name = "model." + name.removeprefix("model.").removeprefix("language_model.")
        for pattern, replacement in RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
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


def write_model(folder, path):
    assert main(["quantize", str(folder), "-o", str(path), "-q", "q8_0"]) == 0
    return path


def rows_of(llm):
    encoder = engine_of(llm).inputs.images.encoder
    pieces = encoder.vision.cut(picture()).pieces
    return np.concatenate([seeing.encoded(encoder, piece) for piece in pieces])


def test_a_projector_beside_the_model_gives_the_folders_rows(seer, tmp_path):
    name, folder = seer
    write_projector(folder, tmp_path / "mmproj-F32.gguf", swaps=name == "smolvlm")
    limits = {"min_pixels": 1024, "max_pixels": 4096, "max_soft_tokens": 70}
    llm = LLM(write_model(folder, tmp_path / "m.gguf"), mm_processor_kwargs=limits)
    assert tiny.same_bits(rows_of(llm), rows_of(LLM(folder)))
    question, params = asking("a", picture(), "b"), tiny.greedy(1, logprobs=0, prompt_logprobs=0)
    found, wanted = (
        seeing.logprobs_of(each.chat(question, params)[0])[1][:-1] for each in (llm, LLM(folder))
    )
    assert np.median(abs(found - wanted)) < 0.03 and abs(found - wanted).max() < 0.3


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


@pytest.mark.sweep("qwen", "small")
def test_an_encoder_inside_ollamas_file(seer, tmp_path):
    """The file is laid out as Ollama 0.24's converter writes these checkpoints."""
    name, folder = seer
    if name == "smolvlm":
        pytest.skip("Ollama has no converter for it")
    keys, _ = ggufs.contents(write_model(folder, tmp_path / "m.gguf"))
    tensors = {
        t.name: (t.data, t.tensor_type) for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors
    }
    seen_keys, seen = ggufs.contents(write_projector(folder, tmp_path / "eyes.gguf"))
    own = f"{keys['general.architecture']}.vision."
    for key, value in seen_keys.items():
        if key.startswith("clip.vision.") and "project" not in key:
            keys[key.replace("clip.vision.", own)] = value
    if name == "qwen3_5":
        frames = np.stack([seen["v.patch_embd.weight"], seen.pop("v.patch_embd.weight.1")], axis=2)
        seen["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
        for fused in [each for each in seen if "qkv" in each]:
            parts = zip("qkv", np.split(seen.pop(fused), 3), strict=True)
            seen |= {fused.replace("qkv", part): rows for part, rows in parts}
        for usual, theirs in OLLAMAS_QWEN.items():
            seen = {key.replace(usual, theirs): value for key, value in seen.items()}
    else:
        seen["v.clamp_data"] = np.zeros(60, np.float32)
    limits = {"min_pixels": 1024, "max_pixels": 4096, "max_soft_tokens": 70}
    llm = LLM(ggufs.write(tmp_path / "blob", keys, tensors | seen), mm_processor_kwargs=limits)
    assert tiny.same_bits(rows_of(llm), rows_of(LLM(folder)))
    answers = (each.generate("a", tiny.greedy(4)) for each in (llm, LLM(tmp_path / "m.gguf")))
    assert tiny.answers(next(answers)) == tiny.answers(next(answers))


def test_a_missing_or_foreign_projector_leaves_text_working(smolvlm, tmp_path):
    model = write_model(smolvlm, tmp_path / "m.gguf")
    with pytest.raises(ValueError, match="no projector file"):
        LLM(model).chat(asking(picture()))
    foreign = write_projector(smolvlm, tmp_path / "mmproj.gguf", width=80)
    llm = LLM(model)
    assert llm.generate("a", tiny.greedy(1))
    with pytest.raises(ValueError, match="projector of another model"):
        llm.chat(asking(picture()))
    with pytest.raises(ValueError, match="projector of another model"):
        LLM(model, mmproj=foreign)
    own = write_projector(smolvlm, tmp_path / "eyes.gguf")
    assert LLM(model, mmproj=own).chat(asking(picture()), tiny.greedy(1))


def test_a_download_brings_the_projector(smolvlm, tmp_path):
    (tmp_path / "repo").mkdir()
    write_model(smolvlm, tmp_path / "repo" / "m-Q8_0.gguf")
    write_projector(smolvlm, tmp_path / "repo" / "mmproj-Base-F32.gguf")
    picture().save(tmp_path / "a.png")
    hub = MockHub(tmp_path, {"a/gguf": tmp_path / "repo"})
    flags = ["--image", str(tmp_path / "a.png"), "--max-tokens", "1"]
    assert hub.forerun("generate", "a/gguf:Q8_0", "what?", *flags).returncode == 0
    hub.stop()
    assert hub.downloaded == ["m-Q8_0.gguf", "mmproj-Base-F32.gguf"]
