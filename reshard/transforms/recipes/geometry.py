"""The changes of shape that recipes make, as views. Each has its inverse beside it."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError
from reshard.sharding.box import Shape, replaced
from reshard.sharding.specs import positive_dim
from reshard.transforms.reshape import reshape
from reshard.transforms.views import concat, narrow, pad, permute


def check_length(tensor: Tensor, dim: int, length: int, why: str) -> None:
    if tensor.shape[dim] != length:
        raise InvalidError(f"Dim {dim} of the shape {list(tensor.shape)} should have length {length} ({why}).")


def _in_groups(tensor: Tensor, dim: int, groups: int) -> Tensor:
    if tensor.shape[dim] % groups:
        raise InvalidError(f"Dim {dim} of the shape {list(tensor.shape)} does not divide into {groups} groups.")
    return reshape(tensor, replaced(tensor.shape, dim, groups, tensor.shape[dim] // groups))


def split(tensor: Tensor, dim: int, sizes: Sequence[int], groups: int = 1) -> list[Tensor]:
    """Parts of the given lengths. With groups, each part has an equal share of every group::

    q q k v | q q k v   ->   q q q q,   k k,   v v
    """
    check_length(tensor, dim, sum(sizes), " + ".join(map(str, sizes)))
    if groups == 1:
        return _consecutive(tensor, dim, sizes)
    if any(size % groups for size in sizes):
        raise InvalidError(f"The sizes {list(sizes)} do not each divide into {groups} groups.")
    shares = _consecutive(_in_groups(tensor, dim, groups), dim + 1, [size // groups for size in sizes])
    return [reshape(share, replaced(tensor.shape, dim, size)) for share, size in zip(shares, sizes, strict=True)]


def _consecutive(tensor: Tensor, dim: int, sizes: Sequence[int]) -> list[Tensor]:
    return [narrow(tensor, dim, stop - size, size) for stop, size in zip(accumulate(sizes), sizes, strict=True)]


def fuse(parts: Sequence[Tensor], dim: int, groups: int = 1) -> Tensor:
    whole = concat(parts, dim)
    if groups == 1:
        return whole
    return reshape(concat([_in_groups(part, dim, groups) for part in parts], dim + 1), whole.shape)


def unstack(tensor: Tensor, dim: int) -> list[Tensor]:
    return [reshape(narrow(tensor, dim, i, 1), replaced(tensor.shape, dim)) for i in range(tensor.shape[dim])]


def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    first = tensors[0]
    for other in tensors:
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            raise InvalidError(f"{first.dtype} {list(first.shape)} and {other.dtype} {list(other.shape)} do not stack.")
    dim = positive_dim(dim, (*first.shape, len(tensors)))
    return concat([reshape(tensor, (*first.shape[:dim], 1, *first.shape[dim:])) for tensor in tensors], dim)


def reorder_rotary(tensor: Tensor, dim: int, heads: int, *, to_halves: bool) -> Tensor:
    """Between the two orders of a head's rows, where ``a`` and ``b`` of one number are rotated together::

    pairs:  a0 b0 a1 b1 a2 b2        halves:  a0 a1 a2 b0 b1 b2
    """
    pairs, rest = divmod(tensor.shape[dim], 2 * heads)
    if rest:
        raise InvalidError(f"Dim {dim} of the shape {list(tensor.shape)} is not {heads} heads of an even size.")
    by_head = reshape(tensor, replaced(tensor.shape, dim, heads, *((pairs, 2) if to_halves else (2, pairs))))
    dims = list(range(len(by_head.shape)))
    dims[dim + 1 : dim + 3] = dim + 2, dim + 1
    return reshape(permute(by_head, dims), tensor.shape)


def trim_to(tensor: Tensor, dim: int, length: int) -> Tensor:
    if length > tensor.shape[dim]:
        raise InvalidError(f"Dim {dim} of the shape {list(tensor.shape)} is too short to trim to {length}.")
    return narrow(tensor, dim, 0, length)


def pad_to(tensor: Tensor, dim: int, length: int) -> Tensor:
    if length < tensor.shape[dim]:
        raise InvalidError(f"Dim {dim} of the shape {list(tensor.shape)} is too long to pad to {length}.")
    return pad(tensor, replaced(tensor.shape, dim, length))


def resolved(lengths: Sequence[int], tensor: Tensor) -> Shape:
    """A shape in which one -1 stands for what is left of the tensor's elements."""
    known = prod(length for length in lengths if length != -1)
    if lengths.count(-1) != 1 or not known or prod(tensor.shape) % known:
        return tuple(lengths)
    return tuple(prod(tensor.shape) // known if length == -1 else length for length in lengths)
