"""The tests that a decoder's file inherits. It gives their data, and adds its own traps."""

import json
import re

import pytest
import tiny
from families import (
    assert_matches,
    check_everywhere,
    check_folder,
    check_ranks,
    edited,
    exported,
    reference,
)

from forerun import LLM
from forerun.runner.model import Model


class FamilyCases:
    """A subclass has `make(folder, **settings)`, which saves a tiny checkpoint, and these."""

    defaulted: str  # keys that a config may leave out
    beyond_gguf: tuple  # pairs of settings, and what `forerun quantize` says it would lose of them
    refused: tuple  # a key of the config, and a value that it may not have
    refused_in_gguf: tuple
    triton_lacks = ""

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        tiny.needs_new_transformers()
        return cls.make(tmp_path_factory.mktemp(cls.__name__))

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls, folder):
        return reference(folder)

    @pytest.fixture(scope="class")
    @classmethod
    def ours(cls, folder):
        return exported(folder)

    def test_from_a_folder_and_from_our_file(self, folder, ours, expected):
        check_folder(folder)
        assert_matches(ours, expected, tokenizer=folder)

    def test_what_is_not_read_is_refused(self, folder, ours):
        for model, overrides, (key, _) in (
            (folder, dict([self.refused]), self.refused),
            (edited(ours, dict([self.refused_in_gguf])), {}, self.refused_in_gguf),
        ):
            with pytest.raises(ValueError, match=f"{re.escape(key)}(=| has )"):
                LLM(model, hf_overrides=overrides)

    @pytest.mark.sweep
    def test_the_defaults_are_transformers(self, folder, tmp_path):
        dropped, config = self.defaulted.split(), json.loads((folder / "config.json").read_text())
        text = {k: value for k, value in config.get("text_config", {}).items() if k not in dropped}
        wrapped = {"text_config": text} if text else {}
        bare = tiny.copy_checkpoint(folder, tmp_path / "bare", dropped, **wrapped)
        assert_matches(bare, reference(bare), max_model_len=512)

    @pytest.mark.sweep
    def test_settings_that_gguf_cannot_hold(self, tmp_path):
        for index, (settings, lost) in enumerate(self.beyond_gguf):
            folder = self.make(tmp_path / str(index), **settings)
            assert_matches(folder, reference(folder))
            with pytest.raises(ValueError, match=f"cannot hold this model's {lost}"):
                exported(folder)

    @pytest.mark.sweep
    @pytest.mark.parametrize("check", [check_everywhere, check_ranks])
    def test_on_other_hardware(self, folder, check):
        check(folder)

    @pytest.mark.sweep
    def test_what_triton_lacks(self, folder):
        program = pytest.importorskip("forerun.backends.triton.program")
        assert program.lacking(Model.to_generate(folder).graph) == self.triton_lacks
