"""No integer sum overflows, even where all codes and activations have their largest size."""

import ggufs
import numpy as np
import pytest
import tiny

from forerun import LLM, native
from forerun.layout import BLOCK_FORMATS

NAMES = sorted(BLOCK_FORMATS.keys() - {"uint4", "iq3_s_grid"})  # GGUF has neither.
WIDTH = tiny.ROUND_SIZES["hidden_size"]
# Runs of 1, 2, 16 and all values share a sign. A norm keeps these, and each rounds to 127.
SIGNS = np.float32(
    [s * (-1) ** (np.arange(WIDTH) // n) for n in (1, 2, 16, WIDTH) for s in (1, -1)]
)


@pytest.fixture(scope="module")
def passing_on(tmp_path_factory):
    """The contents of a model whose head gets a token's row of SIGNS."""
    folder = tmp_path_factory.mktemp("model")
    tiny.make_checkpoint(folder, **tiny.ROUND_SIZES, tie_word_embeddings=False)
    keys, tensors = ggufs.contents(ggufs.convert(folder, folder / "model.gguf"))
    tensors = {name: np.full_like(each, each.ndim == 1) for name, each in tensors.items()}
    tensors["token_embd.weight"][: len(SIGNS)] = SIGNS
    return keys, tensors


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep("q5_", "q6_k", "q8_0", "iq3_xxs")
def test_a_head_whose_rows_each_repeat_one_byte(passing_on, name, tmp_path, monkeypatch):
    keys, tensors = passing_on
    head = ggufs.random_blocks(name, tensors["output.weight"].shape, is_uniform=True)
    path, weights = tmp_path / "model.gguf", ggufs.dequantize(head, name)
    ggufs.write(path, keys, tensors | {"output.weight": (head, ggufs.type_of(name))})
    tokens = [*range(len(SIGNS))] * 2
    for isa in native.core().supported_isas():
        monkeypatch.setenv("FORERUN_ISA", isa)
        llm = LLM(path)
        for chunk in 1, len(tokens):
            error = np.abs(tiny.logits_of(llm, tokens, chunk) - SIGNS[tokens] @ weights.T)
            assert (error <= 1e-4 * np.abs(weights).sum(axis=1)).all()
