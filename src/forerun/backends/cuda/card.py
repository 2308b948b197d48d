"""Drives an NVIDIA card. These are the only calls to its driver."""

import ctypes
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.backends.backend import Ranks
from forerun.backends.cuda import nvrtc
from forerun.backends.cuda.device import (
    DRIVER_CALLS,
    DeviceError,
    DeviceFullError,
    Gather,
    Grid,
    Kernels,
)
from forerun.backends.cuda.nccl import Communicator
from forerun.backends.cuda.records import MOST_SHARED_BYTES, THREADS, Launch
from forerun.backends.cuda.source import KernelSet
from forerun.errors import import_extra
from forerun.machine import format_bytes

Result = TypeVar("Result")
OLDEST = 80  # Ampere is the first with cp.async, and with this matrix instruction.
SIGNATURES = 12000  # the version of CUDA whose functions csrc/split/driver.h declares
DRIVERS = {12: 525, 13: 580}  # the oldest that runs the code of each version of CUDA


@cache
def _driver() -> Any:
    try:
        return import_extra("cuda.bindings.driver", "cuda")
    except ImportError as error:
        raise DeviceError(str(error)) from None


def _call(name: str, *arguments: Any) -> list[Any]:
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError:  # The bindings find no library, or no such function in it.
        raise DeviceError("NVIDIA's driver is not installed") from None
    if status:
        raise _error(name, status)
    return list(results)


def _error(what: str, status: int) -> DeviceError:
    cause = next((each.name for each in _driver().CUresult if each == status), str(status))
    kind = DeviceFullError if cause == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
    return kind(f"{what} failed with {cause}")


class Card:
    """A Card uses its primary context, which PyTorch shares, and that context's default stream."""

    def __init__(self, index: int) -> None:
        (driver,), compiler = _call("cuDriverGetVersion"), nvrtc.version()
        if driver // 1000 < compiler[0]:
            has, needed = (
                f"{driver // 1000}.{driver % 1000 // 10}",
                DRIVERS.get(compiler[0], "newest"),
            )
            raise DeviceError(
                f"NVIDIA's driver is too old, with CUDA {has}; install version {needed}"
            )
        _call("cuInit", 0)
        (self.num_devices,) = _call("cuDeviceGetCount")
        if index >= self.num_devices:
            raise DeviceError(f"there is no GPU {index}; the driver has {self.num_devices}")
        (self._device,) = _call("cuDeviceGet", index)
        name = _call("cuDeviceGetName", 128, self._device)[0].partition(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        if self.architecture < OLDEST:
            raise DeviceError(f"{name} is older than Ampere")
        if self.architecture not in nvrtc.architectures():
            raise DeviceError(f"{name} is newer than NVRTC {compiler[0]}.{compiler[1]}")
        if not self._attribute("COOPERATIVE_LAUNCH"):
            raise DeviceError(f"the driver gives {name} no cooperative launches")
        self.description = f"{name}, sm_{self.architecture}, driver {driver}, NVRTC {compiler}"
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        kilohertz, bits = map(self._attribute, ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
        self.bandwidth = 0.92 * 2e3 * kilohertz * bits / 8  # An H100 reads that share of its peak.
        (self._context,) = _call("cuDevicePrimaryCtxRetain", self._device)
        self._loaded: dict[KernelSet, Kernels] = {}

    def _attribute(self, name: str) -> int:
        attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, self._device)[0])

    def _in_context(self, name: str, *arguments: Any) -> list[Any]:
        return self._with_context(_call, name, *arguments)

    def _with_context(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """Makes a call with the card's context, and leaves the thread with the one that it had."""
        _call("cuCtxPushCurrent", self._context)
        try:
            return action(*arguments)
        finally:
            _driver().cuCtxPopCurrent()

    def gather_among(self, ranks: Ranks) -> Gather:
        return partial(self._with_context, Communicator(ranks).gather)

    def memory(self) -> tuple[int, int]:
        free, total = self._in_context("cuMemGetInfo")
        return free, total

    def allocate(self, size: int, is_constant: bool = False) -> int:
        # Under Windows the driver would spill into the host's memory, and be many times slower.
        if size > (free := self.memory()[0]):
            raise DeviceFullError(
                f"the GPU is full: {format_bytes(size)} is needed, and {format_bytes(free)} is free"
            )
        return int(self._in_context("cuMemAlloc", size)[0])

    def free(self, address: int) -> None:
        self._in_context("cuMemFree", address)

    def upload(self, address: int, source: NDArray[Any]) -> None:
        self._in_context("cuMemcpyHtoD", address, source.ctypes.data, source.nbytes)

    def download(self, address: int, target: NDArray[Any]) -> None:
        self._in_context("cuMemcpyDtoH", target.ctypes.data, address, target.nbytes)

    @cached_property
    def _side_stream(self) -> Any:
        flag = _driver().CUstream_flags.CU_STREAM_NON_BLOCKING  # It waits for no kernel.
        return self._in_context("cuStreamCreate", int(flag))[0]

    def upload_aside(self, address: int, source: NDArray[Any]) -> None:
        stream = self._side_stream
        self._in_context("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, stream)
        self._in_context("cuStreamSynchronize", stream)

    def wait(self) -> None:
        self._in_context("cuStreamSynchronize", 0)

    def driver_calls(self) -> list[int]:
        flag = int(_driver().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        found = [_call("cuGetProcAddress", n.encode(), SIGNATURES, flag)[0] for n in DRIVER_CALLS]
        if not all(found):
            raise DeviceError("NVIDIA's driver lacks a function")
        return list(map(int, [*found, self._context, self._side_stream]))

    def address_of(self, kernel: Any) -> int:
        return int(kernel)

    def error_of(self, status: int) -> DeviceError:
        return _error("a step", status)

    def load(self, wanted: KernelSet) -> Kernels:
        if wanted not in self._loaded:
            image = np.frombuffer(nvrtc.cubin_of(wanted, self.architecture), np.uint8)
            (module,) = self._in_context("cuModuleLoadData", image.ctypes.data)
            limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            kernels = {}
            for name in wanted.kernels:
                (kernels[name],) = self._in_context("cuModuleGetFunction", module, name.encode())
                self._in_context("cuFuncSetAttribute", kernels[name], limit, MOST_SHARED_BYTES)
            self._loaded[wanted] = kernels
        return self._loaded[wanted]

    def launch(self, kernels: Kernels, grid: Grid, argument: Launch) -> None:
        words = (ctypes.c_int64 * len(argument))(*argument)
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(words))
        sizes = grid.blocks, 1, 1, THREADS, 1, 1, grid.shared_bytes
        arguments = kernels[grid.kernel], *sizes, 0, ctypes.addressof(pointers)
        if grid.is_cooperative:
            self._in_context("cuLaunchCooperativeKernel", *arguments)
        else:
            self._in_context("cuLaunchKernel", *arguments, 0)


@cache
def card(index: int) -> Card:
    return Card(index)
