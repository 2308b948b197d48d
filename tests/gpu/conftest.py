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
