"""Element types, under torch's names. Every one is stored little-endian."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from reshard.errors import InvalidError

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    numpy: np.dtype[Any]
    safetensors: str | None

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_castable(self) -> bool:
        """Integers and 8-bit floats are codes or need their scales, so no option changes their type."""
        return self.name in ("float64", "float32", "float16", "bfloat16")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)  # there is one object for each type


DTYPES = {
    name: DType(name, np.dtype(getattr(np, name, None) or getattr(ml_dtypes, name)), safetensors)
    for name, safetensors in {
        "float64": "F64",
        "float32": "F32",
        "float16": "F16",
        "bfloat16": "BF16",
        "float8_e4m3fn": "F8_E4M3",
        "float8_e4m3fnuz": "F8_E4M3FNUZ",
        "float8_e5m2": "F8_E5M2",
        "float8_e5m2fnuz": "F8_E5M2FNUZ",
        "float8_e8m0fnu": "F8_E8M0",
        "complex128": None,
        "complex64": "C64",
        "int64": "I64",
        "int32": "I32",
        "int16": "I16",
        "int8": "I8",
        "uint64": "U64",
        "uint32": "U32",
        "uint16": "U16",
        "uint8": "U8",
        "bool": "BOOL",
    }.items()
}

_SHORT_NAMES = {
    "float64": ("fp64", "f64", "double"),
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
}


def dtype_named(name: object) -> DType:
    """The type behind torch's name for it, a torch dtype or a NumPy dtype."""
    dtype = DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise InvalidError(f"The dtype {name} is not supported. These are: {', '.join(DTYPES)}.")
    return dtype


def parse_float_dtype(name: object) -> DType:
    """The type that a user asks to cast to: ``bf16``, ``BF16``, ``bfloat16`` or ``torch.bfloat16``."""
    text = str(name).strip().lower().removeprefix("torch.")
    for full_name, short_names in _SHORT_NAMES.items():
        if text in (full_name, *short_names):
            return DTYPES[full_name]
    raise InvalidError(f"Cannot cast to {str(name)!r}. Use bf16, fp16, fp32 or fp64.")


def bits(array: Array) -> Array:
    """The same memory as plain integers, which copy fast and compare exactly (NaN payloads, -0.0)."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")
