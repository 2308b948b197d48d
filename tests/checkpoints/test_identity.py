"""A file that is replaced at any moment gives the old answer, the new one or an error."""

import itertools
import os
import shutil

import pytest
import seeing
import tiny
from tiny import logits_of, same_bits

from forerun import LLM
from forerun.checkpoints.model_file import ModelFile
from forerun.cli.main import main
from forerun.errors import ModelError

TOKENS = tiny.random_tokens(9)
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


def cached(cache):
    return sorted(cache.glob("*.weights"))


def test_other_weights_of_the_same_size_and_time_are_told_apart(llama, other, tmp_path):
    for version in llama, other:
        shutil.copytree(version, tmp_path, dirs_exist_ok=True)
        os.utime(tmp_path / WEIGHTS, (1, 1))
        assert same_bits(logits_of(LLM(tmp_path), TOKENS), logits_of(LLM(version), TOKENS))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_replacement_at_any_read(llama, other, tmp_path, empty_cache, monkeypatch, in_place):
    old, new = (logits_of(LLM(each), TOKENS) for each in (llama, other))
    folder, read = tmp_path / "m", ModelFile.read

    def replace():
        target = folder / (WEIGHTS if in_place else "new")
        target.write_bytes((other / WEIGHTS).read_bytes())
        target.replace(folder / WEIGHTS)

    for moment in 0, 1, 2, 3, 8, 21:
        shutil.copytree(llama, folder, dirs_exist_ok=True)
        calls = itertools.count()

        def spy(*arguments, calls=calls, moment=moment):
            if next(calls) == moment:
                replace()
            return read(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(ModelFile, "read", spy)
            try:
                found = logits_of(LLM(folder), TOKENS)
                assert same_bits(found, old) or same_bits(found, new)
            except ModelError as error:
                assert "was changed" in str(error)
        assert next(calls) > moment and same_bits(logits_of(LLM(folder), TOKENS), new)


def test_an_image_encoder_is_not_read_from_a_newer_file(tmp_path, empty_cache):
    folder = seeing.make_checkpoint(tmp_path / "m", next(iter(seeing.FAMILIES)))
    llm = LLM(folder)
    shutil.copy(folder / WEIGHTS, folder / "new")
    (folder / "new").replace(folder / WEIGHTS)
    with pytest.raises(ValueError, match="was changed"):
        llm.chat(seeing.asking(seeing.picture()), tiny.greedy(1))
    assert llm.generate("otter", tiny.greedy(1))[0].finished


def test_no_copy_of_a_renamed_model_stays(llama, tmp_path, empty_cache):
    LLM(shutil.copytree(llama, tmp_path / "a"))
    (before,) = cached(empty_cache)
    LLM((tmp_path / "a").rename(tmp_path / "b"))
    assert len(cached(empty_cache)) == 1 and not before.exists()


def test_the_longest_unused_file_makes_room(llama, other, tmp_path, empty_cache, monkeypatch):
    LLM(llama).close()
    (first,) = cached(empty_cache)
    monkeypatch.setenv("FORERUN_CACHE_GB", str(2.5 * first.stat().st_size / 1e9))
    for model in other, llama, shutil.copytree(other, tmp_path / "third"):
        LLM(model).close()
    assert len(cached(empty_cache)) == 2 and first.exists()


@pytest.mark.parametrize("flag", ["--prune", "--clear"])
def test_the_cache_removes_only_its_own_files(llama, empty_cache, flag):
    LLM(llama)
    names = "yolov3.weights", "a-0123456789abcdef.weights", "b.weights.partial", "notes.lock"
    for name in names:
        (empty_cache / name).write_text("mine")
    assert main(["cache", flag]) == 0
    assert all((empty_cache / name).read_text() == "mine" for name in names)
