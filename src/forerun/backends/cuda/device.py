"""Defines what the backend asks of a GPU, which a card and the emulator both provide."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from forerun.backends.backend import Ranks
from forerun.backends.cuda.records import Launch
from forerun.backends.cuda.source import KernelSet


class DeviceError(OSError):
    """A GPU cannot be used, is full, or has failed. The message is one line that says why."""


class DeviceFullError(DeviceError):
    """A GPU has no room for something, but can go on."""


class Grid(NamedTuple):
    """A Grid says how a kernel is launched. Each block has THREADS threads."""

    kernel: str
    blocks: int
    shared_bytes: int = 0
    is_cooperative: bool = False  # All its blocks are resident, and may wait for each other.


DRIVER_CALLS = (
    "cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel", "cuLaunchCooperativeKernel",
    "cuMemcpyDtoH", "cuMemcpyHtoD", "cuMemcpyHtoDAsync", "cuStreamSynchronize",
)  # fmt: skip
Kernels = Mapping[str, Any]  # a device's own handles, by name
# It takes a source, a target and a size, and puts every rank's bytes there, in rank order.
Gather = Callable[[int, int, int], None]


class Device(Protocol):
    """A Device runs copies and launches in order, and takes them from any thread."""

    @property
    def description(self) -> str:
        """Returns all that a passed self-test holds for: its model, driver and compiler."""

    @property
    def multiprocessors(self) -> int: ...

    @property
    def bandwidth(self) -> float | None:
        """Returns the bytes that it reads in a second, by its clock and the width of its bus."""

    @property
    def num_devices(self) -> int:
        """Returns how many of its kind the process sees."""

    def memory(self) -> tuple[int, int]:
        """Returns its free bytes, and all."""

    def allocate(self, size: int, is_constant: bool = False) -> int:
        """Returns an address. No kernel may write memory that `is_constant`."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, source: NDArray[Any]) -> None: ...

    def download(self, address: int, target: NDArray[Any]) -> None:
        """Fills an array, once all earlier launches have ended."""

    def load(self, wanted: KernelSet) -> Kernels: ...

    def launch(self, kernels: Kernels, grid: Grid, argument: Launch) -> None: ...

    def gather_among(self, ranks: Ranks) -> Gather: ...

    def upload_aside(self, address: int, source: NDArray[Any]) -> None:
        """Makes a copy while earlier launches run. None of those may touch its target."""

    def wait(self) -> None:
        """Returns once all launches have ended."""

    def driver_calls(self) -> list[int]:
        """Returns the words of the Driver in csrc/split/driver.h."""

    def address_of(self, kernel: Any) -> int:
        """Returns the handle by which those calls launch a kernel."""

    def error_of(self, status: int) -> DeviceError:
        """Returns the error for what one of those calls has returned."""
