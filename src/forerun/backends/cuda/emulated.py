"""Runs the GPU's kernels on the CPU, with shuffled warps, poisoned memory and every access checked.

csrc/gpu/emulator has the device. It is for tests, and for finding a fault without a card.
"""

import ctypes
import os
import platform
import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import machine, native
from forerun.backends.backend import Ranks
from forerun.backends.cuda.builds import cached
from forerun.backends.cuda.device import (
    DRIVER_CALLS,
    DeviceError,
    DeviceFullError,
    Gather,
    Grid,
    Kernels,
)
from forerun.backends.cuda.records import Launch
from forerun.backends.cuda.source import DEFINES, MAIN, Files, KernelSet, digest_of
from forerun.graph.plan import pack_records
from forerun.system import system

OPTIONS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-I.", *DEFINES]
OPTIONS += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions"]
# The device defines what the sanitizer's checks call, so the library is linked without that.
UNITS = {MAIN: ["-O2", "-fsanitize=thread"], "gpu/emulator/device.cpp": ["-O3"]}
_ADDRESS, _SIZE, _FLAG, _TEXT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, ctypes.c_char_p
SIGNATURES: dict[str, list[Any]] = {  # the result, and then the arguments
    "allocate": [_ADDRESS, _SIZE, _FLAG],
    "free": [None, _ADDRESS],
    "copy": [_FLAG, _ADDRESS, _ADDRESS, _SIZE, _ADDRESS],
    "launch": [_TEXT, _ADDRESS, _TEXT, ctypes.c_int, _SIZE, _FLAG],
    "omit": [None, _TEXT, ctypes.c_int],
    "driver": [None, _ADDRESS],
    "fault": [_TEXT],
}


def _compiled(files: Files, compiler: list[str]) -> bytes:
    def run(*arguments: str) -> None:
        try:
            subprocess.run([*compiler, *arguments], cwd=folder, check=True, capture_output=True)
        except FileNotFoundError:
            raise DeviceError(f"it needs a C++ compiler, and there is no {compiler[0]}") from None
        except subprocess.CalledProcessError as failure:
            error = DeviceError(f"{compiler[0]} cannot compile its kernels")
            error.add_note(failure.stderr.decode(errors="replace"))
            raise error from None

    with TemporaryDirectory() as folder, ThreadPoolExecutor() as executor:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text, "utf-8")
        list(executor.map(lambda unit: run(*UNITS[unit], "-c", unit, "-o", f"{unit}.o"), UNITS))
        run("-shared", *(f"{unit}.o" for unit in UNITS), "-o", "library", "-ldl")
        return Path(folder, "library").read_bytes()


def library_image() -> bytes:
    """Returns the shared library. It has every format and op, since one build takes a while."""
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *OPTIONS]
    compiler += ["-mavx2", "-mfma"] if "avx2" in native.core().supported_isas() else []
    files = KernelSet().files()
    name = f"emulated-{digest_of(files, [compiler, UNITS, platform.platform()])}"
    return cached(name, "Compiling the emulated GPU, once", lambda: _compiled(files, compiler))


class EmulatedDevice:
    """An EmulatedDevice has the host's free memory, and runs on the core of whoever calls it."""

    description = "an emulated GPU"
    multiprocessors, num_devices, bandwidth = 3, 1, None

    def __init__(self) -> None:
        if not system.HAS_GPU_EMULATOR:
            raise DeviceError("the emulated GPU needs Linux or macOS; on Windows, use WSL2")
        self._lock = threading.RLock()  # A finalizer may free memory in the middle of a call.

    @cached_property
    def _library(self) -> ctypes.CDLL:
        with TemporaryDirectory() as folder:
            Path(folder, "emulated.so").write_bytes(library_image())
            library = ctypes.CDLL(str(Path(folder, "emulated.so")))
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, f"emulator_{name}")
            function.restype, function.argtypes = result, arguments
        return library

    def call(self, name: str, *arguments: Any) -> Any:
        with self._lock:
            return getattr(self._library, f"emulator_{name}")(*arguments)

    def memory(self) -> tuple[int, int]:
        free = machine.available_memory()
        return free, free

    def allocate(self, size: int, is_constant: bool = False) -> int:
        if not (address := self.call("allocate", size, is_constant)):
            raise DeviceFullError(f"the emulated GPU has no room for {machine.format_bytes(size)}")
        return int(address)

    def free(self, address: int) -> None:
        self.call("free", address)

    def upload(self, address: int, source: NDArray[Any]) -> None:
        if not self.call("copy", address, source.ctypes.data, source.nbytes, address):
            raise DeviceError("a copy to the device is out of bounds")

    def download(self, address: int, target: NDArray[Any]) -> None:
        if not self.call("copy", target.ctypes.data, address, target.nbytes, address):
            raise DeviceError("a copy from the device is out of bounds")

    def load(self, wanted: KernelSet) -> Kernels:
        with self._lock:
            return {name: getattr(self._library, name) for name in wanted.kernels}

    def launch(self, kernels: Kernels, grid: Grid, argument: Launch) -> None:
        if fault := self.call("launch", kernels[grid.kernel], pack_records([argument]), *grid[1:]):
            raise DeviceError(f"the kernel {grid.kernel} has {fault.decode()}")

    upload_aside = upload

    def wait(self) -> None:
        """Returns at once, since a launch has ended when it returns."""

    def driver_calls(self) -> list[int]:
        self.call("driver", calls := (ctypes.c_uint64 * (len(DRIVER_CALLS) + 2))())
        return list(calls)

    def address_of(self, kernel: Any) -> int:
        return ctypes.cast(kernel, _ADDRESS).value or 0

    def error_of(self, status: int) -> DeviceError:
        fault = self.call("fault").decode()
        return DeviceError(f"a kernel has {fault}" if fault else "a copy is out of bounds")

    def gather_among(self, ranks: Ranks) -> Gather:
        def gather(source: int, target: int, size: int) -> None:
            self.download(source, own := np.empty(size, np.uint8))
            self.upload(target, np.concatenate(ranks.gathered(own)))

        return gather


@cache
def emulated_device() -> EmulatedDevice:
    return EmulatedDevice()
