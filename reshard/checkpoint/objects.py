"""The values of object entries (steps, rates, RNG states), and their tagged JSON form.

JSON's own values stand for themselves. Any other is an object with one key, its tag: ``{"$tuple": [0.9, 0.999]}``.
"""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reshard.checkpoint.dtypes import DTYPES, Array, name_of
from reshard.errors import InvalidError

MAX_NESTING = 100
_TOO_DEEP = f"A value is nested more than {MAX_NESTING} deep, or holds itself."
PLAIN_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray)  # that an object entry holds as they are


@dataclass(frozen=True)
class TorchValue:
    """A ``torch.dtype``, ``torch.device`` or ``torch.Size``, held without torch."""

    kind: str  # "dtype", "device" or "size"
    value: str | tuple[int, ...]

    def __repr__(self) -> str:
        return f"torch.{self.value}" if self.kind == "dtype" else f"torch.{self.kind}({self.value!r})"


@dataclass(frozen=True, eq=False)
class TensorValue:
    """A tensor inside an object entry, such as in a tuple."""

    array: Array

    def __repr__(self) -> str:
        return f"tensor({np.array2string(self.array, threshold=16, separator=', ')}, {self.array.dtype})"


@dataclass(frozen=True)
class Opaque:
    """A value of a class that reshard does not know, as the bytes that ``torch.save`` gives for it."""

    type_name: str
    archive: bytes

    def __repr__(self) -> str:
        return f"<{self.type_name}, not unpickled>"


@dataclass(frozen=True)
class RankValues:
    """A value that each rank has its own of, such as an RNG state."""

    values: tuple[object, ...]


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def is_plain_array(array: Array | np.generic) -> bool:
    """Whether an array is nothing but its bytes."""
    return array.dtype.name in DTYPES or array.dtype.kind in "biufcSUmM"


def _encode_array(array: Array | np.generic) -> dict[str, Any]:
    dtype = name if (name := name_of(array.dtype)) in DTYPES else array.dtype.str
    return {"dtype": dtype, "shape": list(array.shape), "data": _text(array.tobytes())}


def _decode_array(fields: dict[str, Any]) -> Array:
    dtype = DTYPES[fields["dtype"]].numpy if fields["dtype"] in DTYPES else np.dtype(fields["dtype"])
    return np.frombuffer(_bytes(fields["data"]), dtype).reshape(fields["shape"]).copy()


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


_COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered_dict", Counter: "$counter"}


def encode(value: Any, depth: int = 0) -> Any:
    """The tagged form of a value."""
    if depth > MAX_NESTING:
        raise InvalidError(_TOO_DEEP)
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is str:
        return value if _is_unicode(value) else {"$str": _text(value.encode("utf-8", "surrogatepass"))}
    if kind is int:
        return value if abs(value) < 1 << 53 else {"$int": hex(value)}  # many JSON readers round above this
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is complex:
        return {"$complex": [encode(value.real), encode(value.imag)]}
    if kind in (bytes, bytearray):
        return {f"${kind.__name__}": _text(value)}
    if kind is list:
        return [encode(item, depth + 1) for item in value]
    if kind in _COLLECTIONS:
        items = [encode(item, depth + 1) for item in value]
        return {_COLLECTIONS[kind]: items if kind is tuple else sorted(items, key=repr)}
    if kind in _MAPPINGS:
        return {_MAPPINGS[kind]: [[encode(key, depth + 1), encode(item, depth + 1)] for key, item in value.items()]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and is_plain_array(value):
        return {"$array" if kind is np.ndarray else "$scalar": _encode_array(value)}
    if kind is TensorValue:
        return {"$tensor": _encode_array(value.array)}
    if kind is TorchValue:
        return {f"${value.kind}": list(value.value) if value.kind == "size" else value.value}
    if kind is Opaque:
        return {"$opaque": {"type": value.type_name, "data": _text(value.archive)}}
    if kind is RankValues:
        return {"$per_rank": [encode(item, depth + 1) for item in value.values]}
    raise InvalidError(f"A value of type {kind.__module__}.{kind.__qualname__} cannot be stored without pickling it.")


def _decode_pairs(pairs: list[Any]) -> dict[Any, Any]:
    return {decode(key): decode(item) for key, item in pairs}


_DECODERS: dict[str, Callable[[Any], object]] = {
    "$str": lambda text: _bytes(text).decode("utf-8", "surrogatepass"),
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$complex": lambda parts: complex(*map(decode, parts)),
    "$bytes": _bytes,
    "$bytearray": lambda text: bytearray(_bytes(text)),
    "$tuple": lambda items: tuple(map(decode, items)),
    "$set": lambda items: set(map(decode, items)),
    "$frozenset": lambda items: frozenset(map(decode, items)),
    "$dict": _decode_pairs,
    "$ordered_dict": lambda pairs: OrderedDict(_decode_pairs(pairs)),
    "$counter": lambda pairs: Counter(_decode_pairs(pairs)),
    "$array": _decode_array,
    "$scalar": lambda fields: _decode_array(fields)[()],
    "$tensor": lambda fields: TensorValue(_decode_array(fields)),
    "$dtype": lambda name: TorchValue("dtype", name),
    "$device": lambda name: TorchValue("device", name),
    "$size": lambda lengths: TorchValue("size", tuple(lengths)),
    "$opaque": lambda fields: Opaque(fields["type"], _bytes(fields["data"])),
    "$per_rank": lambda items: RankValues(tuple(map(decode, items))),
}


def decode(form: Any) -> Any:
    if isinstance(form, list):
        return [decode(item) for item in form]
    if isinstance(form, dict):
        [(tag, content)] = form.items()
        return _DECODERS[tag](content)
    return form


def same_value(a: object, b: object) -> bool:
    """Compared as text, or 1, 1.0 and True would be the same, and 0.0 and -0.0. A plain dict's order does not count."""

    def unordered(pairs: list[Any]) -> str:
        return f"[{','.join(sorted(map(text, pairs)))}]"

    def text(form: Any) -> str:
        if isinstance(form, list):
            return f"[{','.join(map(text, form))}]"
        if isinstance(form, dict) and len(form) == 1:
            [(tag, content)] = form.items()
            return f"{tag}{unordered(content) if tag in ('$dict', '$counter') else text(content)}"
        return repr(form)

    return text(encode(a)) == text(encode(b))


def map_values(value: Any, change: Callable[[Any], object], depth: int = 0) -> Any:
    """Rebuild the plain containers in ``value`` with ``change`` applied to everything else."""
    if depth > MAX_NESTING:
        raise InvalidError(_TOO_DEEP)
    kind = type(value)
    if kind is list or kind in _COLLECTIONS:
        return kind(map_values(item, change, depth + 1) for item in value)
    if kind in _MAPPINGS:
        return kind({map_values(k, change, depth + 1): map_values(v, change, depth + 1) for k, v in value.items()})
    return change(value)
