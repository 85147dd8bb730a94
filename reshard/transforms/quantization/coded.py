"""Which tensors are codes, and which belong beside them. This goes by names and dtypes, and holds for any scheme.

::

    up_proj.weight        + up_proj.weight_scale_inv, up_proj.input_scale
    up_proj.qweight       + up_proj.scales, up_proj.qzeros, up_proj.g_idx
    experts.down_blocks   + experts.down_scales

The names here are the usual ones, also of schemes that reshard only copies. A ``Scheme`` may declare others.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from reshard.checkpoint.tensor import Tensor

_PACKED = ("weight_packed", "qweight")  # codes, whatever their dtype
_CODES = ("weight", *_PACKED, "W_q", "codes", "qdata", "_weight_qdata")
NEVER_CODES = ("bool", "int64", "complex64", "complex128")
_SIDE = re.compile(r"scale|zero|g_idx|absmax|quant_map|qmap|codebook|^SCB$|^_?weight_|_shape$")
_OF_ACTIVATIONS = re.compile(
    r"(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?|qscale_act|scale_input"
)


class CodedWeight(NamedTuple):
    weight: str  # the name that the plain model has for it
    codes: str
    sides: dict[str, str]  # names by role, which is what is left without the weight's: ``scale_inv``, ``qzeros``

    @property
    def names(self) -> list[str]:
        return [self.codes, *self.sides.values()]


def is_of_activations(name: str) -> bool:
    """Whether a side tensor or a role is about what flows through a layer, and says nothing of its weight."""
    return bool(_OF_ACTIVATIONS.fullmatch(name.rpartition(".")[2]))


def coded_weights_of(tensors: Mapping[str, Tensor]) -> list[CodedWeight]:
    """Codes that have lost all their side tensors are among them, if their name or dtype gives them away."""
    if not (candidates := [name for name in tensors if _may_be_codes(name, tensors)]):
        return []
    from reshard.transforms.quantization.schemes import SCHEMES  # a plain checkpoint loads none of them

    codes_names = {*_CODES, *(name for scheme in SCHEMES for name in scheme.codes_names)}
    side_names = {name for scheme in SCHEMES for name in scheme.side_names}
    beside: dict[str, list[str]] = {}
    for name in tensors:
        leaf = name.rpartition(".")[2]
        if (leaf in side_names or _SIDE.search(leaf)) and leaf not in codes_names:
            beside.setdefault(name.removesuffix(leaf), []).append(leaf)

    coded_weights = []
    for name in candidates:
        module = name.removesuffix(leaf := name.rpartition(".")[2])
        if leaf in codes_names:
            stem, leaves = "weight", beside.get(module, [])
        else:  # a bare parameter, such as stacked experts
            stem = leaf.removesuffix("_blocks").removesuffix("_packed")
            leaves = [other for other in beside.get(module, []) if other.startswith(f"{stem}_") and other != leaf]
        sides = {other.removeprefix(f"{stem}_"): module + other for other in leaves}
        sides |= {other: f"{name}.{other}" for other in beside.get(f"{name}.", [])}  # as bitsandbytes has them
        is_low_float = tensors[name].dtype.name.startswith(("float8_", "float4_")) and not _SIDE.search(leaf)
        is_given_away = leaf in _PACKED or leaf.endswith("_proj_blocks") or (is_low_float and "." in name)
        if sides or is_given_away:
            coded_weights.append(CodedWeight(module + stem, name, sides))
    taken = {name for coded in coded_weights for name in coded.sides.values()}
    return [coded for coded in coded_weights if coded.codes not in taken]


def _may_be_codes(name: str, tensors: Mapping[str, Tensor]) -> bool:
    tensor = tensors[name]
    if tensor.dtype.is_castable:
        return name.endswith(_PACKED) or f"{name}_scale_inv" in tensors or f"{name}.absmax" in tensors
    return tensor.dtype.name not in NEVER_CODES and (len(tensor.shape) > 1 or name.endswith(".codes"))
