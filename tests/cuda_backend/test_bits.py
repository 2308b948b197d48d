"""The GPU's kernels give the CPU's bits, however a step is cut and shared out."""

import random
from dataclasses import replace

import encoders
import ggufs
import numpy as np
import pytest
import tiny
from tiny import ON_GPU, logits_of, runner_of, same_bits

from forerun import LLM
from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.emulated import EmulatedDevice
from forerun.backends.cuda.memory import Budget
from forerun.backends.cuda.platform import CudaPlatform
from forerun.backends.step import Span, StateUse, Step
from forerun.quantization.formats import FLOAT_FORMATS, FORMATS

TOKENS = tiny.random_tokens(300)
DENSE = {name: tiny.ALL_FAMILIES[name] for name in (*tiny.FAMILIES, "gemma4 small", "gemma4 dense")}
DENSE |= {
    "smollm3": {"kind": "smollm3", "num_hidden_layers": 4},
    "olmo3": {"kind": "olmo3", "num_hidden_layers": 4, "sliding_window": 19},
    "opt": {"kind": "opt", "ffn_dim": 107, "word_embed_proj_dim": 72, "head_dim": 12},
}


def in_steps(llm, sizes):
    """The logits of one sequence on shuffled pages. Small steps begin just before a new chunk."""
    runner, rows, start = runner_of(llm), [], 0
    pages = [random.Random(0).sample(range(20), 20)] * len(runner.pools)
    for size in sizes:
        part = tuple(TOKENS[start:][:size])
        span = Span(part, start, pages, min(size, 70), True, state=tiny.state_use(start, part))
        rows.append(runner.backend.run(Step((span,), ["logits"])).logits.copy())
        start += size
    return np.concatenate(rows)


def assert_as_on_the_cpu(model, sizes=(17, 1, 2, 3, 9), **options):
    found, expected = (in_steps(LLM(model, **each | options), sizes) for each in (ON_GPU, {}))
    assert np.isfinite(expected).all() and same_bits(found, expected)


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.sweep("gemma4", "smol", "olmo", "opt", "phi3")
def test_every_dense_family(name, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **DENSE[name])
    assert_as_on_the_cpu(folder, (250, 1, 2, 9, 1, 16, 4, 17), quantization="q8_0")


@pytest.mark.parametrize("name", [name for name in tiny.ALL_FAMILIES if name not in DENSE])
@pytest.mark.parametrize("quantization", [None, "q4_0"])
@pytest.mark.sweep("None-(gpt_oss|nemotron_h moe)", "q4_0-qwen3_5_moe")
def test_every_other_family(name, quantization, tmp_path):
    folder = tiny.make_checkpoint(tmp_path, **tiny.ALL_FAMILIES[name])
    assert_as_on_the_cpu(folder, (90, 1, 2, 9, 1, 16, 17), quantization=quantization)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "mxfp4", "iq3_s"])
@pytest.mark.sweep("q4_k")
def test_experts_in_whole_units(name, tmp_path):
    settings = tiny.ALL_FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 256, "num_experts": 5}
    assert_as_on_the_cpu(ggufs.with_random_blocks(tmp_path, name, **settings), (40, 1, 3))


def test_experts_of_more_rows_than_a_block_lists(tmp_path):
    folder = tiny.make_checkpoint(tmp_path, num_hidden_layers=1, **tiny.ALL_FAMILIES["mixtral"])
    models = (LLM(folder, max_num_batched_tokens=600, **each) for each in (ON_GPU, {}))
    assert same_bits(*(logits_of(llm, TOKENS * 2, 600) for llm in models))


@pytest.mark.parametrize("sizes", [(256, 256), (5, 129)])
def test_recurrent_heads_of_every_size_with_drafts_and_snapshots(sizes, tmp_path):
    heads = dict(zip(["linear_key_head_dim", "linear_value_head_dim"], sizes, strict=True))
    folder = tiny.make_checkpoint(tmp_path, **tiny.QWEN3_5 | heads | {"linear_num_value_heads": 2})
    # Each is a start, rows and a use of the state. The second and third leave rejected drafts.
    steps = [
        (0, 18, StateUse(-1, 0, 0, 18, [(16, 1)])),
        (18, 5, StateUse(0, 0, 18, 19)),
        (21, 3, StateUse(0, 0, 19, 19)),
        (23, 4, StateUse(0, 0, 19, 24, [(20, 2)])),
        (16, 2, StateUse(1, 3, 16, 18)),
        (20, 17, StateUse(2, 3, 20, 37)),
    ]
    backends = [runner_of(LLM(folder, **each)).backend for each in (ON_GPU, {})]
    for start, rows, state in steps:
        tokens = tuple(tiny.random_tokens(rows, seed=start))
        step = Step((Span(tokens, start, [range(3)], rows, state=state),), ["logits"])
        found, expected = (each.run(step).logits for each in backends)
        assert np.isfinite(expected).all() and same_bits(found, expected)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sweep("q6_k", "q5_1", "float16")
