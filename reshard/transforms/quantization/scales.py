"""Working out which block of a weight each of its stored scales is for."""

from collections.abc import Sequence
from math import prod

import numpy as np

from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError
from reshard.sharding.box import Shape, ceil_div
from reshard.transforms.quantization.blocks import grid_of
from reshard.transforms.quantization.decoding import E8M0, Decoded, Step, numbers
from reshard.transforms.quantization.scheme import StoredWeight
from reshard.transforms.reshape import reshape

# Each is a factor: DeepSeek's "inverse" is that of the factor which made the codes.
_ROLES = ("scale_inv", "scale", "qscale_weight", "scale_weight")
_USUAL_BLOCK = 128


def scale_role(stored: StoredWeight) -> str:
    return next((role for role in _ROLES if role in stored.sides), "scale")


def scaling(stored: StoredWeight, role: str, shape: Shape, blocks: Sequence[Shape] = ()) -> Step:
    """The step that multiplies a weight of this shape by its scales. ``blocks`` are those that the config allows."""
    scales = stored.side(role)
    grid = (1,) * len(shape) if prod(scales.shape) == 1 else scales.shape + (1,) * (len(shape) - len(scales.shape))
    block = _block(shape, grid, blocks) if len(grid) == len(shape) and 0 not in grid else None
    if block is None or not (scales.dtype.is_castable or scales.dtype.itemsize == scales.dtype.values == 1):
        stated = f" in blocks of {' or '.join(map(str, map(list, blocks)))}" if blocks else ""
        raise InvalidError(f"its {role}, {scales.dtype} {list(scales.shape)}, does not fit {list(shape)}{stated}")
    if scales.dtype is DTYPES["uint8"]:  # exponents, as the microscaling formats have them
        factors: Tensor = Decoded(stored.weight, reshape(scales, grid), E8M0)
    else:
        factors = numbers(reshape(scales, grid), stored.weight)
    return Step(np.multiply, factors, block)


def _block(shape: Shape, grid: Shape, stated: Sequence[Shape]) -> Shape | None:
    """The last block may be partial, so two scales for 192 rows need not be for 96 each."""
    even = tuple(map(ceil_div, shape, grid))
    if all(count in (1, length) for length, count in zip(shape, grid, strict=True)):
        return even
    if stated:
        return next((block for matrix in stated if grid_of(shape, block := even[:-2] + matrix) == grid), None)
    lengths = []
    for dim, (length, count) in enumerate(zip(shape, grid, strict=True)):
        if dim >= len(shape) - 2 and ceil_div(length, _USUAL_BLOCK) == count:
            lengths.append(_USUAL_BLOCK)
        elif length % count == 0:
            lengths.append(length // count)
        else:
            return None
    return tuple(lengths)
