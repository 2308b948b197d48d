"""IQ1_S, IQ1_M, Q1_0 and Q2_0 in whole models, at the widths that their blocks allow."""

import ggufs
import numpy as np
import pytest
import tiny
from tiny import distance, logits_of, runner_of, same_bits

from forerun import LLM, native

TOKENS = tiny.random_tokens(30)
# A segment of Q1_0 and of Q2_0 is cut short in each product, after a whole one in most.
WIDTHS = {"iq1_s": (256, 512), "iq1_m": (256, 512), "q1_0": (384, 640), "q2_0": (192, 448)}


@pytest.fixture(scope="module", params=WIDTHS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def files(name, tmp_path_factory):
    """A model with a layer of experts and a dense one, in blocks and in the same floats."""
    folder, (hidden, inner), stored = tmp_path_factory.mktemp(name), WIDTHS[name], {}
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "moe_intermediate_size": hidden}
    sizes |= {"num_hidden_layers": 2, "num_experts": 2, "num_experts_per_tok": 2}
    tiny.make_checkpoint(folder, **tiny.ALL_FAMILIES["qwen3_moe"] | tiny.ROUND_SIZES | sizes)

    def encode(tensor, matrix):
        stored[tensor] = ggufs.random_blocks(name, matrix.shape, len(stored))
        return stored[tensor], ggufs.type_of(name)

    def decode(tensor, _):
        return ggufs.dequantize(stored[tensor], name), None

    return [ggufs.convert(folder, folder / f"{f.__name__}.gguf", f) for f in (encode, decode)]


@pytest.fixture(scope="module")
def expected(files):
    return logits_of(LLM(files[1]), TOKENS)


def test_it_runs_in_its_own_bytes(name, files, expected, caplog):
    llm = LLM(files[0])
    layout = runner_of(llm).model.layout
    matrices = [weight for weight in layout.formats if not weight.is_sensitive]  # not the router
    assert {layout.formats[weight].name for weight in matrices} == {name}
    assert sum(map(layout.bytes_of, matrices)) < 1.04 * files[0].stat().st_size
    assert "no kernel" not in caplog.text
    error = logits_of(llm, TOKENS) - expected  # Activations are rounded to 8 bits.
    assert np.sqrt(np.mean(error**2)) < 0.05 * expected.std()


def test_the_bits_depend_on_no_chunk_or_instruction_set(files, monkeypatch):
    whole = logits_of(LLM(files[0]), TOKENS)
    for isa in native.core().supported_isas():
        monkeypatch.setenv("FORERUN_ISA", isa)
        llm = LLM(files[0])
        assert all(same_bits(logits_of(llm, TOKENS, chunk), whole) for chunk in (1, 3, 30))


@pytest.mark.sweep("q2_0", "iq1_s")
def test_the_gpu_has_the_same_bits(files):
    on_gpu, whole = LLM(files[0], **tiny.ON_GPU), logits_of(LLM(files[0]), TOKENS)
    assert same_bits(logits_of(on_gpu, TOKENS, 21), whole)  # One step is tiled, and one streamed.


@pytest.mark.sweep()
def test_ranks_keep_the_values(files, expected):
    with LLM(files[0], backend="eager", tensor_parallel_size=2) as llm:
        assert distance(logits_of(llm, TOKENS), expected) < 1e-3
    with LLM(files[0], tensor_parallel_size=2, num_threads=2) as llm:
        error = logits_of(llm, TOKENS) - expected
    assert np.sqrt(np.mean(error**2)) < 0.05 * expected.std()
