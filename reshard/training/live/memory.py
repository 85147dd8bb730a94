"""Between torch's memory and the engine. CPU tensors are used in place; others go through reused host buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from reshard.checkpoint.dtypes import Array, DType, dtype_named
from reshard.checkpoint.tensor import Tensor, crop
from reshard.engine.cuts import flat_bytes
from reshard.engine.sink import Transfer
from reshard.errors import ReshardError
from reshard.sharding.box import Box
from reshard.storage.blob import Blob, Bytes, Memory

_BUFFER_BYTES = 4 << 20
_free_buffers: dict[bool, list[torch.Tensor]] = {True: [], False: []}  # by whether they are pinned
_side_streams: dict[torch.device, Any] = {}


def in_reach(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are what lies in host memory."""
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """Offloading frees a tensor's storage and keeps its shape. Touching it then would crash the process."""
    if not tensor.untyped_storage().size() and tensor.numel():
        raise ReshardError(f"The storage of {name!r} has been freed. Bring offloaded state back first.")


class _Exposed:
    """``Tensor.numpy`` knows no bfloat16, and for good forbids the resizing by which offloading frees memory."""

    def __init__(self, tensor: torch.Tensor, bits: np.dtype[Any]) -> None:
        self.tensor, itemsize, typestr = tensor, bits.itemsize, bits.str
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(stride * itemsize for stride in tensor.stride()),
            "typestr": typestr,
            "descr": [("", typestr)],  # optional, but NumPy 2.1 crashes on raw bytes without it
        }


def array_of(tensor: torch.Tensor, dtype: DType) -> Array:
    """The memory of a tensor that is in reach and not empty, as bits."""
    if not tensor.data_ptr():
        raise ReshardError(f"A {type(tensor).__name__} of the state has no memory. Put a plain tensor in its place.")
    return np.asarray(_Exposed(tensor, dtype.bits))


def copy_of(tensor: torch.Tensor) -> Array:
    dtype = dtype_named(tensor.dtype)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype.numpy)
    return array_of(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()), dtype).view(
        dtype.numpy
    )


def _on(device: torch.device) -> AbstractContextManager[object]:
    """A new thread starts on GPU 0, where pinning memory or leaving a stream would make a context for every rank."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _side_stream(device: torch.device) -> Any:
    if device not in _side_streams:  # of two threads that make one, both must use the same
        _side_streams.setdefault(device, torch.cuda.Stream(device))  # type: ignore[no-untyped-call]
    return _side_streams[device]


def follow_training(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """Have the side streams wait for the kernels that the calling thread has queued so far. Returns their devices."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    for device in devices:
        with _on(device):
            _side_stream(device).wait_stream(torch.cuda.current_stream(device))
    return devices


@contextmanager
def _copying(device: torch.device) -> Iterator[None]:
    """Copies made in here run beside the training's kernels, and are complete at the end."""
    if device.type != "cuda":
        yield
        return
    with _on(device), torch.cuda.stream(_side_stream(device)):
        try:
            yield
        finally:
            _side_stream(device).synchronize()


@contextmanager
def _host_buffer(nbytes: int, device: torch.device) -> Iterator[torch.Tensor]:
    free = _free_buffers[device.type == "cuda"]
    try:
        buffer = free.pop()
    except IndexError:
        buffer = None
    if buffer is None or len(buffer) < nbytes:
        buffer = _allocate((max(nbytes, _BUFFER_BYTES),), torch.uint8, device)
    try:
        yield buffer[:nbytes]
    finally:
        free.append(buffer)


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory for copies to or from a device."""
    with _on(device), torch.inference_mode(False):  # or it could not be reused outside that mode
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class _DeviceBlob(Blob):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.name = f"a tensor on {tensor.device}"
        self._bytes = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)

    @property
    def size(self) -> int:
        return len(self._bytes)

    def read_into(self, offset: int, out: Bytes) -> None:
        source = self._bytes[offset : offset + len(out)]
        with _host_buffer(len(out), source.device) as buffer:
            with _copying(source.device):
                buffer.copy_(source, non_blocking=source.is_cuda)
            out[:] = buffer.numpy()


def _memory_of(tensor: torch.Tensor, dtype: DType) -> Memory:
    return Memory(flat_bytes(np.ascontiguousarray(array_of(tensor, dtype))))


TileKey = tuple[int, int]  # a tensor's position in the plan, and a tile's number
Parts = Mapping[TileKey, tuple[torch.Tensor, DType]]


def lend(parts: Parts) -> dict[TileKey, Blob]:
    """The row-major bytes of tensors that will not change while they are read."""
    blobs: dict[TileKey, Blob] = {
        key: _memory_of(tensor, dtype) if in_reach(tensor) else _DeviceBlob(tensor)
        for key, (tensor, dtype) in parts.items()
    }
    follow_training(tensor for tensor, _ in parts.values())
    return blobs


class Snapshot:
    """Host copies of the same tensors, time after time. Touching fresh memory would take longer than the copy."""

    def __init__(self) -> None:
        self._copies: dict[TileKey, torch.Tensor] = {}
        self._blobs: dict[TileKey, Blob] = {}

    def take(self, parts: Parts) -> dict[TileKey, Blob]:
        for key in parts.keys() - self._copies.keys():
            tensor, dtype = parts[key]
            self._copies[key] = _allocate(tensor.shape, tensor.dtype, tensor.device)
            self._blobs[key] = _memory_of(self._copies[key], dtype)
        with torch.no_grad(), ExitStack() as streams:
            for device in follow_training(tensor for tensor, _ in parts.values()):
                streams.enter_context(_copying(device))
            for key, (tensor, _) in parts.items():
                self._copies[key].copy_(tensor, non_blocking=tensor.is_cuda)
        return self._blobs


def _upload(out: torch.Tensor, box: Box, elements: Array) -> None:
    with _host_buffer(elements.nbytes, out.device) as buffer:
        buffer.numpy()[:] = flat_bytes(elements)
        with _copying(out.device), torch.inference_mode(out.is_inference()):
            out[box.slices].copy_(buffer.view(out.dtype).view(box.lengths), out.is_cuda)


def transfer_into(name: str, tensor: Tensor, box: Box, out: torch.Tensor) -> Transfer:
    """A box of a tensor into ``out``. Call ``follow_training`` on that before the transfer runs."""
    check_memory(name, out)
    into = array_of(out, tensor.dtype) if in_reach(out) else partial(_upload, out.detach())
    return Transfer(name, crop(tensor, box), into)


def checksum(blob: Blob) -> int:
    if isinstance(blob, Memory):
        return crc32(blob.buffer.data)
    crc, buffer = 0, np.empty(min(blob.size, _BUFFER_BYTES), np.uint8)
    for offset in range(0, blob.size, len(buffer)):
        blob.read_into(offset, part := buffer[: blob.size - offset])
        crc = crc32(part.data, crc)
    return crc
