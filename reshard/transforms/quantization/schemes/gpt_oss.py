"""gpt-oss's MXFP4: (experts, outputs, groups, 16 bytes), where the plain model has (experts, inputs, outputs)."""

from typing import Any

from reshard.errors import InvalidError
from reshard.transforms.quantization.decoding import FP4, Decoded
from reshard.transforms.quantization.projections import Kept
from reshard.transforms.quantization.scales import scaling
from reshard.transforms.quantization.scheme import Meaning, Scheme, StoredWeight, Tensors
from reshard.transforms.quantization.schemes.fp4 import MX_GROUP, MXFP4
from reshard.transforms.quantization.weight import CODES, Axis
from reshard.transforms.reshape import reshape
from reshard.transforms.views import permute


def _read(stored: StoredWeight) -> Meaning | None:
    codes = stored.codes
    if not stored.leaf.endswith("_blocks") or codes.dtype.name != "uint8" or codes.shape[3:] != (MX_GROUP // 2,):
        return None
    experts, outputs, groups, width = codes.shape
    if (scales := stored.side("scales")).shape != codes.shape[:3]:
        raise InvalidError(f"its scales {list(scales.shape)} do not fit its blocks {list(codes.shape)}")
    step = scaling(stored, "scales", (experts, outputs, groups * MX_GROUP), [(1, MX_GROUP)])
    values = Decoded(stored.weight, reshape(codes, (experts, outputs, groups * width)), FP4, [step])
    axes = Axis(0), Axis(2), Axis(1, MX_GROUP)
    return Meaning(permute(values, (0, 2, 1)), {CODES: (*axes, None), "scales": axes})


def _encode(weights: Tensors) -> dict[str, Tensors]:
    turned = MXFP4.encode({name: permute(tensor, (0, 2, 1)) for name, tensor in weights.items()})
    return {
        name: {"_blocks": reshape(made["_packed"], (*made["_scale"].shape, MX_GROUP // 2)), "_scales": made["_scale"]}
        for name, made in turned.items()
    }


def _settings(kept: Kept) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": kept.names}


GPT_OSS_MXFP4 = MXFP4._replace(encode=_encode, settings=_settings)  # what --quantize mxfp4 means for this family
SCHEME = Scheme(("mxfp4",), _read)
