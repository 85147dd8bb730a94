"""Jobs that are started apart, each with a process group of its own, and share nothing but a store."""

import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from tests.support.ranks import run_ranks
from tests.support.tensors import raw


class Ranks(NamedTuple):
    size: int
    function: object
    arguments: tuple = ()
    lost: int | None = None


def _with_store(path, function, *arguments):
    return function(dist.FileStore(str(path)), *arguments)


def run_jobs(folder, *jobs):
    """Each function is called with the store. Returns each job's results."""
    path = folder / "shared-store"
    keeper = dist.FileStore(str(path))  # the last to close it deletes the file
    with ThreadPoolExecutor(len(jobs)) as pool:
        started = [
            pool.submit(run_ranks, size, _with_store, path, function, *arguments, lost=lost, timeout=120)
            for size, function, arguments, lost in jobs
        ]
        errors = [str(job.exception()) for job in started if job.exception()]
    del keeper
    assert not errors, "\n".join(errors)
    return [job.result() for job in started]


def in_threads(*functions):
    """Jobs of one rank each, in this process. Each function is called with the store."""
    store = dist.HashStore()
    with ThreadPoolExecutor(len(functions)) as pool:
        return [job.result() for job in [pool.submit(function, store) for function in functions]]


def loopback_store():
    """A TCPStore's server. Left to itself it would listen on all interfaces."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, with_libuv = listener.getsockname(), torch.__version__ >= "2.9"  # which took no socket before
        return dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach(), use_libuv=with_libuv)


def weights(name, shape, version=1, dtype=torch.float32):
    """Values that each job can make for itself. In dtypes that are never cast, they are any bits."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {version}".encode()))
    if dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
    size = (torch.Size(shape).numel() + 1) * dtype.itemsize
    bits = torch.randint(2 if dtype == torch.bool else 256, (size,), generator=generator, dtype=torch.uint8)
    return bits.view(dtype)[1:].reshape(shape)


def cut(tensor, mesh, placements):
    """By torch, with no communication."""
    return DTensor.from_local(tensor.contiguous(), mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def share_of(whole, like):
    return local(cut(whole, like.device_mesh, like.placements)) if isinstance(like, DTensor) else whole


def fill(state, wholes):
    for name, tensor in state.items():
        local(tensor).copy_(share_of(wholes[name], tensor))


def assert_holds(state, wholes):
    for name, tensor in state.items():
        assert raw(local(tensor)) == raw(share_of(wholes[name], tensor)), name
