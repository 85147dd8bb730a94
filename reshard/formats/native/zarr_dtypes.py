"""bfloat16 and the 8-bit floats for zarr-python, under the names that tensorstore uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import ml_dtypes
import numpy as np
from zarr.core.dtype.common import HasItemSize
from zarr.dtype import ZDType, data_type_registry

try:
    from zarr.errors import DataTypeValidationError  # type: ignore[attr-defined, unused-ignore]
except ImportError:  # zarr 3.1 has it only here, where later versions warn
    from zarr.dtype import DataTypeValidationError

_SPECIAL = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


@dataclass(frozen=True, kw_only=True)
class _SmallFloat(ZDType[Any, Any], HasItemSize):
    _zarr_v3_name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls._zarr_v3_name = name
        cls.dtype_cls = type(np.dtype(getattr(ml_dtypes, name)))

    @classmethod
    def _if(cls, matches: bool, found: object) -> Self:
        if not matches:
            raise DataTypeValidationError(f"{found} is not {cls._zarr_v3_name}")
        return cls()

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        return cls._if(cls._check_native_dtype(dtype), dtype)

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        return cls._if(isinstance(data, dict) and data.get("name") == cls._zarr_v3_name, data)

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        return cls._if(data == cls._zarr_v3_name, data)

    def to_native_dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self._zarr_v3_name))
        return dtype

    def to_json(self, zarr_format: int) -> Any:
        return {"name": self._zarr_v3_name, "object_codec_id": None} if zarr_format == 2 else self._zarr_v3_name

    @property
    def item_size(self) -> int:
        return self.to_native_dtype().itemsize

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: object) -> Any:
        return self.to_native_dtype().type(data)

    def default_scalar(self) -> Any:
        return self.cast_scalar(0)

    def from_json_scalar(self, data: Any, *, zarr_format: int) -> Any:
        if isinstance(data, str) and data.startswith("0x"):
            return np.array(int(data, 16), f"u{self.item_size}").view(self.to_native_dtype())[()]
        return self.cast_scalar(float(data))

    def to_json_scalar(self, data: Any, *, zarr_format: int) -> str | float:
        return _SPECIAL.get(repr(float(data)), float(data))


class BFloat16(_SmallFloat, name="bfloat16"): ...


class Float8E4M3FN(_SmallFloat, name="float8_e4m3fn"): ...


class Float8E4M3FNUZ(_SmallFloat, name="float8_e4m3fnuz"): ...


class Float8E5M2(_SmallFloat, name="float8_e5m2"): ...


class Float8E5M2FNUZ(_SmallFloat, name="float8_e5m2fnuz"): ...


class Float8E8M0FNU(_SmallFloat, name="float8_e8m0fnu"): ...


def register_zarr_dtypes() -> None:
    """Teach zarr-python bfloat16 and the 8-bit floats. A zarr that loads data type entry points needs no call."""
    for dtype in _SmallFloat.__subclasses__():
        if dtype._zarr_v3_name not in data_type_registry.contents:
            data_type_registry.register(dtype._zarr_v3_name, dtype)
