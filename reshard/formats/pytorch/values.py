"""From an inert torch pickle to the value of an object entry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from reshard.checkpoint.dtypes import DTYPES, Array
from reshard.checkpoint.objects import TensorValue, TorchValue, is_plain_array, map_values
from reshard.checkpoint.tensor import WholeTensor
from reshard.engine.execute import read_array
from reshard.formats.pytorch.tensors import saved_tensor
from reshard.formats.pytorch.unpickle import Inert, Size, global_name, is_global
from reshard.storage.blob import Extent

_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray)


class UnknownClassError(Exception):
    """A value holds something that only its own class could rebuild. The argument is that class's name."""


def plain_value(node: Any, storage: Callable[[str], Extent]) -> object:
    """``node`` as one of the values that ``reshard.checkpoint.objects`` can encode."""

    def convert(item: Any) -> object:
        if type(item) in _PLAIN:
            return item
        if isinstance(item, Size):
            return TorchValue("size", tuple(map(int, item)))
        if is_global(item) and item.module == "torch" and item.name in DTYPES:
            return TorchValue("dtype", item.name)
        if saved := saved_tensor(item):
            tensor = WholeTensor(saved.key, saved.shape, saved.dtype, lambda: saved.data(storage(saved.key)))
            return TensorValue(read_array("in an object entry", tensor))
        name = global_name(item) or type(item).__name__
        if isinstance(item, Inert):
            match name.replace("numpy._core.", "numpy.core."):
                case "torch.device":
                    return TorchValue("device", ":".join(map(str, item.args)))
                case "numpy.core.multiarray.scalar":
                    return _array(item.args[0], item.args[1], ())[()]
                case "numpy.core.multiarray._reconstruct" if global_name(item.args[0]) == "numpy.ndarray":
                    _, shape, dtype, fortran, data = item.state
                    return _array(dtype, data, shape, fortran)
        raise UnknownClassError(name)

    return map_values(node, convert)


def _array(dtype: Inert, data: object, shape: tuple[int, ...], fortran: bool = False) -> Array:
    """Built from bytes by us: NumPy's own ``__setstate__`` is not safe with a hostile state."""
    code, byte_order = dtype.args[0], dtype.state[1]
    if not isinstance(code, str) or not isinstance(data, bytes) or code[0] in "mM":
        raise UnknownClassError("numpy.ndarray")
    empty = np.empty(0, np.dtype(code).newbyteorder(byte_order))
    if not is_plain_array(empty):
        raise UnknownClassError("numpy.ndarray")
    return np.frombuffer(data, empty.dtype).reshape(shape, order="F" if fortran else "C").copy()
