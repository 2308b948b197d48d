"""Where untouched memory is charged for, a cache is committed as it fills, and before each use."""

import numpy as np
import pytest
import tiny

from forerun import LLM, SamplingParams
from forerun.backends import commitment
from forerun.backends.cpu import CpuBackend


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_all_that_is_written_was_committed_and_little_else(family, tmp_path, monkeypatch):
    parts = {}

    def commit(part):
        assert part.flags.c_contiguous and not part.any()
        parts[part.ctypes.data] = part.nbytes

    monkeypatch.setattr(CpuBackend, "commits_as_used", True)
    monkeypatch.setattr(commitment, "commit_memory", commit)
    llm = LLM(tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[family]), max_num_seqs=64)
    llm.generate(tiny.ids(tiny.random_tokens(600)), SamplingParams(n=3, seed=1, max_tokens=40))
    backend = tiny.runner_of(llm).backend
    for array in (each for each in (backend.cache, backend.states) if each is not None):
        is_committed = np.zeros(array.nbytes, bool)
        for address, size in parts.items():
            if address >= array.ctypes.data:
                is_committed[address - array.ctypes.data :][:size] = True
        written = array.ravel().view(np.uint8)
        assert written.any() and not written[~is_committed].any() and is_committed.mean() < 0.2
