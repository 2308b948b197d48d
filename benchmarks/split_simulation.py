"""Simulates Qwen3.5-35B-A3B at Q4_K_M on a 12 GB RTX 3060 with eight cores, with no GPU.

The card's part is gpu_prediction.py's, the hit rate is that of Granite 3.1 at the same share of its
experts, and an expert's time on a core is measured here. So these are no measurements.
"""

import statistics
import time
from unittest.mock import patch

import numpy as np
from gpu_prediction import HOST, HOST_OF_ROUND, Card, Prediction, drafting_seconds
from random_shapes import MTP, random_deployment

from forerun import machine
from forerun.backends.backend import BackendConfig
from forerun.backends.cpu import CpuBackend
from forerun.backends.cuda.split import BUS_RATE
from forerun.backends.step import Span, Step
from forerun.checkpoints.dummy import random_weights
from forerun.checkpoints.packed import PackedLayout
from forerun.engine.loading import place
from forerun.evaluation.expected import CROSSING_SECONDS, hit_rate
from forerun.graph.splitting import ROUTES, ROWS, Send, split_graph
from forerun.runner.placement import Placement

RTX_3060 = Card(86, 28, 1.78e9, 0.92 * 360e9, 16)
CARD_BYTES, CORES, RAM_BANDWIDTH = 11 << 30, 8, 40e9  # The last is two channels of DDR4.
ACCEPTANCE = 0.75  # of a draft token, if those before it are right


def expert_seconds(placement: Placement) -> tuple[float, float]:
    """Returns what one core takes over one expert from memory, and that expert's bytes."""
    model, generator, times = placement.model, np.random.default_rng(0), []
    sent = next(op for op in split_graph(model.graph, placement.split).ops if isinstance(op, Send))
    assert sent.routes
    layout, experts = (
        PackedLayout.of(sent.part.weights, model.layout.formats),
        min(placement.split.cached).experts,
    )
    weights, choices = layout.views(random_weights(layout)), sent.routes.width // 2
    backend = CpuBackend(BackendConfig(sent.part, layout.formats, weights, (), 16, 1, 1))
    step = Step((Span((0,), 0, (), 0),))
    for _ in range(200):
        routes = np.resize(generator.permutation(experts)[:choices], (1, 2 * choices))
        inputs = {ROWS: np.ones((1, sent.x.width), np.float32), ROUTES: routes.astype(np.float32)}
        began = time.perf_counter()
        backend.run(step._replace(inputs=inputs))
        times.append(time.perf_counter() - began)
    return statistics.median(times) / choices, layout.size / experts


def main() -> None:
    settings = {"device": "emulated", "gpu_memory_bytes": CARD_BYTES, "speculative_config": MTP}
    deployment = random_deployment("qwen3.5-35b-a3b", "q4_k_m", **settings)
    with patch.object(machine, "available_memory", lambda: 32 << 30):
        placement = place(deployment, CARD_BYTES)
    model, split = placement.model, placement.split
    predicted, layers = (
        Prediction(model.graph, model.layout.formats, RTX_3060),
        len(model.graph.layers),
    )
    hits, (of_core, size) = (
        hit_rate(split.slots / min(split.cached).experts),
        expert_seconds(placement),
    )
    of_expert = max(of_core / CORES, size / RAM_BANDWIDTH)
    print(f"{placement.summary()}\n{hits:.0%} hit; an expert takes a core {1e6 * of_core:.0f} us")
    for drafts in range(4):
        # No two rows share an expert here. The card's time for experts overlaps the CPU's.
        choices = (1 + drafts) * model.config.size("num_experts_per_tok")
        waiting = max(0, choices * ((1 - hits) * of_expert - size / RTX_3060.bandwidth))
        seconds = predicted.decode(1 + drafts, 256) + layers * (waiting + CROSSING_SECONDS)
        drafting = drafts / 3 * drafting_seconds(deployment, RTX_3060)
        seconds += HOST_OF_ROUND + drafting if drafts else HOST
        tokens = sum(ACCEPTANCE**depth for depth in range(1 + drafts))
        print(f"simulated, with {drafts} drafts: {tokens / seconds:.0f} tokens a second")
    rows, streaming = placement.max_rows, placement.cpu_weight_bytes / BUS_RATE
    # The card works on all ops since the last streamed product, while the next one comes.
    seconds = max(streaming, predicted.prefill(4096) * rows / 4096)
    print(f"simulated, a prompt of 4096: {rows / seconds:.0f} tokens a second")


if __name__ == "__main__":
    main()
