"""Two E2M1 codes in each byte. MXFP4 has a power of two for each 32; NVFP4 an FP8 scale for each 16, and one more."""

from functools import partial
from math import prod

import numpy as np

from reshard.checkpoint.dtypes import DTYPES, Array
from reshard.errors import InvalidError
from reshard.transforms.quantization import compressed_tensors
from reshard.transforms.quantization.decoding import E8M0, FP4, Decoded, Step, bytes_of
from reshard.transforms.quantization.encoding import Codes, Encoding, GlobalScale, Scales
from reshard.transforms.quantization.minifloats import E2M1, E4M3
from reshard.transforms.quantization.scales import scale_role, scaling
from reshard.transforms.quantization.scheme import Meaning, Quantizer, Scheme, StoredWeight, Tensors
from reshard.transforms.quantization.weight import CODES, axes_of_codes, axes_of_side
from reshard.transforms.reshape import reshape
from reshard.transforms.views import SameShape

MX_GROUP, _NV_GROUP = 32, 16
_OVERALL = {"global_scale": np.divide, "scale_2": np.multiply}  # compressed-tensors', and ModelOpt's


def _read(stored: StoredWeight) -> Meaning | None:
    codes, role = stored.codes, scale_role(stored)
    holds_pairs = {
        "float4_e2m1fn_x2": True,
        "uint8": stored.leaf.endswith("_packed") or "scale_2" in stored.sides or bool(stored.settings),
        "int8": stored.settings.get("quant_method") == "fp8",  # DeepSeek-V4's experts
    }
    if not holds_pairs.get(codes.dtype.name):
        return None
    if any(group.get("num_bits") == 6 for group in compressed_tensors.weight_settings(stored.settings, "float")):
        raise InvalidError("the config speaks of floats of 6 bits, which reshard does not decode")
    shape, stored_scales = (*codes.shape[:-1], 2 * codes.shape[-1]), stored.side(role)
    is_nvfp4 = stored_scales.dtype is E4M3.dtype
    scales = scaling(stored, role, shape, [(1, _NV_GROUP if is_nvfp4 else MX_GROUP)])
    axes = {CODES: axes_of_codes(codes, 2), role: axes_of_side(stored_scales, scales.block)}
    if is_nvfp4:
        overall = "scale_2" if "scale_2" in stored.sides else "global_scale"
        grid, side = scales.operand.shape, stored.side(overall)
        if prod(side.shape) != 1 and (len(shape) == 2 or prod(side.shape) != side.shape[0]):
            raise InvalidError(f"its {overall} has the shape {list(side.shape)}, and not one value for each matrix")
        _, operand, block = scaling(stored, overall, grid)
        step = Step(_OVERALL[overall], operand, block)
        scales = scales._replace(
            operand=Decoded(stored.weight, reshape(stored_scales, grid), bytes_of(E4M3.dtype), [step])
        )
        axes[overall] = axes_of_side(side, (1, *shape[1:]))
    return Meaning(Decoded(stored.weight, codes, FP4, [scales]), axes)


def _power_rule(weight: Encoding, peaks: Array) -> tuple[Array, Array]:
    """As compressed-tensors chooses: the peak comes to lie between 3.5 and 7, around the largest code."""
    exponents = np.maximum((peaks.view(np.int32) + (1 << 21) >> 23) - 2, 0).astype(np.uint8)
    return exponents, E8M0.decode(exponents).reshape(peaks.shape)


def _as_mxfp4(weights: Tensors) -> dict[str, Tensors]:
    encodings = (Encoding(name, t, E2M1, (1, MX_GROUP), DTYPES["uint8"], _power_rule) for name, t in weights.items())
    return {each.name: {"_packed": Codes(each), "_scale": Scales(each)} for each in encodings}


def _two_level_rule(weight: Encoding, peaks: Array, overall: Array) -> tuple[Array, Array]:
    stored = np.maximum(E4M3.encode(peaks / np.float32(E2M1.largest) * overall), 1)
    return stored, bytes_of(E4M3.dtype).decode(stored).reshape(peaks.shape) / overall


def _as_nvfp4(weights: Tensors) -> dict[str, Tensors]:
    """vLLM keeps one global scale for the layers that it fuses, so they must have the same."""
    overall = GlobalScale(list(weights.values()), E4M3.largest * E2M1.largest)
    encodings = (
        Encoding(name, tensor, E2M1, (1, _NV_GROUP), E4M3.dtype, _two_level_rule, (overall,))
        for name, tensor in weights.items()
    )
    return {
        each.name: {"_packed": Codes(each), "_scale": Scales(each), "_global_scale": SameShape(overall)}
        for each in encodings
    }


_MX = {"num_bits": 4, "strategy": "group", "group_size": MX_GROUP, "scale_dtype": "torch.uint8"}
_NV = {"num_bits": 4, "strategy": "tensor_group", "group_size": _NV_GROUP, "scale_dtype": "torch.float8_e4m3fn"}
_mx_settings = partial(compressed_tensors.settings_for, "mxfp4-pack-quantized", _MX, None)
_nv_settings = partial(compressed_tensors.settings_for, "nvfp4-pack-quantized", _NV, None)

MXFP4 = Quantizer("mxfp4", _as_mxfp4, _mx_settings, MX_GROUP)
NVFP4 = Quantizer("nvfp4", _as_nvfp4, _nv_settings, _NV_GROUP)
SCHEME = Scheme(("fp8", "modelopt", compressed_tensors.METHOD), _read, (MXFP4, NVFP4))
