from dataclasses import replace
from functools import cache

import pytest
import tiny


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Most of its time goes to patching the language at each call, and to overflow checks."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if tiny.GPU not in (None, "cpu"):
        return

    @cache
    def patched(function):
        interpreter._patch_lang(function.fn)
        return function.rewrite()

    def call(function, *arguments, **options):
        return patched(function)(*arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)


@pytest.fixture(autouse=True)
def without_self_test(monkeypatch):
    """On a GPU, its failure would hide what each test can tell."""
    monkeypatch.setattr("forerun.engine.loading.tested_platform", lambda platform, *_: platform)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """The interpreter takes time for each layer."""
    return tiny.make_checkpoint(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)


@pytest.fixture
def tuned(monkeypatch):
    """Changes the kernel's settings, so that a small model has what a large one would."""
    tuning = pytest.importorskip("forerun.backends.triton.tiling").TUNING
    return lambda **values: [monkeypatch.setattr(tuning, *each) for each in values.items()]
