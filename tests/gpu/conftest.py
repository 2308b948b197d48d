import pytest
import tiny

from forerun.backends.triton.platform import TritonPlatform


@pytest.fixture(autouse=True)
def without_self_test(monkeypatch, request, quicker_interpreter):
    """On a GPU, its failure would hide what each test can tell."""
    if request.path.name != "test_self_test.py":
        monkeypatch.setattr(TritonPlatform, "fault", lambda *_: "")


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """The interpreter takes time for each layer."""
    return tiny.make_checkpoint(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)


@pytest.fixture
def tuned(monkeypatch):
    """Changes the kernel's settings, so that a small model has what a large one would."""
    tuning = pytest.importorskip("forerun.backends.triton.tiling").TUNING
    return lambda **values: [monkeypatch.setattr(tuning, *each) for each in values.items()]
