"""The kernel's test of itself, and what follows from its verdict."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny
import torch
from on_triton import DEVICE

from forerun.backends import miniature
from forerun.backends.choice import able_platform
from forerun.backends.cpu import CpuPlatform
from forerun.backends.triton import self_test
from forerun.backends.triton.platform import TritonPlatform
from forerun.config.arguments import EngineArgs
from forerun.runner.model import Model

backend = pytest.importorskip("forerun.backends.triton.backend")
KERNEL = TritonPlatform(device=DEVICE)
SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


def model_at(folder, dtype="bfloat16"):
    model = Model.to_generate(folder, dtype=dtype, load_format="dummy")
    return model.graph, model.layout


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_moe", "gemma4 small"])
@pytest.mark.sweep
def test_the_kernel_passes(name, tmp_path, tuned):
    tuned(segment=64)
    settings = tiny.ALL_FAMILIES[name] | ({"num_hidden_layers": 1} if name == "qwen3" else {})
    model = model_at(tiny.make_checkpoint(tmp_path, **settings))
    assert self_test.SelfTest(KERNEL, *model, 16).fault() == ""


def wrong(logits):
    return logits * 1.1


def uneven(logits):
    return logits * (1 + 1e-6 * (len(logits) == 1))


def broken(logits):
    raise RuntimeError("an illegal instruction")


@pytest.mark.parametrize(
    ("flaw", "message"),
    [(wrong, "10% off"), (uneven, "different bits"), (broken, "illegal"), (None, "wrong tokens")],
)
def test_it_finds_a_flaw(flaw, message, shallow, monkeypatch):
    """The exact CPU backend, with a flaw, stands in for the kernel."""
    if tiny.GPU:
        pytest.skip("it needs the native core")

    class Flawed:
        runs_multi_step = False

        def __init__(self, config, device):
            self._exact = CpuPlatform().build(config)

        def run(self, step):
            result = self._exact.run(step)
            if not flaw:
                return result._replace(argmax_ids=[each + 1 for each in result.argmax_ids])
            return result._replace(outputs={"logits": flaw(result.logits)})

    monkeypatch.setattr(backend, "TritonBackend", Flawed)
    assert message in self_test.SelfTest(KERNEL, *model_at(shallow), 16).fault()


def test_a_full_gpu_or_disk_is_no_verdict(shallow, monkeypatch):
    test = self_test.SelfTest(KERNEL, *model_at(shallow), 16)
    for cause, kind in [(torch.OutOfMemoryError(), MemoryError), (OSError("no space"), OSError)]:
        monkeypatch.setattr(test, "outputs", Mock(side_effect=cause))
        with pytest.raises(kind):
            test.fault()


@pytest.mark.parametrize(("shape", "layers"), [("qwen3-8b", 2), ("qwen3.5-0.8b", 4)])
def test_the_miniature_has_few_layers_of_every_kind(shape, layers):
    graph = self_test.SelfTest(KERNEL, *model_at(SHAPES / shape), 16)._miniature.graph
    assert {w.name.split(".")[2] for w in graph.weights if ".layers." in w.name} == {
        str(index) for index in range(layers)
    }
    assert graph.outputs["logits"].width == miniature.VOCABULARY


def test_a_failure_is_kept_and_only_a_named_backend_raises(
    shallow, monkeypatch, empty_cache, caplog
):
    faults = ["it melted", ""]
    monkeypatch.setattr(self_test.SelfTest, "fault", lambda _: faults.pop(0))
    monkeypatch.setattr(TritonPlatform, "is_on_host", False)

    def chosen(**settings):
        return able_platform(KERNEL, *model_at(shallow), EngineArgs("m", **settings))

    assert chosen().label == "cpu" and "self-test (it melted" in caplog.text
    assert chosen(device="cuda").label == f"op by op on {DEVICE}"
    with pytest.raises(ValueError, match=r"self-test \(it melted"):
        chosen(backend="triton")
    monkeypatch.setattr(backend.triton, "__version__", "4.0.0")
    assert chosen() == chosen() == KERNEL and not faults
