"""Arithmetic on nested tuples of integers, as in CuTe, but with the last index fastest, as in torch.

A shape ``((2, 3), 4)`` with the stride ``((4, 8), 1)`` maps the coordinate ``((1, 2), 3)`` to 1*4 + 2*8 + 3*1.
"""

from math import prod
from typing import TypeAlias

from reshard.errors import InvalidError
from reshard.sharding.box import ceil_div

IntTuple: TypeAlias = "int | tuple[IntTuple, ...]"


def _pairs(a: IntTuple, b: IntTuple) -> list[tuple[IntTuple, IntTuple]]:
    if isinstance(a, int) or isinstance(b, int) or len(a) != len(b):
        raise InvalidError(f"{a} and {b} must be nested in the same way.")
    return list(zip(a, b, strict=True))


def leaves(a: IntTuple) -> tuple[int, ...]:
    return (a,) if isinstance(a, int) else tuple(leaf for part in a for leaf in leaves(part))


def product(a: IntTuple) -> int:
    return prod(leaves(a))


def inner_product(a: IntTuple, b: IntTuple) -> int:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return sum(inner_product(x, y) for x, y in _pairs(a, b))


def suffix_product(shape: IntTuple, init: int = 1) -> IntTuple:
    """The row-major stride of ``shape``, in steps of ``init``."""
    if isinstance(shape, int):
        return init
    return tuple(suffix_product(part, init * product(shape[i + 1 :])) for i, part in enumerate(shape))


def shape_div(a: IntTuple, b: IntTuple) -> IntTuple:
    """What is left of the shape ``a`` when ``b`` is divided out of it, from its first entry on."""
    if isinstance(a, int):
        divisor = product(b)
        if a % divisor and divisor % a:
            raise InvalidError(f"Neither of {a} and {divisor} divides the other.")
        return ceil_div(a, divisor)
    if not isinstance(b, int):
        return tuple(shape_div(x, y) for x, y in _pairs(a, b))
    quotients = []
    for part in a:
        quotients.append(shape_div(part, b))
        b = shape_div(b, product(part))
    return tuple(quotients)


def idx2crd(index: IntTuple, shape: IntTuple, stride: "IntTuple | None" = None) -> IntTuple:
    """The coordinate of ``index``, nested like ``shape``."""
    stride = suffix_product(shape) if stride is None else stride
    if isinstance(index, int) and isinstance(shape, int) and isinstance(stride, int):
        return index // stride % shape if stride else 0
    parts = _pairs(shape, stride)
    indices = [index] * len(parts) if isinstance(index, int) else [i for i, _ in _pairs(index, shape)]
    return tuple(idx2crd(i, *part) for i, part in zip(indices, parts, strict=True))


def crd2idx(coordinate: IntTuple, shape: IntTuple, stride: "IntTuple | None" = None) -> int:
    """The index of ``coordinate``. A plain number may stand for any nested part of it."""
    stride = suffix_product(shape) if stride is None else stride
    if isinstance(coordinate, int):
        return inner_product(coordinate if isinstance(shape, int) else idx2crd(coordinate, shape), stride)
    return sum(
        crd2idx(part, *layout)
        for (part, _), layout in zip(_pairs(coordinate, shape), _pairs(shape, stride), strict=True)
    )
