"""compressed-tensors' signed integers of 1 to 8 bits, packed into int32 along the inputs."""

from fractions import Fraction

import numpy as np

from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import InvalidError
from reshard.sharding.box import Shape, ceil_div
from reshard.transforms.quantization import compressed_tensors
from reshard.transforms.quantization.decoding import Coding, Decoded, Step, integers, numbers
from reshard.transforms.quantization.scales import scaling
from reshard.transforms.quantization.scheme import Meaning, Scheme, StoredWeight
from reshard.transforms.quantization.settings import is_length
from reshard.transforms.quantization.weight import CODES, Axes, along, axes_of_codes, axes_of_side
from reshard.transforms.reshape import reshape
from reshard.transforms.views import permute

_WORD = 32


def _read(stored: StoredWeight) -> Meaning | None:
    codes = stored.codes
    if not stored.leaf.endswith("_packed") or codes.dtype.name != "int32":
        return None
    groups = compressed_tensors.weight_settings(stored.settings, "int")
    bits, columns = _bits_and_columns(stored)
    shape, coding = (*codes.shape[:-1], columns), integers(bits, -(1 << bits - 1))
    steps = [scales := scaling(stored, "scale", shape, compressed_tensors.blocks_in(groups))]
    axes = {
        CODES: axes_of_codes(codes, Fraction(_WORD, bits)),
        "scale": axes_of_side(stored.sides["scale"], scales.block),
    }
    if recorded := stored.sides.get("shape"):
        axes["shape"] = (None,) * len(recorded.shape)

    compressed_tensors.check_zero_point(stored, groups)
    if "zero_point" in stored.sides:
        zeros, axes["zero_point"] = _zeros(stored, coding, scales.operand.shape, scales.block)
        steps.insert(0, Step(np.subtract, zeros, scales.block))
    if order := stored.sides.get("g_idx"):
        if (order.shape, order.dtype.name) != ((columns,), "int32"):
            raise InvalidError(f"its g_idx is {order.dtype} {list(order.shape)}, and not int32 {[columns]}")
        # Any column may then be in any group.
        axes |= {role: (*axes[role][:-1], None) for role in ("scale", "zero_point") if role in axes}
        axes["g_idx"] = axes_of_codes(codes, 1)[-1:]
    return Meaning(Decoded(stored.weight, codes, coding, steps, columns=columns, groups=order), axes)


def _bits_and_columns(stored: StoredWeight) -> tuple[int, int]:
    """The tensor that holds the weight's shape is read only if the config leaves a doubt: there may be very many."""
    groups = compressed_tensors.weight_settings(stored.settings, "int")
    words, scales = stored.codes.shape[-1], stored.side("scale").shape

    def fitting(pairs: list[tuple[object, int]]) -> set[tuple[int, int]]:
        return {(b, n) for b, n in pairs if type(b) is int and 1 <= b <= 8 and ceil_div(n * b, _WORD) == words}

    widths = [width for group in groups if is_length(width := group.get("group_size"))]
    found: set[tuple[int, int]] = set()
    if scales and len(widths) == len(groups):
        found = fitting([(group.get("num_bits"), scales[-1] * n) for group, n in zip(groups, widths, strict=True)])
    if len(found) != 1 and _is_shape_of(shape := stored.side("shape"), stored.codes):
        columns = int(read_array(f"{stored.weight}_shape", shape)[-1])
        found = fitting([(bits, columns) for bits in [group.get("num_bits") for group in groups] or range(1, 9)])
    if len(found) != 1:
        raise InvalidError(f"the config and its shape tensor do not tell how many codes its {words} words hold")
    return found.pop()


def _is_shape_of(shape: Tensor, codes: Tensor) -> bool:
    return shape.shape == (len(codes.shape),) and "int" in shape.dtype.name


def _zeros(stored: StoredWeight, coding: Coding, grid: Shape, block: Shape) -> tuple[Tensor, Axes]:
    """They are packed along the outputs, but for a single one, and in early releases."""
    zeros = stored.sides["zero_point"]
    if zeros.dtype.name == "int8" and zeros.shape == stored.sides["scale"].shape:
        return numbers(reshape(zeros, grid), stored.weight), axes_of_side(zeros, block)
    if zeros.dtype.name != "int32" or zeros.shape != (*grid[:-2], ceil_div(grid[-2] * coding.bits, _WORD), grid[-1]):
        raise InvalidError(f"its zero_point, {zeros.dtype} {list(zeros.shape)}, does not fit its scales")
    turned = (*range(len(grid) - 2), len(grid) - 1, len(grid) - 2)
    values = permute(Decoded(stored.weight, permute(zeros, turned), coding, columns=grid[-2]), turned)
    return values, along(*block[:-2], block[-2] * Fraction(_WORD, coding.bits), block[-1])


SCHEME = Scheme((compressed_tensors.METHOD,), _read)
