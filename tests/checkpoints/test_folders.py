import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

from forerun import LLM

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(llama, tmp_path):
    return tiny.copy_checkpoint(llama, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", None, "neither model.safetensors"),
        ("model.safetensors", lambda data: data[:-9], "truncated or damaged"),
        ("model.safetensors", lambda data: b"", "truncated or damaged"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "truncated or damaged"),
        ("model.safetensors", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("config.json", None, "no config.json"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("generation_config.json", lambda data: b"{", "generation_config.json is not valid"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", lambda data: data[:-9], "tokenizer.json is damaged"),
        ("tokenizer.json", lambda data: LFS_POINTER, "Git LFS pointer"),
    ],
)
def test_a_missing_or_damaged_file(folder, name, damage, message):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_a_missing_shard(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, shard="60KB")
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        LLM(folder)


def test_an_index_that_points_out_of_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside")
    index = {"weight_map": {"lm_head.weight": "../outside"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="not a file of its folder"):
        LLM(folder)


def test_nan_in_the_weights_leaves_no_cache_file(folder, empty_cache):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][7, 7] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lm_head\.weight holds NaN"):
        LLM(folder)
    assert [path.suffix for path in empty_cache.iterdir() if path.stat().st_size] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_other_editors_save_them(folder, llm, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    messages = [{"role": "user", "content": "otter"}]
    found, expected = (each.chat(messages, tiny.greedy(5)) for each in (LLM(folder), llm))
    assert tiny.answers(found) == tiny.answers(expected)


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        LLM(tmp_path / "absent")
