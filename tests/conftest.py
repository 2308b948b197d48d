import os
import re
from dataclasses import replace
from functools import cache

if not os.environ.get("FORERUN_TEST_GPU"):  # This must come before anything imports Triton.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import hypothesis
import pytest
import tiny
import torch
import transformers

from forerun import LLM

if "PYTEST_XDIST_WORKER" in os.environ:  # PyTorch's threads would spin on another worker's core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of the slow sweeps")


def pytest_collection_modifyitems(config, items):
    """Without --full, a test that is marked `sweep` runs only the cases that the mark names."""

    def is_quick(item):
        case, mark = item.name.partition("[")[2], item.get_closest_marker("sweep")
        return not mark or any(re.search(pattern, case) for pattern in mark.args)

    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    os.environ["FORERUN_CACHE"] = str(tmp_path_factory.mktemp("weight-cache"))
    os.environ["OLLAMA_MODELS"] = str(tmp_path_factory.mktemp("ollama"))


@pytest.fixture(autouse=True)
def one_torch_thread(monkeypatch):
    """Training and `bench` would give PyTorch both cores again, for all later tests too."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A model with room for real chat templates, at a token a byte."""
    folder = tmp_path_factory.mktemp("roomy")
    return tiny.make_checkpoint(folder, max_position_embeddings=16384, num_hidden_layers=1)


@pytest.fixture(scope="session", params=tiny.FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return tiny.make_checkpoint(folder, **tiny.FAMILIES[request.param])


@pytest.fixture(scope="session")
def llm(llama):
    return LLM(llama)


@pytest.fixture(scope="session")
def smol():
    """A real model's folder."""
    from forerun.checkpoints.locate import locate

    try:
        return locate(tiny.SMOL_135M, None, weights=True)
    except ConnectionError as error:
        pytest.skip(str(error))


@pytest.fixture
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
