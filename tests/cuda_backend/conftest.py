from collections import Counter

import pytest
from tiny import ON_GPU

from forerun.backends.cuda.platform import device_named


@pytest.fixture
def traffic(monkeypatch):
    """Counts the launches of each kernel, the downloads, and the largest one's bytes."""
    counts, device = Counter(), device_named(ON_GPU["device"])
    launch, download = device.launch, device.download

    def launching(kernels, grid, argument):
        counts[grid.kernel] += 1
        launch(kernels, grid, argument)

    def downloading(address, target):
        counts["downloads"] += 1
        counts["largest"] = max(counts["largest"], target.nbytes)
        download(address, target)

    monkeypatch.setattr(device, "launch", launching)
    monkeypatch.setattr(device, "download", downloading)
    return counts
