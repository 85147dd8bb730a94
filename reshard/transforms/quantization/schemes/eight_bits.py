"""FP8 or int8 codes in the weight's own place, with a scale for each block, group, channel or tensor."""

from functools import partial
from typing import Any

import numpy as np

from reshard.errors import InvalidError
from reshard.transforms.quantization import compressed_tensors
from reshard.transforms.quantization.decoding import FLOAT32, Decoded, Step, bytes_of, numbers
from reshard.transforms.quantization.encoding import Codes, Encoding, Scales
from reshard.transforms.quantization.minifloats import E4M3
from reshard.transforms.quantization.projections import Kept
from reshard.transforms.quantization.scales import scale_role, scaling
from reshard.transforms.quantization.scheme import Meaning, Quantizer, Scheme, StoredWeight, Tensors
from reshard.transforms.quantization.settings import stated_blocks
from reshard.transforms.quantization.weight import CODES, axes_of_codes, axes_of_side
from reshard.transforms.reshape import reshape

BLOCK = (128, 128)
_MICROSCALING = (1, 32)


def _read(stored: StoredWeight) -> Meaning | None:
    codes, role = stored.codes, scale_role(stored)
    is_float = codes.dtype.name.startswith("float8_")
    groups = compressed_tensors.weight_settings(stored.settings, "float" if is_float else "int")
    if not (is_float or (codes.dtype.name == "int8" and groups)):  # only a config can say that each byte is one code
        return None
    stated = stored.settings.get("weight_block_size")
    blocks = stated_blocks(*stated) if isinstance(stated, list) else compressed_tensors.blocks_in(groups)
    if blocks and stored.side(role).dtype.itemsize == 1:
        blocks.append(_MICROSCALING)
    steps = [scales := scaling(stored, role, codes.shape, blocks)]
    axes = {CODES: axes_of_codes(codes, 1), role: axes_of_side(stored.sides[role], scales.block)}

    compressed_tensors.check_zero_point(stored, groups)
    if zeros := stored.sides.get("zero_point"):
        if zeros.shape != stored.sides[role].shape or not (zeros.dtype.is_castable or zeros.dtype.itemsize == 1):
            raise InvalidError(f"its zero_point, {zeros.dtype} {list(zeros.shape)}, does not fit its scales")
        steps.insert(0, Step(np.subtract, numbers(reshape(zeros, scales.operand.shape), stored.weight), scales.block))
        axes["zero_point"] = axes[role]
    return Meaning(Decoded(stored.weight, codes, bytes_of(codes.dtype), steps), axes)


def _by_blocks(weights: Tensors) -> dict[str, Tensors]:
    encodings = (Encoding(name, tensor, E4M3, BLOCK, FLOAT32) for name, tensor in weights.items())
    return {each.name: {"": Codes(each), "_scale_inv": Scales(each)} for each in encodings}


def _block_settings(kept: Kept) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK),
        "modules_to_not_convert": kept.names,
    }


def _by_channels(weights: Tensors) -> dict[str, Tensors]:
    """transformers rounds these scales to the model's dtype, so the codes are chosen for scales that have it."""
    encodings = (Encoding(name, tensor, E4M3, (1, tensor.shape[-1]), tensor.dtype) for name, tensor in weights.items())
    return {each.name: {"": Codes(each), "_scale": Scales(each)} for each in encodings}


_CHANNELS, _TOKENS = {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "token"}
_channel_settings = partial(compressed_tensors.settings_for, "float-quantized", _CHANNELS, _TOKENS)

FP8_BLOCK = Quantizer("fp8-block", _by_blocks, _block_settings, takes_stacks=True)
FP8_CHANNEL = Quantizer("fp8-channel", _by_channels, _channel_settings)
SCHEME = Scheme(("fp8", "mxfp8", "fbgemm_fp8", "modelopt", compressed_tensors.METHOD), _read, (FP8_BLOCK, FP8_CHANNEL))
