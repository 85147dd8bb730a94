"""The tensors in an inert torch pickle."""

from __future__ import annotations

from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np

from reshard.checkpoint.dtypes import DType, dtype_named
from reshard.checkpoint.pieces import Data, Mapped, stored
from reshard.formats.pytorch.unpickle import Inert, global_name
from reshard.sharding.box import Shape
from reshard.storage.blob import Extent

STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}


@dataclass(frozen=True)
class SavedTensor:
    """A view of a storage. Offset and strides count elements."""

    key: str
    dtype: DType
    shape: Shape
    offset: int
    strides: Shape
    conj: bool = False
    neg: bool = False

    def data(self, storage: Extent) -> Data:
        itemsize = self.dtype.itemsize
        byte_strides = tuple(stride * itemsize for stride in self.strides)
        data: Data = stored(storage, self.dtype, self.shape, self.offset * itemsize, byte_strides)
        # torch conjugates and negates lazily: with these flags, the stored bytes are not yet the values.
        if self.conj:
            data = Mapped(np.conjugate, data, self.dtype)
        return Mapped(np.negative, data, self.dtype) if self.neg else data


def saved_tensor(node: Any) -> SavedTensor | None:
    """The dense tensor or parameter that ``node`` stands for; None if it is anything else."""
    return _rebuilt(global_name(node), node.args) if isinstance(node, Inert) else None


def _rebuilt(function: str | None, args: tuple[Any, ...]) -> SavedTensor | None:
    match function:
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
            return saved_tensor(args[0])
        case "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes, or of a subclass
            return _rebuilt(global_name(args[0]), args[2])
        case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
            storage_type = args[0].content[1].name
            return _view(args, dtype_named(STORAGE_DTYPES.get(storage_type, storage_type)), args[6:])
        case "torch._utils._rebuild_tensor_v3":
            return _view(args, dtype_named(global_name(args[6])), args[7:])
    return None


def _view(args: tuple[Any, ...], dtype: DType, rest: tuple[Any, ...]) -> SavedTensor:
    storage, offset, shape, strides = args[:4]
    flags = (rest[0] if rest else None) or {}
    return SavedTensor(
        str(storage.content[2]),
        dtype,
        tuple(map(index, shape)),
        index(offset),
        tuple(map(index, strides)),
        bool(flags.get("conj")),
        bool(flags.get("neg")),
    )
