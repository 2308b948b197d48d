"""All-reduces PyTorch's tensors on its own collectives: NCCL for GPUs, gloo for the CPU."""

import os
import socket
import sys
from functools import reduce
from typing import Any

import torch
import torch.distributed


def _start(world: Any, device: Any) -> None:
    """Starts the process group. The ranks meet at a store whose address goes round by MPI."""
    host = socket.gethostname()
    if world.local_size == world.size:
        host = "127.0.0.1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    listener = None if world.rank else socket.create_server((host, 0))
    host, port = world.comm.bcast(listener and (host, listener.getsockname()[1]))
    descriptor = listener.detach() if listener else None
    store = torch.distributed.TCPStore(
        host, port, world.size, not world.rank, master_listen_fd=descriptor
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = torch.distributed.Backend.default_device_backend_map[device.type]
    torch.distributed.init_process_group(
        backend, store=store, rank=world.rank, world_size=world.size
    )


def all_reduce(world: Any, tensor: Any) -> Any:
    if not torch.distributed.is_initialized():
        _start(world, tensor.device)
    wide = tensor.float().contiguous()
    parts = [torch.empty_like(wide) for _ in range(world.size)]
    torch.distributed.all_gather(parts, wide)
    return reduce(torch.add, parts).to(tensor.dtype)
