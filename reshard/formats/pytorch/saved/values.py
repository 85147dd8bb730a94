"""Between the nodes of an inert torch pickle and the values of object entries."""

from __future__ import annotations

import re
from collections import Counter, OrderedDict
from itertools import chain
from typing import Any

import numpy as np

from reshard.checkpoint.dtypes import DTYPES, Array, dtype_named
from reshard.checkpoint.objects import (
    MAX_NESTING,
    PLAIN_SCALARS,
    Opaque,
    RankValues,
    TensorValue,
    TorchValue,
    is_plain_array,
    map_values,
)
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.stored import WholeTensor
from reshard.engine.arrays import read_array
from reshard.errors import ReshardError, parsing
from reshard.formats.pytorch.pickles.inert import Global, Inert, Size, global_name
from reshard.formats.pytorch.pickles.repickle import dump_inert, refuse
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.formats.pytorch.saved.tensors import (
    SavedTensor,
    Storage,
    saved_tensor,
    storage_id,
    storage_kind,
    tensor_node,
)
from reshard.formats.pytorch.saved.zip_layout import ZipLayout
from reshard.storage.blob import Blob, Extent, Memory
from reshard.text import format_size

MAX_VALUE_BYTES = 1 << 30  # of the tensors inside one object entry, which is held in memory
_MAX_EXPANSION = 16  # how much larger a value may become when each shared part is spelled out...
_FREE_ELEMENTS = 1 << 18  # ...beyond this many elements
_FREE_BYTES = 16 << 20  # ...or this many bytes of arrays
_MAPPINGS, _COLLECTIONS = (dict, OrderedDict, Counter), (list, tuple, set, frozenset)
_NUMPY_CODE = re.compile(r"[biufcSU]\d{1,9}")
_MULTIARRAY = "numpy._core.multiarray"


class _NotPlainError(Exception):
    """A value holds something that only its own class could rebuild. The argument is that class's name."""


