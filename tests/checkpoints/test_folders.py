import json
import re

import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import load_file, save_file

from forerun import LLM
from forerun.runner.model import Model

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


def answers(llm):
    return tiny.answers(llm.generate("otter", tiny.greedy(5)))


def test_pickled_shards(folder, llm):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        own = {name: torch.tensor(each) for name, each in tensors.items() if places[name] == shard}
        torch.save(own, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert answers(LLM(folder)) == answers(llm)
    (folder / shard).unlink()
    with pytest.raises(ValueError, match=f"{shard} is missing"):
        LLM(folder)


def rename_tensors(folder, *patterns):
    """Saves a copy of each tensor for each (pattern, replacement)."""
    tensors = load_file(folder / "model.safetensors")
    renamed = {re.sub(*how, name): each for how in patterns for name, each in tensors.items()}
    save_file(renamed, folder / "model.safetensors")


@pytest.mark.parametrize(
    "how",
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "base_model.model."),
        ("^", "model."),
        ("^", "policy.student."),
        (r"(layers\.\d+)", r"\1._checkpoint_wrapped_module._orig_mod"),
        (r"^model\.", ""),
    ],
)
def test_tensors_saved_from_within_a_wrapper(folder, llm, how):
    rename_tensors(folder, how)
    assert answers(LLM(folder)) == answers(llm)


def test_two_models_in_one_file_are_not_chosen_between(folder):
    rename_tensors(folder, ("^", "student."), ("^", "teacher."))
    with pytest.raises(ValueError, match=r"nearest name there is (student|teacher)\."):
        LLM(folder)


def test_an_adapter_is_not_passed_over_in_silence(folder, caplog):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "a/base"}')
    LLM(folder)
    assert "not applied" in caplog.text and "merge_and_unload" in caplog.text
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
        with pytest.raises(ValueError, match=r"only an adapter for a/base.*merge_and_unload"):
            Model.to_generate(folder)
