"""A stored tensor in the shape and dtype of a live one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from reshard.checkpoint.dtypes import Array, DType
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.tensor import Alike, Computed, Tensor, crop
from reshard.errors import ReshardError
from reshard.interop.torch_values import torch_dtype
from reshard.sharding.box import Box, Shape
from reshard.training.live.memory import copy_of
from reshard.training.live.tensors import LiveTensor
from reshard.transforms.cast import cast
from reshard.transforms.reshape import reshape


class Fill(NamedTuple):
    source: Tensor  # of the target's shape and dtype
    target: LiveTensor


def fitted(name: str, source: Tensor, target: LiveTensor, *, of_module: bool = False) -> Tensor:
    """Refuses a tensor that does not fit."""
    shape, _, boxes = claim = target.holding.claim
    if claim.is_partial:
        raise ReshardError(f"Cannot load into the Partial tensor {name!r}. Give it the placement Replicate or Shard.")
    if shape is None:
        for box in boxes or ():
            if box.numel and not box.fits(source.shape):
                raise ReshardError(
                    f"The shard {box} lies outside {name!r}, whose shape is {list(source.shape)}. Correct its "
                    "ShardMetadata."
                )
    elif of_module and not shape and source.shape == (1,):  # as torch once stored scalars
        source = reshape(source, ())
    elif shape != source.shape:
        if shape != source.unpadded_shape:
            raise other_shape(name, source.shape, shape)
        source = crop(source, Box.whole(shape))
    if source.dtype is not target.dtype and not (source.dtype.is_castable and target.dtype.is_castable):
        if not (of_module and _may_convert(source.dtype, target)):
            raise ReshardError(
                f"Tensor {name!r} is {source.dtype} in the checkpoint, and {target.dtype} in the state. Only floats "
                f"of 16 bits or more are cast: give it the dtype {source.dtype}."
            )
        source = _Exactly(source, target.dtype, name)
    for local in target.locals:
        if not local.is_contiguous() and any(n > 1 and not s for n, s in zip(local.shape, local.stride(), strict=True)):
            raise ReshardError(f"Cannot load into {name!r}, whose elements share memory after expand. Clone it first.")
    return cast(source, target.dtype, name)


def other_shape(name: str, stored: Shape, live: Shape) -> ReshardError:
    return ReshardError(
        f"Tensor {name!r} has the shape {list(stored)} in the checkpoint, and {list(live)} in the state. Build the "
        "model with the sizes that it was saved with, or leave the tensor out."
    )


def number_as(name: str, number: float, dtype: DType) -> Tensor:
    """A stored number for a live scalar. Only a float of 16 bits or more may round it."""
    with suppress(RuntimeError, OverflowError, ValueError):
        scalar = torch.tensor(number, dtype=torch_dtype(dtype), device="cpu")
        if dtype.is_castable or scalar.item() == number:
            return in_memory(copy_of(scalar))
    raise ReshardError(
        f"Tensor {name!r} is {dtype} in the state, which cannot hold the stored value {number}. Give it a wider dtype."
    )


class _Exactly(Alike, Computed):
    """The same values in another dtype. torch would also cut off those that it cannot hold."""

    def __init__(self, source: Tensor, dtype: DType, name: str) -> None:
        super().__init__(source)
        self.dtype, self._name = dtype, name

    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        given, made = inputs[0].view(self.source.dtype.numpy), out.view(self.dtype.numpy)
        with np.errstate(all="ignore"):
            np.copyto(made, given, casting="unsafe")
            kept = (made == given) & (made.astype(given.dtype) == given)
        if not kept.all():
            raise ReshardError(
                f"Tensor {self._name!r} is {self.dtype} in the state, which cannot hold the stored value "
                f"{given[~kept][0]}. Give it the dtype {self.source.dtype}."
            )


def _may_convert(stored: DType, target: LiveTensor) -> bool:
    """Masks and counters change their dtypes between releases of a model. Bytes for floats are taken for codes."""
    kinds = stored.numpy.kind, target.dtype.numpy.kind
    plain = all(dtype.is_castable or kind in "biu" for dtype, kind in zip((stored, target.dtype), kinds, strict=True))
    is_code = stored.name in ("int8", "uint8") and target.dtype.is_castable
    return plain and not is_code and not isinstance(target.value, torch.nn.Parameter)