def is_tree(node: object) -> bool:
    """Whether the plain containers in ``node`` can be walked: no cycle, no great depth, and no exponential sharing."""
    sizes: dict[int, int] = {}
    distinct = 0

    def size(item: Any, depth: int) -> int:
        nonlocal distinct
        distinct += 1
        if id(item) not in sizes:
            if type(item) in _MAPPINGS or type(item) in _COLLECTIONS:
                if depth >= MAX_NESTING:
                    raise RecursionError
                children = chain(item, item.values()) if type(item) in _MAPPINGS else item
                sizes[id(item)] = 1 + sum(size(child, depth + 1) for child in children)
            elif isinstance(item, str | bytes | bytearray | Size | int):
                length = (item.bit_length() // 8 if isinstance(item, int) else len(item)) // 16
                if not length:
                    return 1
                sizes[id(item)], distinct = 1 + length, distinct + length
        return sizes.get(id(item), 1)

    try:
        return size(node, 0) <= _MAX_EXPANSION * distinct + _FREE_ELEMENTS
    except RecursionError:
        return False


def entry_value(node: Any, file: str) -> object:
    """``node`` as the value of an object entry. If any part of it needs its own class, all of it is an ``Opaque``."""
    with parsing(file, "a torch.save file"):
        try:
            if not is_tree(node):
                raise _NotPlainError(f"builtins.{type(node).__name__}")
            return map_values(node, _Converter(file))
        except _NotPlainError as unknown:
            return Opaque(str(unknown), saved_bytes(node, file))


def file_value(blob: Blob) -> object:
    """All of a torch.save file as the value of one object entry."""
    return entry_value(load_saved(blob), blob.name)


def opaque_node(value: Opaque) -> Any:
    """The inert graph of an opaque value, whose ``fields`` can be read."""
    return load_saved(Memory(value.archive, f"The stored {value.type_name}"))


def _check_size(nbytes: int, file: str) -> None:
    if nbytes > MAX_VALUE_BYTES:
        raise ReshardError(
            f"{file} has an object entry (a tuple, or an object of some class) with more than "
            f"{format_size(MAX_VALUE_BYTES)} of tensors inside. Leave it out with --exclude, or save it as a dict."
        )


def saved_bytes(value: object, file: str = "The checkpoint") -> bytes:
    """What ``torch.save`` would give for values of object entries and inert nodes, in any nesting."""
    extents: list[Extent] = []

    def translate(item: object) -> object:
        if not isinstance(item, Storage):
            return value_node(item)
        extents.append(item.locate())
        return storage_id(len(extents) - 1, item.kind, item.count)

    pickled = dump_inert(value, translate)
    sizes = [extent.size for extent in extents]
    _check_size(sum(sizes), file)
    return ZipLayout(pickled, sizes).filled([extent.read() for extent in extents])


class _Converter:
    """Converts the leaves of one value, and counts the memory that they take."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._sources: set[int] = set()
        self._stored_bytes = self._made_bytes = 0

    def __call__(self, item: Any) -> object:
        if type(item) in PLAIN_SCALARS:
            return item
        if isinstance(item, Size):
            return TorchValue("size", tuple(item))
        if isinstance(item, Global) and item.module == "torch" and item.name in DTYPES:
            return TorchValue("dtype", item.name)
        if saved := saved_tensor(item):
            return self._tensor(saved)
        name = global_name(item) or type(item).__name__
        if isinstance(item, Inert):
            match name.replace("numpy.core.", "numpy._core."), item.args, item.state:
                case "torch.device", [str()] | [str(), int()], None:
                    return TorchValue("device", ":".join(map(str, item.args)))
                case "numpy._core.multiarray.scalar", [dtype, data], None:
                    return self._array(dtype, data, (), False)[()]
                case "numpy._core.multiarray._reconstruct", [Global("numpy", "ndarray"), *_], [_, shape, *rest]:
                    dtype, fortran, data = rest
                    return self._array(dtype, data, shape, fortran)
                case "numpy._core.numeric._frombuffer", [data, dtype, shape, "C" | "F" as order], None:  # protocol 5
                    return self._array(dtype, data, shape, order == "F")
        raise _NotPlainError(name)

    def _count(self, source: object, stored_bytes: int, made_bytes: int, type_name: str) -> None:
        """Views and repeats of little data could fill all memory. As an opaque value, they stay small."""
        if id(source) not in self._sources:
            self._sources.add(id(source))
            self._stored_bytes += stored_bytes
        self._made_bytes += made_bytes
        if self._made_bytes > _MAX_EXPANSION * self._stored_bytes + _FREE_BYTES:
            raise _NotPlainError(type_name)
        _check_size(self._made_bytes, self._file)

    def _tensor(self, saved: SavedTensor) -> TensorValue:
        tensor = WholeTensor("in an object entry", saved.shape, saved.dtype, saved.data)
        self._count(saved.storage, saved.storage.locate().size, tensor.nbytes, "torch.Tensor")
        return TensorValue(read_array(tensor.name, tensor))

    def _array(self, dtype: Inert, data: object, shape: Any, fortran: object) -> Array:
        """Built from bytes by us: NumPy's own ``__setstate__`` is not safe with a hostile state."""
        code, byte_order = dtype.args[0], dtype.state[1]
        known = isinstance(code, str) and _NUMPY_CODE.fullmatch(code)
        if not known or not isinstance(data, bytes | bytearray | str):
            raise _NotPlainError("numpy.ndarray")
        self._count(data, len(data), len(data), "numpy.ndarray")
        empty = np.empty(0, np.dtype(code).newbyteorder(byte_order))
        if not is_plain_array(empty):
            raise _NotPlainError("numpy.ndarray")
        flat = np.frombuffer(data.encode() if isinstance(data, str) else data, empty.dtype)  # Python 2 gives text
        return flat.reshape(shape, order="F" if fortran else "C").copy()


def value_node(value: object) -> object:
    """The inert node for a part of an object entry that is none of Python's own types."""
    match value:
        case TorchValue("size", tuple(lengths)):
            return Size(lengths)
        case TorchValue(kind, str(name)):
            return Global("torch", name) if kind == "dtype" else Global("torch", "device")(name)
        case TensorValue(array):
            dtype = dtype_named(array.dtype)
            kind_of_storage, count = storage_kind(array.size, dtype)
            return tensor_node(Storage(kind_of_storage, "", count, lambda: in_memory(array).extent), array.shape, dtype)
        case Opaque():
            return opaque_node(value)
        case RankValues(values):
            return list(values)
        case np.ndarray() | np.generic() if is_plain_array(value):
            return _numpy_node(value)
    return refuse(value)


def _numpy_node(value: Array | np.generic) -> Inert:
    """An array or scalar, as NumPy pickles it."""
    reduced: Any = value.dtype.__reduce__()
    _, (code, *flags), state = reduced
    kind = code if isinstance(code, str) else Global(code.__module__, code.__name__)  # one of ml_dtypes
    dtype = Global("numpy", "dtype")(kind, *flags)
    dtype.state = state
    if isinstance(value, np.generic):
        return Global(_MULTIARRAY, "scalar")(dtype, value.tobytes())
    array = Global(_MULTIARRAY, "_reconstruct")(Global("numpy", "ndarray"), (0,), b"b")
    array.state = 1, value.shape, dtype, False, value.tobytes()
    return array
