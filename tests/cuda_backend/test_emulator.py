"""The emulated device notices what would go wrong on a card."""

import re

import ggufs
import numpy as np
import pytest
import tiny
from tiny import runner_of

from forerun import LLM, SamplingParams
from forerun.backends.chain import run_ahead
from forerun.backends.cuda import job
from forerun.backends.cuda.device import DeviceError, Grid
from forerun.backends.cuda.emulated import emulated_device
from forerun.backends.cuda.records import Launch
from forerun.backends.cuda.source import KernelSet, native_sources
from forerun.backends.picks import Change, Edit, Pick
from forerun.backends.step import Span, Step
from forerun.errors import EngineError
from forerun.sampling.sampler import Sampler

ORDERING = r"sync_block|sync_warp|commit_copies|wait_copies<\d>|add_release|load_acquire"
SITES = [
    (name, number)
    for name, text in native_sources().items()
    if re.match(r"gpu/(?!nvidia|emulator)", name)
    for number, line in enumerate(text.splitlines(), 1)
    if re.search(rf"\b({ORDERING})\(", line.partition("//")[0])
]
FIRST = 235
SIZES = [17, 1, 16, 2, 40]  # The third crosses into a second chunk.
on_host = Sampler(SamplingParams(), 0, 0).follow


def steps(backend):
    start, pages = FIRST, [range(20)] * len(backend.config.num_pages)
    for size in SIZES:
        tokens = tuple(range(size))
        state = tiny.state_use(start - FIRST, tokens)._replace(
            source_position=start, target_position=start + size
        )
        span = Span(tokens, start, pages, size, state=state, first_seen=FIRST)
        yield backend.run(Step((span,), ["logits"])).logits.tobytes()
        start += size
    # A chain, and picks from more logits than one warp takes.
    edits = [Edit(Change.ADD, np.arange(n, 300), np.float32(n)) for n in (1, 40)]
    picks = [Pick(1, 0, start + n, 1, top_k=30, top_p=0.8, edits=edits) for n in range(3)]
    state = state._replace(source=0, source_position=start, target_position=start)
    span = Span((3,), start, pages, 1, state=state, first_seen=FIRST)
    if backend.picks:
        step = Step((span._replace(picks=picks[:1]),))
        yield [token for token, _ in run_ahead(step, [backend] * 3, [3])[0]]
        return
    tokens = [3]
    for n, pick in enumerate(picks):
        own = span._replace(tokens=(tokens[-1],), start=start + n)
        tokens.append(on_host(pick, backend.run(Step((own,), ["logits"])).logits[0]))
    yield tokens[1:]


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    """Each with its platform, its backend's config and the CPU's results."""
    sizes = {"intermediate_size": 13 * 256, "num_hidden_layers": 1}
    grouped = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 80}
    grouped |= {"n_group": 40, "moe_intermediate_size": 8}
    sparse = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    sparse |= {"indexer_compress_ratio": 2, "indexer_budget": 68}
    paths = [
        tiny.make_checkpoint(tmp_path_factory.mktemp("small"), "qwen3", vocab_size=2500),
        ggufs.with_random_blocks(tmp_path_factory.mktemp("wide"), "q6_k", **sizes),
        tiny.make_checkpoint(
            tmp_path_factory.mktemp("hybrid"),
            **tiny.ALL_FAMILIES["qwen3_5_moe"] | {"num_experts": 40, "num_experts_per_tok": 33},
        ),
        tiny.make_checkpoint(tmp_path_factory.mktemp("capped"), "gemma2", num_hidden_layers=1),
    ]
    if request.config.getoption("--full"):
        for settings in tiny.DEEPSEEK | grouped, tiny.QWEN4 | sparse:
            paths.append(tiny.make_checkpoint(tmp_path_factory.mktemp("rarer"), **settings))
    runners = [runner_of(LLM(path, device="emulated")) for path in paths]
    expected = [list(steps(runner_of(LLM(path)).backend)) for path in paths]
    return [(r.platform, r.backend.config, e) for r, e in zip(runners, expected, strict=True)]


def is_sound(models):
    try:
        return all(
            list(steps(platform.build(config))) == wanted for platform, config, wanted in models
        )
    except DeviceError:
        return False


def test_the_kernels_as_they_are(models):
    assert len(SITES) > 20 and is_sound(models)


@pytest.mark.parametrize(("file", "line"), SITES)
@pytest.mark.sweep(r"^(?!gpu/ops/(choose_blocks|route))")
def test_no_wait_barrier_or_fence_can_be_left_out(models, file, line):
    emulated_device().call("omit", file.encode(), line)
    try:
        assert not is_sound(models)
    finally:
        emulated_device().call("omit", b"", 0)


@pytest.fixture
def copy():
    """Runs the kernel that copies. Its places are a name and an offset."""
    device = emulated_device()
    places = {"plain": device.allocate(256), "constant": device.allocate(256, is_constant=True)}
    jobs = device.allocate(256)

    def run(*copies):
        table = [(places[t[0]] + t[1], places[s[0]] + s[1], size) for t, s, size in copies]
        device.upload(jobs, np.array(table, np.int64))
        device.launch(device.load(KernelSet()), Grid("copy", len(table)), Launch(jobs, len(table)))
        device.download(places["plain"], found := np.empty(64, np.float32))
        return found

    yield run
    for address in (*places.values(), jobs):
        device.free(address)


@pytest.mark.parametrize(
    ("copies", "fault"),
    [
        ([(("plain", 0), ("constant", 240), 32)], "a read out of bounds"),
        ([(("plain", 256), ("constant", 0), 16)], "a write out of bounds"),
        ([(("plain", 0), ("constant", 8), 16)], "not aligned"),
        ([(("constant", 0), ("plain", 0), 16)], "a write to a constant"),
        ([(("plain", 0), ("plain", 64), 16), (("plain", 32), ("plain", 0), 16)], "a race"),
    ],
)
def test_a_bad_access_is_named(copy, copies, fault):
    with pytest.raises(DeviceError, match=fault):
        copy(*copies)


def test_memory_that_nothing_has_written_is_nan(copy):
    assert np.isnan(copy((("plain", 0), ("constant", 0), 64))).all()


def test_a_wait_that_runs_out_fails_its_requests(llama, monkeypatch):
    llm = LLM(llama, device="emulated")
    monkeypatch.setattr(job, "PATIENCE", 0)
    for _ in range(2):
        with pytest.raises((DeviceError, EngineError), match=r"the GPU is lost.* waited too long"):
            llm.generate("the", tiny.greedy(2))
