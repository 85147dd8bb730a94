"""Casts among float types, rounded as torch rounds them."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.dtypes import DTYPES, Array, DType
from reshard.checkpoint.floats import PART_ELEMENTS, round_into
from reshard.checkpoint.tensor import Alike, Computed, Tensor, View
from reshard.errors import warn
from reshard.sharding.box import Box
from reshard.text import some
from reshard.transforms.quantization.claims import encoded_names
from reshard.transforms.select import matching

_FLOAT32 = DTYPES["float32"]


class _Rounding(Computed):
    """It warns once if its values do not fit its dtype."""

    name: str
    _overflowed = False

    def rounding(self) -> np.errstate:
        return np.errstate(all="ignore", over="call", call=self._warn_of_overflow)

    def _warn_of_overflow(self, kind: str, flag: int) -> None:
        if not self._overflowed:
            self._overflowed = True
            warn(
                f"Some values of {self.name!r} are too large for {self.dtype} and became infinite. Choose a --dtype "
                "with a wider range: bf16 has that of fp32."
            )


class Rounded(_Rounding):
    """It computes wide floats, and rounds them last. So a cast only sets its dtype, and nothing rounds twice."""

    def __init__(self, name: str) -> None:
        self.name, self.dtype = name, _FLOAT32


class _Cast(Alike, _Rounding):
    def __init__(self, source: Tensor, dtype: DType, name: str) -> None:
        super().__init__(source)
        self.dtype, self.name = dtype, name

    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        if self.source.dtype.name == "bfloat16":  # the upper half of a float32, which needs no ml_dtypes
            np.left_shift(inputs[0], 16, out=out, dtype=np.uint32)
            return
        values = inputs[0].view(self.source.dtype.numpy)
        with self.rounding():
            for part in Box.whole(box.lengths).bands(PART_ELEMENTS):
                round_into(out[part.slices], self.dtype, values[part.slices])


def _is_made_of_rounded(tensor: Tensor) -> bool:
    return isinstance(tensor, Rounded) or (isinstance(tensor, View) and any(map(_is_made_of_rounded, tensor.inputs)))


def cast(tensor: Tensor, dtype: DType, name: str) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    if _is_made_of_rounded(tensor):
        tensor = copy(tensor) if isinstance(tensor, Rounded) else tensor.with_inputs(lambda t: cast(t, dtype, name))
        tensor.dtype = dtype
        return tensor
    # By way of float32, as torch has long gone. Only a double can round twice there, which torch 2.16 avoids.
    if _FLOAT32 not in (tensor.dtype, dtype):
        tensor = _Cast(tensor, _FLOAT32, name)
    return _Cast(tensor, dtype, name)


def before_cast(tensor: Tensor) -> Tensor:
    """The tensor that this one is a cast of, past the float32 on the way. Itself if it is no cast."""
    if not isinstance(tensor, _Cast):
        return tensor
    inner = tensor.source
    on_the_way = isinstance(inner, _Cast) and inner.dtype is _FLOAT32 and inner.source.dtype is not tensor.dtype
    return inner.inputs[0] if on_the_way else inner


def cast_floats(checkpoint: Checkpoint, dtype: DType, keep: Sequence[str] = ()) -> Checkpoint:
    """Cast every float tensor but codes, their scales and those that match ``keep``, and say so in the config."""
    kept = {checkpoint.tensors[name] for name in matching(keep, list(checkpoint.tensors), "--keep-dtype")}
    changed = {name: t for name, t in checkpoint.tensors.items() if t.dtype.is_castable and t not in kept}
    encoded = {name: changed.pop(name) for name in encoded_names(checkpoint) & changed.keys()}
    if spared := sorted(name for name, tensor in encoded.items() if tensor.dtype is not dtype):
        warn(
            f"--dtype leaves quantised weights and their scales as they are: {some(spared, 1)}. "
            f"For plain {dtype} weights, add --dequantize."
        )
    steps = [name for name, t in changed.items() if name.endswith(".step") and t.dtype.itemsize > dtype.itemsize == 2]
    if steps:
        warn(f"{dtype} rounds large step counts ({some(steps, 1)}). To keep them exact, add --keep-dtype '*.step'.")
    result = checkpoint.map_tensors(lambda name, tensor: cast(tensor, dtype, name) if name in changed else tensor)
    for key in checkpoint.assets:  # in a folder of several models, each has a config of its own
        folder, _, file = key.rpartition("/")
        prefix = f"{folder.replace('/', '.')}."
        if file == CONFIG and (not folder or any(name.startswith(prefix) for name in changed)):
            result = result.with_config(with_dtype(checkpoint.config(key) or {}, dtype), key)
    return result


def with_dtype(config: dict[str, object], dtype: DType, *, nested: bool = False) -> dict[str, object]:
    """transformers 4 calls the key ``torch_dtype``, 5 calls it ``dtype``; sub-configs may repeat it.

    Another library would hand a key that it does not know to the model's constructor.
    """
    added = ["dtype"] if "model_type" in config and not nested else []
    keys = [key for key in ("dtype", "torch_dtype") if config.get(key) or (key in config and not nested)] or added
    parts = {
        key: with_dtype(part, dtype, nested=True)
        for key, part in config.items()
        if isinstance(part, dict) and key.endswith("_config") and key != "quantization_config"
    }
    return config | parts | dict.fromkeys(keys, dtype.name)
