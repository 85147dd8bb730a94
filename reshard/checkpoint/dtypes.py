"""Element types, under torch's names. Every one is stored little-endian.

An element is a whole number of bytes. So one of a packed type holds several values, neighbours along the last dim.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reshard.errors import InvalidError, ReshardError

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    itemsize: int
    safetensors: str | None
    values: int = 1  # in an element

    @property
    def is_packed(self) -> bool:
        return self.values > 1

    @property
    def alignment(self) -> int:
        return self.itemsize & -self.itemsize

    @property
    def torch_name(self) -> str:
        if self.name.startswith("float6_"):
            raise ReshardError(
                f"torch has no dtype {self}. Leave such tensors out with --exclude, keep them in zarr or safetensors, "
                "or read their bytes with .numpy()."
            )
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """For arithmetic. ml_dtypes can take a second to import, which a run that only moves bytes is spared."""
        if self.is_packed:  # bytes, in a field that names their type
            return np.dtype([(self.name, f"V{self.itemsize}")])
        scalar: type[np.generic] = getattr(np if hasattr(np, self.name) else import_module("ml_dtypes"), self.name)
        return np.dtype(scalar)

    @cached_property
    def bits(self) -> np.dtype[Any]:
        """For moving and comparing."""
        return _bits_dtype(self.itemsize)

    @property
    def is_castable(self) -> bool:
        """Integers and 8-bit floats are codes or need their scales, so no option changes their type."""
        return self.name in ("float64", "float32", "float16", "bfloat16")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)  # there is one object for each type


_TYPES = (
    ("float64", 8, "F64"),
    ("float32", 4, "F32"),
    ("float16", 2, "F16"),
    ("bfloat16", 2, "BF16"),
    ("float8_e4m3fn", 1, "F8_E4M3"),
    ("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
    ("float8_e5m2", 1, "F8_E5M2"),
    ("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
    ("float8_e8m0fnu", 1, "F8_E8M0"),
    ("float6_e2m3fn_x4", 3, "F6_E2M3", 4),
    ("float6_e3m2fn_x4", 3, "F6_E3M2", 4),
    ("float4_e2m1fn_x2", 1, "F4", 2),
    ("complex128", 16, None),
    ("complex64", 8, "C64"),
    ("int64", 8, "I64"),
    ("int32", 4, "I32"),
    ("int16", 2, "I16"),
    ("int8", 1, "I8"),
    ("uint64", 8, "U64"),
    ("uint32", 4, "U32"),
    ("uint16", 2, "U16"),
    ("uint8", 1, "U8"),
    ("bool", 1, "BOOL"),
)
DTYPES = {fields[0]: DType(*fields) for fields in _TYPES}

_SHORT_NAMES = {
    "float64": ("fp64", "f64", "double"),
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
}


def name_of(dtype: object) -> str:
    """Our name for a torch or NumPy dtype, if we have one."""
    fields = getattr(dtype, "names", None)
    if fields and fields[0] in DTYPES and DTYPES[fields[0]].numpy == dtype:
        return str(fields[0])
    return str(dtype).removeprefix("torch.")


def dtype_named(name: object) -> DType:
    """The type behind torch's name for it, a torch dtype or a NumPy dtype."""
    dtype = DTYPES.get(name_of(name))
    if dtype is None:
        raise InvalidError(f"The dtype {name} is not supported. These are: {', '.join(DTYPES)}.")
    return dtype


def parse_float_dtype(name: object) -> DType:
    """The type that a user asks to cast to: ``bf16``, ``BF16``, ``bfloat16`` or ``torch.bfloat16``."""
    text = str(name).strip().lower().removeprefix("torch.")
    for full_name, short_names in _SHORT_NAMES.items():
        if text in (full_name, *short_names):
            return DTYPES[full_name]
    narrower = " For 8 or 4 bits, use --quantize." if re.search(r"(?<!\d)[48](?!\d)", text) else ""
    raise InvalidError(f"Cannot cast to {str(name)!r}. Use bf16, fp16, fp32 or fp64.{narrower}")


def bits(array: Array) -> Array:
    """The same memory as plain integers, which copy fast and compare exactly (NaN payloads, -0.0)."""
    return array.view(_bits_dtype(array.itemsize))


@cache
def _bits_dtype(itemsize: int) -> np.dtype[Any]:
    return np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")
