"""AWQ's GEMM layout: eight unsigned codes in each int32 along the outputs, with all tensors as (inputs, outputs)."""

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.errors import InvalidError
from reshard.transforms.quantization.decoding import Coding, Decoded, Step, numbers
from reshard.transforms.quantization.scheme import Meaning, Scheme, StoredWeight
from reshard.transforms.quantization.weight import CODES, Axis
from reshard.transforms.views import permute

_PER_WORD = 8


def _in_order(words: Array) -> Array:
    """A word holds its codes as 0 2 4 6 1 3 5 7. Swap its middle bytes, and then the middle codes of each half."""
    for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        swapped = (words ^ words >> shift) & mask
        words = words ^ swapped ^ swapped << shift
    return words


_CODING = Coding("awq", 4, lambda: np.arange(16), _in_order)


def _read(stored: StoredWeight) -> Meaning | None:
    codes = stored.codes
    if stored.leaf != "qweight":
        return None
    if (version := str(stored.settings.get("version", "gemm")).lower()) != "gemm":
        raise InvalidError(f"it is packed for a kernel ({version}), and not as gemm")
    scales, zeros = stored.side("scales"), stored.side("qzeros")
    (inputs, words), groups = codes.shape[:2], max(scales.shape[:1], default=0)
    shapes_fit = len(codes.shape) == 2 and (scales.shape, zeros.shape) == ((groups, _PER_WORD * words), (groups, words))
    dtypes_fit = scales.dtype.is_castable and codes.dtype.name == zeros.dtype.name == "int32"
    if not (shapes_fit and dtypes_fit and groups and inputs % groups == 0):
        raise InvalidError(
            f"its scales {list(scales.shape)} and qzeros {list(zeros.shape)} do not fit {codes.dtype} "
            f"{list(codes.shape)} as codes of 4 bits"
        )
    block = inputs // groups, 1
    steps = [
        Step(np.subtract, Decoded(stored.weight, zeros, _CODING), block),
        Step(np.multiply, numbers(scales, stored.weight), block),
    ]
    packed, group = Axis(0, _PER_WORD), Axis(1, inputs // groups)
    axes = {CODES: (Axis(1), packed), "scales": (group, Axis(0)), "qzeros": (group, packed)}
    return Meaning(permute(Decoded(stored.weight, codes, _CODING, steps), (1, 0)), axes)


SCHEME = Scheme(("awq",), _read)
