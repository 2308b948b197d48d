"""Runs one long step of an encoder on a GPU, a layer at a time, so that others can run between."""

from collections.abc import Generator

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import BackendConfig, Encoder
from forerun.backends.cuda.backend import CudaBackend
from forerun.backends.cuda.device import Device
from forerun.backends.cuda.memory import Budget
from forerun.backends.cuda.picks import PICKED
from forerun.backends.cuda.upload import uploaded
from forerun.backends.sliced import whole_span
from forerun.backends.step import NamedRows, Step


class CudaEncoder(CudaBackend, Encoder):
    """Runs one block of up to `max_rows` rows at a time. It has a launch for each op."""

    def __init__(self, config: BackendConfig, device: Device, budget: Budget) -> None:
        super().__init__(config, device, is_eager=True, budget=budget)
        self.memory.area("step", 256 * config.max_rows + 4096)  # So nothing is left to fail later.

    def encode(self, inputs: NamedRows) -> Generator[None, None, NDArray[np.float32]]:
        """Yields once each attention has ended, and returns the outputs side by side."""
        rows = len(next(iter(inputs.values())))
        job = self._job(Step((whole_span(rows, self.config),), inputs=inputs))
        common = uploaded(self.memory, lambda upload: job.put(upload, 0, 0))
        job.upload_inputs(common)
        for kernel in job.launches(common, job.program.body):
            if kernel == "attend":
                self.device.download(common.tables, np.empty(1, PICKED))
                yield
        plan, outputs = job.program.plan, []
        for buffer in (plan.buffers[index] for index in plan.outputs.values()):
            found = np.empty((rows, buffer.stride // 4), np.float32)
            self.device.download(common.scratch + buffer.offset, found)
            outputs.append(found[:, : buffer.width])
        return np.hstack(outputs)
