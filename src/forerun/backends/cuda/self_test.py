"""Compares a card's bits with the CPU's, before a model first runs on it.

The first layers of the model run on both with random weights, in the very kernels that the model
will use. Equal bits are a proof, where a tolerance would be a guess.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from forerun import machine, native
from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.chain import run_ahead
from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.builds import cached
from forerun.backends.cuda.device import Device, DeviceError
from forerun.backends.cuda.source import KernelSet, digest_of
from forerun.backends.miniature import formats_of, miniatures
from forerun.backends.picks import Change, Edit, Pick
from forerun.backends.step import Span, StateUse, Step
from forerun.checkpoints.dummy import random_weights
from forerun.checkpoints.packed import PackedLayout
from forerun.graph.graph import LOGITS, Graph
from forerun.graph.op import Op
from forerun.graph.ops.experts import ExpertLinear
from forerun.graph.ops.rows import Embed, Input
from forerun.graph.weights import Weight
from forerun.layout import CHUNK_POSITIONS, SLAB_POSITIONS
from forerun.quantization.formats import Format

STEPS, CHAIN = (66, 1, 1, 2, 4, 9), 3  # the rows of each step, and the tokens that are drawn then
FIRST = CHUNK_POSITIONS - 67  # Attention sees no earlier position, and soon has two chunks.
PAGES = (FIRST + sum(STEPS) + CHAIN) // SLAB_POSITIONS + 1
MOST_EXPERT_VALUES = 1 << 31  # A card that a model is split for must hold its miniature whole.


def miniature_of(graph: Graph, formats: Mapping[Weight, Format]) -> BackendConfig:
    """Returns the smallest that has each kind of op and of cache, still without weights.

    A format that only later layers have takes the place of a commoner one, where one fits.
    """

    def kinds(each: Graph) -> set[object]:
        ops = (op for op in each.ops if not isinstance(op, Input))  # No kernel runs those.
        return {*map(type, ops), *(cache[1:] for cache in each.caches)}

    small = next(each for each in miniatures(graph) if kinds(each) == kinds(graph))
    small = _with_fewer_experts(small)
    own = formats_of(small, formats)
    for missing in sorted({*formats.values()} - {*own.values()}, key=lambda each: each.name):
        counts = Counter(own.values())
        for weight, format in own.items():
            if (
                counts[format] > 1
                and not weight.experts
                and not weight.shape[1] % missing.unit_values
            ):
                own[weight] = missing
                break
    pages, threads = (PAGES,) * len(small.cache_groups), machine.usable_cores()
    sizes = pages, SLAB_POSITIONS, max(STEPS), threads
    return BackendConfig(small, own, {}, *sizes, num_states=1)


def _with_fewer_experts(graph: Graph) -> Graph:
    """Returns the graph with only as many experts as a small card holds. The others give zeros."""
    total = sum(op.weight.num_values for op in graph.ops if isinstance(op, ExpertLinear))

    def rule(_: Op, op: Op) -> Op:
        if not isinstance(op, ExpertLinear):
            return op
        kept = 0, max(1, op.weight.experts * MOST_EXPERT_VALUES // total)
        bias = op.bias and op.bias.of_experts(kept)
        return replace(op, weight=op.weight.of_experts(kept), bias=bias)

    return graph.rewritten(rule) if total > MOST_EXPERT_VALUES else graph


def _results(backend: Backend, graph: Graph) -> Iterator[tuple[list[int], list[bytes]]]:
    vocabulary = min(op.table.shape[0] for op in graph.ops if isinstance(op, Embed))
    pages, start = [range(PAGES)[::-1]] * len(graph.cache_groups), FIRST
    for rows in STEPS:
        tokens = tuple(position**2 % vocabulary for position in range(start, start + rows))
        state = StateUse(0 if start > FIRST else -1, 0, start, start + rows)
        span = Span(tokens, start, pages, rows, state=state, first_seen=FIRST)
        argmax_ids, outputs, *_ = backend.run(Step((span,), list(graph.outputs)))
        yield argmax_ids, [each.tobytes() for each in outputs.values()]
        start += rows


def _drawn(backend: Backend, graph: Graph) -> list[int]:
    """Returns tokens that are drawn with every kind of filter and edit. A GPU's come in a chain."""
    start, size = FIRST + sum(STEPS), graph.outputs[LOGITS].width
    edits = [Edit(Change.PENALIZE, np.arange(0, size, 2), np.float32(1.5))]
    pick = Pick(1, 0, start, 2, 1e-4, size // 2, 0.9, edits, np.arange(size) % 3 > 0)
    pages = [range(PAGES)[::-1]] * len(graph.cache_groups)
    span = Span((0,), start, pages, 1, state=StateUse(0, 0, start, start), first_seen=FIRST)
    if backend.picks and backend.runs_multi_step:
        step = Step((span._replace(picks=[pick]),))
        return [token for token, _ in run_ahead(step, [backend] * CHAIN, [CHAIN])[0]]
    tokens = [0]
    for position in range(start, start + CHAIN):
        own, pick = (
            span._replace(tokens=(tokens[-1],), start=position),
            pick._replace(position=position),
        )
        if backend.picks:
            tokens += backend.run(Step((own._replace(picks=[pick]),))).argmax_ids
        else:
            logits = backend.run(Step((own,), [LOGITS])).logits[0]
            tokens.append(pick.token_of(logits, native.kernels()))
    return tokens[1:]


def compare(config: BackendConfig, kernels: KernelSet, device: Device) -> None:
    """Raises a DeviceError unless a model's kernels give the CPU's bits for its miniature."""
    layout = PackedLayout.of(config.graph.weights, config.formats)
    config = replace(config, weights=layout.views(random_weights(layout)))
    with (
        closing(CpuBackend(config)) as cpu,
        closing(CudaBackend(config, device, kernels=kernels)) as gpu,
    ):
        pairs = zip(STEPS, _results(cpu, config.graph), _results(gpu, config.graph), strict=True)
        for rows, expected, found in pairs:
            if found != expected:
                raise DeviceError(f"a {rows}-row step has other bits than the CPU's")
        if LOGITS in config.graph.outputs and _drawn(gpu, config.graph) != _drawn(
            cpu, config.graph
        ):
            raise DeviceError("it draws other tokens than the CPU")


def test_once(graph: Graph, formats: Mapping[Weight, Format], device: Device) -> None:
    """Compares, unless this device has passed with these kernels and shapes before."""

    def passed() -> bytes:
        compare(config, kernels, device)
        return b""

    config, kernels = miniature_of(graph, formats), KernelSet.of(graph, formats)
    shapes = [(type(op).__name__, op.width) for op in config.graph.ops]
    name = f"passed-{digest_of(kernels.files(), [device.description, shapes])}"
    device.load(kernels)
    cached(name, "Testing the GPU's kernels, once", passed)
