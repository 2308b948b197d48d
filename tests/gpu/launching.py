"""Takes a step as far towards an H100 as it goes without one: Triton binds the launch's real
arguments, and compiles for them. Prints the target of each kernel. launching.py MODEL
"""

import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from forerun import LLM
from forerun.backends import pytorch
from forerun.backends.profile import Profile
from forerun.backends.step import Span, Step
from forerun.backends.triton.backend import TritonBackend
from forerun.backends.triton.kernel import persistent
from forerun.llm import engine_of

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
pytorch.triton_obstacle, TritonBackend._on_device = lambda _: None, lambda _: nullcontext()
compile_only = partial(persistent.run, warmup=True)
persistent.run = lambda *given, warmup, **options: compile_only(*given, **options)

backend = engine_of(
    LLM(sys.argv[1], backend="triton", device="cpu", load_format="dummy")
).runner.backend
assert len(persistent.device_caches[0][0]) == 1
for tokens in [(3,), (4,), (5, 6)]:
    backend.run(Step((Span(tokens, 0, [(0,)], 1),)))
    backend.profile = Profile() if tokens == (4,) else None
print(*(kernel.metadata.target.arch for kernel in persistent.device_caches[0][0].values()))
