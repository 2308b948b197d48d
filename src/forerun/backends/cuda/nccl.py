"""Gathers the rows of all ranks through NCCL, with a card for each."""

from functools import cached_property
from typing import Any

from forerun.backends.backend import Ranks
from forerun.backends.cuda.device import DeviceError
from forerun.errors import import_extra

DEFAULT_STREAM = 0  # The kernels run there too, so a gather keeps its place among them.


def bindings() -> Any:
    """Returns NVIDIA's bindings, once they have found the library."""
    try:
        nccl = import_extra("nccl.bindings.nccl", "nccl")
        nccl.get_version()
    except (ImportError, RuntimeError):
        raise DeviceError("several cards need NCCL: run `pip install 'forerun[nccl]'`") from None
    return nccl


class Communicator:
    """A Communicator starts with the first gather, since all ranks are sure to come to that.

    It only gathers, since NCCL's own sum changes its order with the size of the batch.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._nccl, self._ranks = bindings(), ranks

    @cached_property
    def _handle(self) -> Any:
        own = b"" if self._ranks.rank else bytes(self._nccl.get_unique_id())
        name = bytearray(self._ranks.gathered(own)[0])
        return self._nccl.comm_init_rank_scalable(self._ranks.size, self._ranks.rank, 1, name, 0)

    def gather(self, source: int, target: int, size: int) -> None:
        nccl, kind = self._nccl, int(self._nccl.DataType.Uint8)
        try:
            nccl.all_gather(source, target, size, kind, self._handle, DEFAULT_STREAM)
        except nccl.NCCLError as error:
            raise DeviceError(f"NCCL failed with {error}") from None
