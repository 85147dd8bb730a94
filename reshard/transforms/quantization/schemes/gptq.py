"""GPTQ: unsigned integers packed into int32 along the inputs, with all tensors stored as (inputs, outputs)."""

from fractions import Fraction
from functools import cache

import numpy as np

from reshard.errors import InvalidError
from reshard.sharding.box import ceil_div
from reshard.transforms.quantization.decoding import Coding, Decoded, Step, integers, numbers
from reshard.transforms.quantization.scheme import Meaning, Scheme, StoredWeight
from reshard.transforms.quantization.settings import is_length, section
from reshard.transforms.quantization.weight import CODES, Axis
from reshard.transforms.views import permute

_WORD = 32
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first format stores each zero point less one


@cache
def _zero_points(bits: int, offset: int, *, by_words: bool) -> Coding:
    """GPTQModel takes the offset off whole words, so a zero point of 0 has borrowed from its neighbour."""
    if by_words and _WORD % bits == 0:
        ones = np.uint32(sum(offset << shift for shift in range(0, _WORD, bits)))
        return Coding(f"{bits} bits, words plus {ones}", bits, lambda: np.arange(1 << bits), lambda words: words + ones)
    return Coding(f"{bits} bits plus {offset}", bits, lambda: (np.arange(1 << bits) + offset) % (1 << bits))


def _read(stored: StoredWeight) -> Meaning | None:
    codes, settings = stored.codes, stored.settings
    if stored.leaf != "qweight" or stored.side("scales").shape[1:] != codes.shape[1:]:
        return None
    if not settings:
        raise InvalidError("only the config of a GPTQ model tells how its zero points are stored")
    format = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if format not in _ZERO_OFFSETS or settings.get("is_marlin_format"):
        raise InvalidError(f"it is packed for a kernel ({format}), and not as {' or '.join(_ZERO_OFFSETS)}")

    # Shapes decide, as a config may give some layers other bits and groups.
    scales, zeros, order = stored.side("scales"), stored.side("qzeros"), stored.sides.get("g_idx")
    (words, outputs), groups = codes.shape[:2], scales.shape[0]
    bits = next((n for n in (2, 3, 4, 8) if zeros.shape == (groups, ceil_div(outputs * n, _WORD))), 0)
    if not (bits and groups and scales.dtype.is_castable and codes.dtype.name == zeros.dtype.name == "int32"):
        raise InvalidError(f"its qzeros, {zeros.dtype} {list(zeros.shape)}, do not fit its scales {list(scales.shape)}")
    is_reordered = bool(settings.get("desc_act")) and groups > 1
    if is_reordered:
        order = stored.side("g_idx")
    inputs = order.shape[0] if order and order.shape else words * _WORD // bits
    if order and (order.dtype.name, len(order.shape), ceil_div(inputs * bits, _WORD)) != ("int32", 1, words):
        raise InvalidError(f"its g_idx, {order.dtype} {list(order.shape)}, does not fit its codes {list(codes.shape)}")
    size = settings.get("group_size")
    if not is_length(size) or ceil_div(inputs, size) != groups:
        size, odd = divmod(inputs, groups)
        if odd:
            raise InvalidError(f"its {inputs} inputs do not make {groups} groups of the config's size")

    by_words = "gptqmodel" in str(section(settings, "meta").get("quantizer")).lower()
    coding = _zero_points(bits, _ZERO_OFFSETS[format], by_words=by_words)
    zero_points = Decoded(stored.weight, zeros, coding, columns=outputs)
    steps = [
        Step(np.subtract, permute(zero_points, (1, 0)), (1, size)),
        Step(np.multiply, permute(numbers(scales, stored.weight), (1, 0)), (1, size)),
    ]
    values = Decoded(stored.weight, permute(codes, (1, 0)), integers(bits), steps, columns=inputs, groups=order)
    packed, group = Fraction(_WORD, bits), None if is_reordered else Axis(1, size)
    axes = {CODES: (Axis(1, packed), Axis(0)), "scales": (group, Axis(0)), "qzeros": (group, Axis(0, packed))}
    return Meaning(values, {**axes, "g_idx": (Axis(1),)})


SCHEME = Scheme(("gptq",), _read)
