"""Tests the GPU's kernel before a model first runs on it, since it may be new to that GPU.

A miniature of the model, with random weights, runs on the very kernel that the model will. Its
logits must have the same bits in both tiles, and be near the eager backend's in float32, and it
must pick their argmax.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import machine
from forerun.arithmetic import ceil_div
from forerun.backends.backend import Backend, BackendConfig
from forerun.backends.eager.platform import EagerPlatform
from forerun.backends.miniature import formats_of, miniatures
from forerun.backends.platform import Platform
from forerun.backends.step import MultiStep, Span, StateUse, Step
from forerun.checkpoints.dummy import random_weights
from forerun.checkpoints.packed import PackedLayout
from forerun.config.devices import KernelChoice
from forerun.errors import logger
from forerun.files import read_text, replacing
from forerun.graph.graph import HIDDEN_STATE, LOGITS, Graph
from forerun.graph.ops.rows import Embed

TOLERANCE = 0.05  # The kernel rounds activations to bfloat16, which gives about 1%.
MOST_ROWS = 256


class SelfTest:
    """Holds the smallest miniature of a model that is compiled into the same kernel."""

    def __init__(
        self, platform: Platform, graph: Graph, layout: PackedLayout, page_size: int
    ) -> None:
        from forerun.backends.triton import backend, tiling

        self._platform, self._formats, self._page_size = platform, layout.formats, page_size
        self._length = tiling.TUNING.segment + 40  # so that attention has two segments
        wanted = backend.identity(self._config(graph), platform.device)
        self._miniature = next(
            each
            for each in map(self._config, miniatures(graph))
            if backend.identity(each, platform.device) == wanted
        )
        self.key = hashlib.sha256(wanted.encode()).hexdigest()[:32]

    def verdict(self) -> str:
        """Returns the fault that the test has found, now or at an earlier start, or else ""."""
        note = machine.cache_folder() / "self-tests" / self.key
        if not note.exists():
            logger.info("testing the kernel on this GPU, once")
            fault = self.fault()
            note.parent.mkdir(parents=True, exist_ok=True)
            with replacing(note) as file:
                file.write(fault.encode())
        return (fault := read_text(note)) and f"{fault}; delete {note} to test again"

    def with_weights(self) -> BackendConfig:
        config = self._miniature
        layout = PackedLayout.of(config.graph.weights, dict(config.formats))
        packed = random_weights(layout)
        return replace(config, weights=layout.views(packed))

    def fault(self) -> str:
        """Returns what is wrong with the kernel, or "" if nothing is. Passing troubles raise."""
        import torch

        config = self.with_weights()
        eager = EagerPlatform("eager", self._platform.device, "float32", KernelChoice(frozenset()))
        try:
            expected = self.outputs(eager.build(config), _chunks(self._length, MOST_ROWS))
            return self._fault(self._platform.build(config), expected)
        except torch.OutOfMemoryError:
            raise MemoryError(
                f"{self._platform.device} has too little free memory. Choose device='cpu'."
            ) from None
        except Exception as error:
            if isinstance(error, MemoryError | OSError) and not isinstance(error, TimeoutError):
                raise
            return f"{type(error).__name__}: {str(error).strip():.200}"

    def _fault(self, kernel: Backend, expected: NDArray[Any]) -> str:
        found = self.outputs(kernel, _chunks(self._length, MOST_ROWS))
        # The median, since any rounding sends a row at a near-tie to another expert.
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        if not (distance := np.max([np.median(errors), np.median(errors[-17:])])) < TOLERANCE:
            return f"its results are {distance:.0%} off the eager backend's"
        mixed = [1, 16, *_chunks(self._length - 34, 100), 16, 1]
        if found.tobytes() != self.outputs(kernel, mixed).tobytes():
            return "its two tiles give different bits"
        is_right = LOGITS not in self._miniature.graph.outputs or self._picks_right(kernel)
        return "" if is_right else "it picks the wrong tokens"

    def _picks_right(self, kernel: Backend) -> bool:
        """Decodes two tokens each for two sequences, in one launch if it can, and step by step."""
        pages = [[range(index, index + 1)] * len(self._miniature.num_pages) for index in (0, 1)]
        ahead = []
        if kernel.runs_multi_step:
            spans = tuple(Span((index,), 0, pages[index], 1) for index in (0, 1))
            step = Step(spans, multi_step=MultiStep([[0], [1]], [2, 2], [(), ()], None))
            ahead = [one.argmax_ids[0] for own in kernel.run(step).multi_step for one in own]
        picked, best = list[int](), list[int]()
        for index in (0, 1):
            token = index
            for position in (0, 1):
                state = StateUse(position - 1, 0, position, position + 1)
                span = Span((token,), position, pages[index], 1, state=state)
                result = kernel.run(Step((span,), [LOGITS]))
                token = int(result.logits.argmax())
                picked, best = picked + result.argmax_ids, [*best, token]
        return picked == best and (ahead == best or not kernel.runs_multi_step)

    def _config(self, graph: Graph) -> BackendConfig:
        formats = formats_of(graph, self._formats)
        pages = (1 + ceil_div(self._length, self._page_size),) * len(graph.cache_groups)
        return BackendConfig(graph, formats, {}, pages, self._page_size, MOST_ROWS, 1, num_states=1)

    def outputs(self, backend: Backend, chunks: Sequence[int]) -> NDArray[Any]:
        """Returns the miniature's results for some fixed tokens, which it runs in these chunks."""
        config, results = self._miniature, []
        vocabulary = min(op.table.shape[0] for op in config.graph.ops if isinstance(op, Embed))
        tokens = np.random.default_rng(0).integers(vocabulary, size=self._length).tolist()
        name = LOGITS if LOGITS in config.graph.outputs else HIDDEN_STATE
        pages = [range(count)[::-1] for count in config.num_pages]
        for size, end in zip(chunks, accumulate(chunks), strict=True):
            start = end - size
            state = StateUse(0 if start else -1, 0, start, end)
            span = Span(tuple(tokens[start:end]), start, pages, size, state=state)
            results.append(backend.run(Step((span,), [name])).outputs[name].copy())
        return np.concatenate(results)


def _chunks(length: int, size: int) -> list[int]:
    return [min(size, length - first) for first in range(0, length, size)]
