"""These tests need no PyTorch, so with `--confcutdir` they run wherever a wheel is installed."""

import json
import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def models():
    """The folder that prepare.py has written."""
    if not (folder := os.environ.get("FORERUN_TEST_MODELS")):
        pytest.skip("FORERUN_TEST_MODELS names no folder; `make test-windows` does")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def expected(models):
    return json.loads((models / "expected.json").read_text())


@pytest.fixture
def folder(tmp_path):
    """A folder with a space in its name, and letters that no one code page has."""
    (path := tmp_path / "Zoë's 模型 [1]").mkdir()
    return path


@pytest.fixture
def tiny(models, folder):
    return shutil.copytree(models / "tiny", folder / "tiny")


@pytest.fixture(autouse=True)
def cache(folder, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(folder / "cache"))
    return folder / "cache"