def test_every_format_with_panels_that_take_several_rounds(name, tmp_path):
    sizes = {"intermediate_size": 13 * 256, "num_hidden_layers": 1}
    if name in FLOAT_FORMATS:
        model = tiny.make_checkpoint(tmp_path, **sizes | {"intermediate_size": 3300})
        assert_as_on_the_cpu(model, dtype=name)
    else:
        assert_as_on_the_cpu(ggufs.with_random_blocks(tmp_path, name, **sizes))


@pytest.mark.parametrize(("head_dim", "heads"), [(44, 6), (2, 40), (512, 10)])
@pytest.mark.parametrize("cache", ["int8", "auto"])
@pytest.mark.sweep("int8-44", "auto-2-")
def test_heads_of_every_size(head_dim, heads, cache, tmp_path):
    sizes = {"head_dim": head_dim, "num_attention_heads": heads, "hidden_size": 4 * heads}
    folder = tiny.make_checkpoint(tmp_path, "qwen3", num_hidden_layers=1, **sizes)
    assert_as_on_the_cpu(folder, (254, 1, 5, 20), kv_cache_dtype=cache)


@pytest.mark.parametrize("blocks", [1, 2, 7, 16])
def test_the_number_of_multiprocessors(llama, blocks, monkeypatch):
    monkeypatch.setattr(EmulatedDevice, "multiprocessors", blocks)
    assert_as_on_the_cpu(llama, quantization="q4_0")


def test_launches_for_each_op(llama):
    assert_as_on_the_cpu(llama, enforce_eager=True)


def test_a_step_whose_partials_find_no_room(llama, monkeypatch):
    monkeypatch.setattr(Budget, "partial_bytes", 2000)
    assert_as_on_the_cpu(llama, (256, 1, 3))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep("0")
def test_random_batches(seed, tmp_path):
    rng = random.Random(seed)
    kv_heads, window = rng.randint(1, 3), rng.choice([None, 5, 40, 257])
    sizes = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * rng.randint(1, 7)}
    sizes |= {"hidden_size": sizes["num_attention_heads"] * rng.randint(1, 40)}
    sizes |= {"intermediate_size": rng.randint(1, 700), "head_dim": 2 * rng.randint(1, 40)}
    folder = tiny.make_checkpoint(tmp_path, "mistral", sliding_window=window, **sizes)
    options = {"quantization": rng.choice([None, "q4_0", "q8_0"]), "num_gpu_blocks_override": 200}
    backends = [runner_of(LLM(folder, **options | each)).backend for each in (ON_GPU, {})]
    firsts = [rng.choice([0, 230, 500]) for _ in range(4)]
    starts = list(firsts)
    for _ in range(10):
        spans, most = [], rng.choice([1, 3, 25])
        for i in rng.sample(range(4), rng.randint(1, 4)):
            tokens = tuple(rng.choices(range(333), k=rng.randint(1, most)))
            pages, outputs = [range(i, 200, 4)], rng.randint(0, len(tokens))
            spans.append(Span(tokens, starts[i], pages, outputs, first_seen=firsts[i]))
            starts[i] += len(tokens)
        step = Step(tuple(spans), ["logits", "hidden_state", "layer_states"], layers=(1,))
        found, expected = (each.run(step) for each in backends)
        assert found.argmax_ids == expected.argmax_ids
        assert all(same_bits(found.outputs[name], expected.outputs[name]) for name in step.outputs)


@pytest.mark.parametrize("rows", [4, 23])
def test_a_later_rows_nan_reaches_no_earlier_row(llm, rows):
    """A rejected draft may be such a row."""
    config = runner_of(llm).backend.config
    table = runner_of(llm).model.embedding
    values = config.weights[table].view(np.float32).copy()
    values[7] = np.nan  # the first input of that token, in the first panel
    config = replace(config, weights=config.weights | {table: values.view(np.uint8)})
    step = Step((Span((*range(8, 7 + rows), 7), 0, [[0, 1]], rows),))
    found = CudaPlatform(device=ON_GPU["device"]).build(config).run(step).argmax_ids
    assert found == CpuBackend(config).run(step).argmax_ids and found.index(-1) == rows - 1


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_encoders(kind, tmp_path):
    folder = encoders.make_encoder(tmp_path, kind)
    found, expected = (encoders.vectors(LLM(folder, **o), encoders.TEXTS) for o in (ON_GPU, {}))
    assert same_bits(found, expected)
    folder = encoders.make_encoder(tmp_path / "reranker", kind, scores=True)
    found, expected = (LLM(folder, **o).score("a tide", encoders.TEXTS) for o in (ON_GPU, {}))
    assert [each.outputs.score for each in found] == [each.outputs.score for each in expected]


@pytest.mark.parametrize("quantization", [None, "q8_0", "q4_0"])
@pytest.mark.sweep("None", "q4_0")
def test_a_real_model(smol, quantization):
    tokens = [504, 6376, 314]
    found, expected = (
        logits_of(LLM(smol, quantization=quantization, max_model_len=64, **each), tokens, 2)
        for each in (ON_GPU, {})
    )
    assert same_bits(found, expected)
