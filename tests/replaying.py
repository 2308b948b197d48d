"""Builds tests/isa/replay.cpp, and records plans for it."""

import dataclasses
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import tiny

from forerun.backends.caches import place_caches
from forerun.backends.cpu import CpuBackend
from forerun.graph.ops.elementwise import Activate, Add, Clamp, Multiply, Scale
from forerun.graph.ops.norm import LayerNorm
from forerun.graph.ops.rope import RopeCosSin
from forerun.graph.ops.rows import Lookup
from forerun.graph.plan import pack_records
from forerun.graph.weights import Weight
from forerun.layout import Activation

ROOT = Path(__file__).parents[1]
CSRC = ROOT / "csrc"
SOURCES = ["runtime/cpu_features", "sampling/sampler", "speculation/suffix_index"]
SOURCES += [f"runtime/{name}" for name in ("pool", "program", "steps", "system", "validate")]
FORMAT_UNITS = 3
CUTS = [0, 1, 3, 6, 10, 15, 32, 45]  # Steps of every kind of tile.
LONG_CUTS = [*CUTS, *range(109, 302, 64), 302]  # Past a chunk of attention.


def build(folder, compiler, isas, options, only=None):
    """`isas` has each one's flags. It runs the `only` one, or else chooses as the package does."""
    layout = ROOT / "src/forerun/layout.py"
    subprocess.check_call([sys.executable, "-P", layout.with_stem("layout_header"), layout, folder])
    command = [compiler, "-std=c++17", "-ffp-contract=off", "-fno-math-errno", *options]
    command += ["-fno-strict-aliasing", "-Wall", "-Werror", f"-I{CSRC}", f"-I{folder}"]
    command += ["-fno-ipa-modref", "-fno-ipa-pure-const"] * ("clang" not in compiler)
    inputs = [ROOT / "tests/isa/replay.cpp", *(CSRC / f"{name}.cpp" for name in SOURCES)]
    for isa, flags in isas.items():
        names = [f"-DFORERUN_ISA={isa}", f'-DFORERUN_SIMD_HEADER="simd/{isa}.h"']
        for unit, source in enumerate(["formats"] * FORMAT_UNITS + ["kernels"]):
            inputs.append(folder / f"{isa}-{unit}.o")
            files = ["-c", CSRC / f"kernels/{source}.cpp", "-o", inputs[-1]]
            subprocess.check_call(
                [*command, "-O2", *flags, *names, f"-DFORERUN_UNIT={unit}", *files]
            )
    inputs.append(f"-DONLY_ISA={only}" if only else CSRC / "runtime/isa.cpp")
    subprocess.check_call([*command, *inputs, "-pthread", "-o", folder / "replay"])
    return folder / "replay"


def with_encoder_ops(llm):
    """Gives a tiny Llama the ops that only encoders have, fed by its own values."""
    backend = tiny.runner_of(llm).backend
    graph, config = backend.config.graph, backend.config
    first = graph.layer_inputs[0]
    norms = [weight for weight in graph.weights if len(weight.shape) == 1]
    bounds = [Weight(name, (1,)) for name in ("least", "most")]
    values = np.array([[-0.7], [0.9]], np.float32).view(np.uint8)
    places = Scale(first, 1000)

    def rule(original, op):
        if original is first:
            x = LayerNorm(Add(op, Lookup(op.table, places, 3, 5)), *norms[:2], 1e-5)
            return Clamp(x, *bounds)
        if isinstance(op, RopeCosSin):
            return dataclasses.replace(op, positions=places, axes=(0, 2) * (op.width // 4))
        return Activate(op.y, Activation.GELU) if isinstance(op, Multiply) else op

    weights = {**config.weights, **dict(zip(bounds, values, strict=True))}
    config = dataclasses.replace(config, graph=graph.rewritten(rule), weights=weights)
    tiny.runner_of(llm).backend = CpuBackend(config)
    return llm


def recording(llm, tokens, cuts, plan=None):
    backend = tiny.runner_of(llm).backend
    plan = plan or backend.plan(64)

    def numbers(*values):
        return np.array(values, np.int64).tobytes()

    num_pages, groups = 20, len(backend.config.num_pages)
    placement = place_caches(dataclasses.replace(backend.config, num_pages=(num_pages,) * groups))
    sizes = plan.rows, plan.scratch_bytes, plan.outputs["logits"], len(plan.operands)
    fields = [
        numbers(
            *sizes,
            len(cuts) - 1,
            groups,
            num_pages,
            placement.size,
            backend.config.graph.state_floats,
        )
    ]
    caches = [placement.records[cache] for cache in plan.caches]
    fields += map(pack_records, (caches, plan.buffers, plan.instructions, plan.tasks))
    fields += numbers(*plan.waits), numbers(*plan.event_sizes)
    for data, format, *shape, grid in map(backend._native_weight, plan.operands):
        fields += data.tobytes(), (format or "").encode(), numbers(*shape), grid.tobytes()
    fields += [numbers(*tokens[begin:end]) for begin, end in pairwise(cuts)]
    return b"".join(numbers(len(field)) + field for field in fields)
