"""Handing values over to torch, which is imported only when one needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from reshard.checkpoint.dtypes import Array, DType, dtype_named
from reshard.checkpoint.objects import TensorValue, TorchValue, map_values
from reshard.errors import ReshardError

if TYPE_CHECKING:
    import torch


def torch_dtype(dtype: DType) -> torch.dtype:
    import torch

    found: torch.dtype | None = getattr(torch, dtype.torch_name, None)
    if found is None:
        raise ReshardError(
            f"torch {torch.__version__} has no dtype {dtype}. Upgrade torch, leave such tensors out with exclude, or "
            "read their bytes with .numpy()."
        )
    return found


def torch_tensor(array: Array, dtype: DType | None = None) -> torch.Tensor:
    """Shares the memory of a row-major array, which with ``dtype`` may hold plain bits.

    It goes as bytes, since torch does not know NumPy's bfloat16.
    """
    import torch

    kind = torch_dtype(dtype or dtype_named(array.dtype))
    if not array.size:
        return torch.empty(array.shape, dtype=kind, device="cpu")
    return torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).view(kind).reshape(array.shape)


def bits_of(tensor: torch.Tensor) -> Array:
    """The reverse: its own memory, if it is row-major and on the CPU."""
    import torch

    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    as_bytes = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
    return as_bytes.view(dtype_named(tensor.dtype).bits).reshape(tensor.shape)


def torch_value(value: object) -> Any:
    """An object entry's value with torch's own tensors, dtypes, devices and sizes in it."""

    def convert(item: object) -> object:
        if isinstance(item, TensorValue):
            return torch_tensor(item.array.copy())
        if not isinstance(item, TorchValue):
            return item
        import torch

        if isinstance(item.value, tuple):
            return torch.Size(item.value)
        if item.kind == "device":
            return torch.device(item.value)
        own = vars(torch).get(item.value)  # such as qint8, which no stored tensor has
        return own if isinstance(own, torch.dtype) else torch_dtype(dtype_named(item.value))

    return map_values(value, convert)
